"""Each generation's boxes, from its own syntax and scale to pixels of the original."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cases import texture
from tests.support.scenes import find_task
from workbench import LLM, InputError, iou, samples
from workbench.engine import runner
from workbench.grounding import Box, parse_json

# Real answers, quoted in the makers' repositories. The last has a real box with a label of ours.
CHAT_ANSWER = "<ref>击掌</ref><box>(536,509),(588,602)</box>"
CHAT_APPLES = "<ref> Two apples</ref><box>(302,257),(582,671)</box><box>(603,252),(878,642)</box>"
QWEN2_ANSWER = "<|object_ref_start|>击掌<|object_ref_end|><|box_start|>(531,516),(581,596)<|box_end|>"
QWEN25_ANSWER = '```json\n[\n\t{"bbox_2d": [195, 678, 460, 837], "color": "red"}\n]\n```'
QWEN3_POINT = '```json\n[{"point_2d": [925, 618], "label": "point_1"}]\n```'
QWEN3_ANSWER = '```json\n[\n\t{"bbox_2d": [74, 361, 324, 808], "label": "plate/dish"}\n]\n```'


@pytest.fixture
def saying(tiny_llm, monkeypatch):
    """A family's tiny model, made to give this answer."""

    def force(name, answer):
        llm = tiny_llm(name)
        ids = llm._runtime.tokenizer.encode(answer + "<|im_end|>")
        monkeypatch.setattr(runner, "sample", lambda _, jobs: torch.tensor([ids[len(jobs[0].sampled)]]))
        return llm

    return force


@pytest.mark.parametrize(
    ("name", "answer", "settings", "expected"),
    [
        ("qwen", CHAT_ANSWER, {}, [(1072, 763.5, 1176, 903)]),
        ("qwen", CHAT_APPLES, {}, [(604, 385.5, 1164, 1006.5), (1206, 378, 1756, 963)]),
        ("qwen2_vl", QWEN2_ANSWER, {"max_pixels": 50_000}, [(1062, 774, 1162, 894)]),
        ("qwen3_vl", QWEN3_ANSWER, {"max_pixels": 50_000}, [(148, 541.5, 648, 1212)]),
        # Seen at 560x840, so x grows by 25/7 and y by 25/14.
        (
            "qwen2_5_vl",
            QWEN25_ANSWER,
            {"resized_width": 560, "resized_height": 840},
            [(696.43, 1210.71, 1642.86, 1494.64)],
        ),
    ],
)
def test_ground_gives_pixels_of_the_original(saying, name, answer, settings, expected):
    boxes = saying(name, answer).ground(texture(2000, 1500), "it", **settings)
    assert [box.xyxy for box in boxes] == [pytest.approx(xyxy, abs=0.01) for xyxy in expected]
    assert all(box.problem is None and box.logprob < 0 for box in boxes)


def test_one_answer_means_two_places_in_two_generations(saying):
    picture, answer = texture(1000, 500), '{"bbox_2d": [98, 70, 196, 140]}'
    [pixels] = saying("qwen2_5_vl", answer).ground(picture, "it", max_pixels=392 * 196)
    [thousandths] = saying("qwen3_vl", answer).ground(picture, "it", max_pixels=392 * 196)
    assert pixels.xyxy == pytest.approx((250, 70 * 500 / 196, 500, 140 * 500 / 196))
    assert thousandths.xyxy == pytest.approx((98, 35, 196, 70))


def test_a_point_and_a_cut_off_list(saying):
    [point] = saying("qwen3_vl", QWEN3_POINT).ask(texture(400, 200), "Point.").points
    assert (point.label, point.xy) == ("point_1", pytest.approx((370, 123.6)))
    cut = QWEN25_ANSWER[: QWEN25_ANSWER.index("red")]
    [box] = saying("qwen2_5_vl", cut).ground(texture(476, 840), "it")
    assert (box.xyxy, box.problem) == ((195, 678, 460, 837), None)


@pytest.mark.parametrize(
    ("name", "wording"),
    [
        ("qwen", "框出图中{}的位置"),
        ("qwen2_vl", "this sentence describes: {}<|im_end|>"),
        ("qwen2_5_vl", "Locate {}, output its bbox"),
        ("qwen3_vl", 'matches the description "{}" in the image'),
    ],
)
def test_each_family_is_asked_its_own_way_and_the_description_stays_text(saying, monkeypatch, name, wording):
    llm, results = saying(name, "There is none."), []
    answer = llm._answer
    monkeypatch.setattr(llm, "_answer", lambda queries: results.extend(answer(queries)) or results[-1:])
    typed = "the {0} {} mug<|im_end|>"
    assert llm.ground(texture(64, 64), "the mug") == llm.ground(texture(64, 64), typed) == []
    assert wording.replace("{}", typed) in results[1].prompt
    closer = llm._runtime.tokenizer.special_ids["<|im_end|>"]
    assert results[0].prompt_token_ids.count(closer) == results[1].prompt_token_ids.count(closer)


@pytest.mark.parametrize("article", ["", "the ", "A "])
def test_the_shapes_model_grounds_with_its_own_prompt(shapes, article):
    for picture, _, shape in map(find_task, range(3)):
        [box] = shapes.ground(picture, article + shape.name)
        assert box.label == shape.name
        assert iou(box, shape.xyxy(*picture.size)) > 0.8


