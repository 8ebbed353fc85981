"""Checkpoints that someone has edited or saved again, and what their templates do to a conversation."""

import json

import pytest

from tests.support.agreement import GREEDY, STEPS, assert_agrees
from tests.support.cases import moving_texture, one_picture, texture, user
from tests.support.checkpoints import QWEN3_TEMPLATE, build_qwen2_5_vl, build_qwen2_vl, build_qwen3_vl
from tests.support.families import BUILDERS
from tests.support.oracle import Oracle
from workbench import LLM, InputError

PICTURE = {"type": "image", "image": texture(60, 40)}


def update(path, **changes):
    """None removes a key."""
    merged = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not None}))


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_a_config_without_rope_scaling_keeps_its_three_axes(tmp_path, name):
    """That is what is left when YaRN has been taken out. The default fits the real heads of 128."""
    folder = BUILDERS[name](tmp_path / "model", num_attention_heads=1, num_key_value_heads=1)
    if name == "qwen3_vl":
        text = json.loads((folder / "config.json").read_text())["text_config"]
        del text["rope_scaling"]
        update(folder / "config.json", text_config=text)
        with pytest.raises(InputError, match=r"mrope_section is \[24, 20, 20\], but a head has 32"):
            LLM(folder)
        return
    update(folder / "config.json", rope_scaling=None)
    messages = one_picture(tmp_path)
    with LLM(folder, device="cpu") as llm:
        assert_agrees(llm.chat(messages, GREEDY)[0], Oracle(folder).generate(messages, STEPS))


def test_one_file_saved_over_shards_is_the_one_that_loads(tmp_path):
    folder, messages = build_qwen2_vl(tmp_path / "model"), one_picture(tmp_path)
    newer = Oracle(build_qwen2_vl(tmp_path / "newer", seed=1))
    newer.model.save_pretrained(folder)
    assert (folder / "model.safetensors.index.json").is_file()
    with LLM(folder, device="cpu") as llm:
        assert_agrees(llm.chat(messages, GREEDY)[0], newer.generate(messages, STEPS))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [("qwen2_vl", "do_normalize", False), ("qwen3_vl", "resample", 2), ("idefics3", "rescale_factor", 1)],
)
def test_another_way_to_prepare_pictures_is_refused(tmp_path, name, key, value):
    update(BUILDERS[name](tmp_path) / "preprocessor_config.json", **{key: value})
    with pytest.raises(InputError, match=f"{key}={value}"):
        LLM(tmp_path)


def test_a_tokenizer_that_is_cut_short_is_refused(tmp_path):
    path = build_qwen2_vl(tmp_path) / "tokenizer.json"
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match=r"tokenizer.*download it again"):
        LLM(tmp_path)


def test_the_quantised_qwen_vl_chat_is_refused_by_name(tmp_path):
    update(BUILDERS["qwen"](tmp_path) / "config.json", quantization_config={"quant_method": "gptq"})
    with pytest.raises(InputError, match="quantised Qwen-VL"):
        LLM(tmp_path)


@pytest.mark.parametrize("body", ["{{ turn.role + ': ' + turn.content }}", "{{ turn.content }}"])
def test_a_template_for_text_alone_is_refused(tmp_path, body):
    (build_qwen2_5_vl(tmp_path) / "chat_template.json").unlink()
    template = "{% for turn in messages %}" + body + "{% endfor %}"
    update(tmp_path / "tokenizer_config.json", chat_template=template)
    with LLM(tmp_path, device="cpu") as llm, pytest.raises(InputError, match="template for text alone"):
        llm.ask(None, "Hello", max_tokens=1)


def test_what_a_template_drops_is_not_lost_in_silence(tmp_path):
    """Like Qwen3-VL's own, this one skips later system messages, and media in an answer."""
    kept = "{% for turn in messages if turn.role != 'system' or turn is sameas messages[0] %}"
    template = QWEN3_TEMPLATE.replace("{% for turn in messages %}", kept).replace(
        "in turn.content %}", "in turn.content if turn.role == 'user' or part.type == 'text' %}"
    )
    update(build_qwen3_vl(tmp_path) / "chat_template.json", chat_template=template)
    with LLM(tmp_path, device="cpu") as llm:
        with pytest.warns(UserWarning, match="left out message 2, a system message"):
            llm.chat([user("Hello"), {"role": "system", "content": "Be brief."}, user("Why?")], GREEDY)
        with pytest.raises(InputError, match=r"0 image placeholders but 1 image.*user messages"):
            llm.chat([user("Draw."), {"role": "assistant", "content": [PICTURE]}, user("Why?")], GREEDY)


def test_template_variables_have_no_effect_without_a_template(tiny_llm):
    with pytest.warns(UserWarning, match="does not use 'add_vision_id'"):
        tiny_llm("qwen").chat([user("Hello")], GREEDY, chat_template_kwargs={"add_vision_id": True})


@pytest.mark.parametrize("name", BUILDERS)
def test_a_results_ids_are_refused_without_their_media(tiny_llm, name):
    llm = tiny_llm(name)
    media = texture(64, 64) if name == "qwen" else [moving_texture(64, 64, 2)]
    ids = llm.ask(media, "What?", max_tokens=1).prompt_token_ids
    with pytest.raises(InputError, match="once per"):
        llm.generate({"prompt_token_ids": ids}, GREEDY)


def test_a_path_between_qwen_vl_chats_tags_is_refused(tiny_llm):
    with pytest.raises(InputError, match=r"<img> with no image.*<img></img>.*multi_modal_data"):
        tiny_llm("qwen").generate("Picture 1: <img>desk.jpg</img>\nWhat is this?", GREEDY)


def test_a_placeholder_that_serves_both_kinds_is_counted_once(tiny_llm):
    data = {"image": texture(64, 64), "video": moving_texture(64, 64, 2)}
    with pytest.raises(InputError, match="1 image placeholder but 2 items"):
        tiny_llm("idefics3").generate({"prompt": "<image>What?", "multi_modal_data": data}, GREEDY)
