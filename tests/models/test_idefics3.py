import pytest

from tests.support.agreement import GREEDY, STEPS, assert_agrees
from tests.support.cases import moving_texture, picture_part, texture, user
from tests.support.oracle import Oracle
from workbench import LLM, SamplingParams, samples

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def tiny(idefics_folder):
    with LLM(idefics_folder, dtype="float32", max_num_batched_tokens=50) as llm:
        yield llm, Oracle(idefics_folder)


@pytest.fixture(scope="module")
def smolvlm_oracle():
    return Oracle(SMOLVLM)


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("size", [(300, 200), (97, 411), (64, 64), (1000, 30)])
def test_tiled_and_untiled_pictures_agree_with_transformers(tiny, tmp_path, size, split):
    llm, oracle = tiny
    messages = [
        user(picture_part(tmp_path, *size), "What is this?"),
        {"role": "assistant", "content": "A stone."},
        user("And", picture_part(tmp_path, 120, 90, seed=1), "this?"),
    ]
    [result] = llm.chat(messages, GREEDY, mm_processor_kwargs={"do_image_splitting": split})
    assert_agrees(result, oracle.generate(messages, STEPS, do_image_splitting=split))


@pytest.mark.parametrize(("tiles", "expected"), [(0.5, 1), (1, 1), (4, 5), (7, 7), (100, 13)])
def test_a_budget_picks_the_number_of_tiles(tiny, tiles, expected):
    plan = tiny[0].plan(texture(300, 200), max_pixels=int(tiles * 64 * 64))
    assert plan.media[0].frames == expected


def test_a_budget_gives_what_transformers_gives_for_that_edge(tiny, tmp_path):
    llm, oracle = tiny
    messages = [user(picture_part(tmp_path, 300, 200), "What is this?")]
    [result] = llm.chat(messages, GREEDY, mm_processor_kwargs={"max_pixels": 4 * 64 * 64})
    assert_agrees(result, oracle.generate(messages, STEPS, size={"longest_edge": 128}))


def test_a_video_is_read_as_one_picture_per_frame(tiny):
    llm, oracle = tiny
    frames = moving_texture(64, 64, 4)
    [result] = llm.chat([user({"type": "video", "video": frames}, "What moves?")], GREEDY)
    pictures = [user(*({"type": "image", "image": frame} for frame in frames), "What moves?")]
    assert_agrees(result, oracle.generate(pictures, STEPS, do_image_splitting=False, do_resize=False))
    assert result.attention(0).grid.shape == (4, 4, 4)


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000)])
def test_extreme_shapes_get_an_answer(tiny, size):
    assert len(tiny[0].ask(texture(*size), "What?", max_tokens=2, ignore_eos=True).tokens) == 2


@pytest.mark.hub
@pytest.mark.parametrize(
    ("photo", "prompt", "answer"),
    [
        ("chelsea", "What animal is this? Answer with one word.", "Cat."),
        ("astronaut", "What color is the suit? Answer with one word.", "Orange."),
        ("shapes_red", "What color is the circle? Answer with one word.", "Red"),
        ("shapes_green", "What color is the circle? Answer with one word.", "Green."),
        ("ocr", "What does the text say? Answer briefly.", "HELLO 42"),
    ],
)
def test_smolvlm_sees_the_photos(smolvlm, smolvlm_oracle, photo, prompt, answer):
    result = smolvlm.ask(samples.photo(photo), prompt, do_image_splitting=False, logprobs=5)
    assert result.text.strip() == answer
    messages = [user({"type": "image", "image": str(samples.photo(photo))}, prompt)]
    assert_agrees(result, smolvlm_oracle.generate(messages, 20, stop_at_eos=True, do_image_splitting=False))


@pytest.mark.hub
def test_smolvlm_tiled_agrees_with_transformers(smolvlm, smolvlm_oracle):
    messages = [user({"type": "image", "image": str(samples.photo("coffee"))}, "Describe the picture.")]
    params = SamplingParams(temperature=0, max_tokens=16, logprobs=5)
    [result] = smolvlm.chat(messages, params, mm_processor_kwargs={"max_pixels": 4 * 512 * 512})
    assert result.settings["tiles"] == 5
    assert_agrees(result, smolvlm_oracle.generate(messages, 16, size={"longest_edge": 1024}))