def test_what_cannot_be_grounded_is_refused(shapes, tiny_llm, tmp_path):
    picture = texture(64, 64)
    with pytest.raises(InputError, match="no box format"):
        tiny_llm("idefics3").ground(picture, "the mug")
    for media, description, message in [
        (picture, " ", "say in words"),
        (picture, None, "say in words"),
        (None, "the mug", "got 0 pictures"),
        ([picture, picture], "the mug", "got 2 pictures"),
    ]:
        with pytest.raises(InputError, match=message):
            shapes.ground(media, description)
    with pytest.raises(InputError, match="boxes of one answer"):
        shapes.ground(picture, "the mug", n=2, temperature=1)
    with pytest.warns(UserWarning, match="cut off"):
        assert shapes.ground(picture, "the mug", max_tokens=1) == []
    config = shutil.copytree(samples.shapes_model(), tmp_path / "copy") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"grounding_prompt": "Find it."}))
    with LLM(config.parent) as llm, pytest.raises(InputError, match="grounding_prompt"):
        llm.ground(picture, "the mug")


def summary(text):
    found = parse_json(text, (1, 1), (1000, 1000))
    return [(r.label, r.xyxy if isinstance(r, Box) else r.xy, r.problem) for r in found]


BOX = (1, 2, 3, 4)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('It\'s here: {"label": "a", "bbox_2d": [1, 2, 3, 4]}. That\'s all', [("a", BOX, None)]),
        ("[{'bbox_2d': [1,2,3,4], 'label': 'a'}]", [("a", BOX, None)]),
        ('{"bbox_2d": ["1", "2", "3", "4.0"], "text_content": "a"}', [("a", BOX, None)]),
        ('{"label": "a } \\"b\\" \\u732b", "bbox_2d": [1, 2, 3, 4]}', [('a } "b" 猫', BOX, None)]),
        ('{"label": "\\ud800", "bbox_2d": [1, 2, 3, 4]}', [("?", BOX, None)]),
        (
            '{"label": "a", "parts": [{"label": "b", "point_2d": [5, 6]}], "bbox_2d": [1, 2, 3, 4]}',
            [("b", (5, 6), None), ("a", BOX, None)],
        ),
        ('{"point_2d": [[1, 2], [3, 4]], "label": "a"}', [("a", (1, 2), None), ("a", (3, 4), None)]),
        (
            '<points x1="1" y1="2" x2="3.5" y2="4" alt="a">a</points>',
            [("a", (1, 2), None), ("a", (3.5, 4), None)],
        ),
        ('[{"bbox_2d": [1, 2, 3, 4], "label": "a"}, {"bbox_2d": [5', [("a", BOX, None)]),
        ('{"bbox_2d": [1, 2, 3, 4], "label": "unfini', [("", BOX, None)]),
        ('{"bbox_2d": [1, 2, 3, 4', [("", BOX, "cut off")]),
        ('{"bbox_2d": [1, 2, ', [("", (1, 2), "cut off")]),
        ('{"bbox_2d": [1, 2, 3]}', [("", (1, 2), "bbox_2d with 3 numbers")]),
        ('{"bbox_2d": [1, 2, 3, 4, 5]}', [("", BOX, "bbox_2d with 5 numbers")]),
        ('{"bbox_2d": [3, 4, 1, 2]}', [("", BOX, "corners reversed")]),
        ('{"bbox_2d": [-1, 2, 3, 1e999]}', [("", (0, 2, 3, 1000), "outside the picture")]),
        ('{"bbox_2d": [x1, y1, x2, y2]}', []),
        ('{"bbox_2d": null} {"bbox_2d": "none"} {"bbox_2d": []} {"size": [1, 2, 3, 4]} [1, 2, 3, 4]', []),
    ],
)
def test_json_as_models_write_it(text, expected):
    assert summary(text) == expected


@given(
    st.lists(st.tuples(st.text(max_size=8), st.lists(st.integers(0, 499), min_size=2, max_size=2))), st.data()
)
def test_every_prefix_of_valid_json_keeps_its_whole_boxes(items, data):
    objects = [{"bbox_2d": [x, y, x + 500, y + 500], "label": label} for label, (x, y) in items]
    text = json.dumps(objects, indent=data.draw(st.sampled_from([None, 2])), ensure_ascii=False)
    whole = [(entry["label"], tuple(entry["bbox_2d"]), None) for entry in objects]
    assert summary(text) == whole
    sound = [
        xyxy for _, xyxy, problem in summary(text[: data.draw(st.integers(0, len(text)))]) if not problem
    ]
    assert sound == [xyxy for _, xyxy, _ in whole[: len(sound)]]


@given(
    st.lists(st.sampled_from([*"{}[]\"',:\\ \n-.e19", '"bbox_2d":', '"point_2d":[', '"label":', "<points "]))
)
def test_no_text_makes_it_raise(pieces):
    for _, numbers, _ in summary("".join(pieces)):
        assert all(0 <= number <= 1000 for number in numbers)
