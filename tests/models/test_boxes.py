"""Each generation's boxes, from its own syntax and scale to pixels of the original."""

import base64
import contextlib
import itertools
import json
import shutil
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.server.helpers import post
from tests.support.cases import texture
from tests.support.scenes import find_task
from workbench import LLM, InputError, SamplingParams, iou, load_run, samples, serve
from workbench.cli import flags, main
from workbench.engine.sampler import Sampler
from workbench.grounding import Box, parse_regions
from workbench.webui.exchange import Answer, Question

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
        tokens = itertools.cycle(ids)  # each request reads them to their end
        monkeypatch.setattr(Sampler, "sample", lambda *_: torch.tensor([next(tokens)]))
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


CUP, PEN = (40, 40, 120, 120), (200, 20, 360, 80)
TIMED = '[{"time": 0.0, "bbox_2d": [100, 200, 300, 600]}, {"time": 1.5, "bbox_2d": [500, 100, 900, 400]}]'


@pytest.mark.parametrize(
    ("name", "answer", "expected", "digits"),
    [
        ("qwen", "[100, 200, 300, 600]", [("", CUP)], "100200300600"),
        ("qwen2_vl", '{"bbox_2d": [100, 200, 300, 600], "label": "cup"}', [("cup", CUP)], "100200300600"),
        ("qwen2_vl", "(100, 200), (300, 600)", [("", CUP)], "100200300600"),
        (
            "qwen2_vl",
            "<|box_start|>(100,200),(300,600),(500,100),(900,400)<|box_end|>",
            [("", CUP), ("", PEN)],
            "500100900400",
        ),
        ("qwen3_vl", '[{"box_2d": [100, 200, 300, 600], "label": "cup"}]', [("cup", CUP)], "100200300600"),
        ("qwen3_vl", '猫 {"bbox": [1, 2, 3, 4]}</think>[500, 100, 900, 400]', [("", PEN)], "500100900400"),
        ("qwen2_5_vl", '<h1 data-bbox="28 14 196 28">Menu</h1>', [("Menu", (50, 25, 350, 50))], "281419628"),
    ],
)
def test_each_form_is_on_its_family_scale_and_can_be_inspected(saying, name, answer, expected, digits):
    seen = {"resized_width": 224, "resized_height": 112} if name == "qwen2_5_vl" else {}
    result = saying(name, answer).ask(texture(400, 200), "Where?", **seen)
    assert [(box.label, box.xyxy) for box in result.boxes] == [(a, pytest.approx(b)) for a, b in expected]
    assert result.box_warning is None
    assert "".join(digit.text.strip() for digit in result.confidence().boxes[-1].digits) == digits
    assert result.boxes[-1].logprob < 0
    assert result.attention(result.boxes[-1], method="raw").image_share > 0


def test_unread_coordinates_are_reported_wherever_boxes_are(saying, tmp_path):
    llm, picture = saying("qwen3_vl", "The cup is at [100, 200, 300, 600]."), texture(64, 64)
    result = llm.ask(picture, "Where?")
    for use in lambda: result.boxes, result.draw, lambda: llm.ground(picture, "cup"):
        with pytest.warns(UserWarning, match="not read: '100, 200, 300, 600'"):
            use()
    assert "were not read" in result._repr_html_()
    with pytest.warns(UserWarning, match="missing from 1 of 1 cells"):
        llm.sweep([picture], "Where?", out=tmp_path / "run", use_tqdm=False)
    saved = load_run(tmp_path / "run")
    assert saved[0].box_warning == result.box_warning
    assert "coordinates not read" in str(saved.grid())


def test_the_command_the_server_and_the_panel_report_them_too(saying, monkeypatch, capsys, tmp_path):
    llm, path = saying("qwen3_vl", "The cup is at [100, 200, 300, 600]."), tmp_path / "a.png"
    texture(64, 64).save(path)
    monkeypatch.setattr(flags, "load_llm", lambda _: contextlib.nullcontext(llm))
    main(["ask", str(path), "Where?", "--json"])
    printed = capsys.readouterr()
    warning = json.loads(printed.out)["box_warning"]
    assert "were not read" in warning and printed.err.count(warning) == 1

    url = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    with serve(llm) as server:
        assert post(server.url, messages=messages, max_tokens=99).json()["choices"][0]["warnings"] == [
            warning
        ]

    answer = Answer(Question("Where?", (), [], {"temperature": 0}, ()), llm.ask(path, "Where?"))
    assert any("were not read" in note for note in answer.notes)


@pytest.mark.parametrize(
    ("answer", "expected", "scores"),
    [
        ("Blue? No.\n</think>\n\nred", "red", {"exact_match": 1}),
        ("<think>red", "red", {"exact_match": 0}),
        (
            '{"bbox": [500, 100, 900, 400]}</think>{"bbox": [100, 200, 300, 600]}',
            CUP,
            {"iou": 1, "accuracy": 1},
        ),
    ],
)
def test_only_the_final_part_is_scored(saying, answer, expected, scores):
    row = {"image": texture(400, 200), "question": "What?", "box" if expected == CUP else "answer": expected}
    [cell] = saying("qwen3_vl", answer).sweep(dataset=[row], use_tqdm=False)
    assert (cell.text, cell.scores) == (answer, pytest.approx(scores))


def test_a_prompt_can_open_the_reasoning_but_a_question_cannot(saying):
    llm, picture = saying("qwen3_vl", "[100, 200, 300, 600]"), texture(400, 200)
    assert llm.ask(picture, "Reason in <think>").boxes[0].xyxy == CUP
    prompt = "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|><|im_end|>\n"
    prompt += "<|im_start|>assistant\n<think>\n"
    raw = {"prompt": prompt, "multi_modal_data": {"image": picture}}
    [result] = llm.generate(raw, SamplingParams(max_tokens=40), use_tqdm=False)
    with pytest.warns(UserWarning, match="ends before </think>"):
        assert (result.boxes, result.final_text) == ([], "")


@pytest.mark.parametrize("cut", ["(100,", "", "(100,200),(300,600)"])
def test_a_box_is_read_from_the_given_start_and_the_answer(saying, cut):
    rest = "(100,200),(300,600)".removeprefix(cut)
    messages = [
        {"role": "user", "content": [{"type": "image", "image": texture(400, 200)}]},
        {"role": "assistant", "content": f"<|object_ref_start|>cup<|object_ref_end|><|box_start|>{cut}"},
    ]
    llm = saying("qwen2_vl", rest + "<|box_end|>")
    [result] = llm.chat(messages, SamplingParams(max_tokens=40), continue_final_message=True, use_tqdm=False)
    [box] = result.boxes
    assert (result.text, box.label, box.xyxy, box.problem) == (rest, "cup", CUP, None)
    assert (rest[slice(*box.span)], box.logprob is None) == (rest, not rest)


def marked_halves(sheet):
    """Whether each half of each of two frames, which lie side by side, has a blue mark."""
    pixels = np.asarray(sheet).astype(int)
    blue = pixels[..., 2] - pixels[..., 0] > 150
    return [
        bool(part.any()) for part in np.array_split(blue[:, : blue.shape[1] - 8], [190, 420, 600], axis=1)
    ]


def test_each_timed_box_is_drawn_on_its_own_frame(saying, tmp_path):
    frames = [Image.new("RGB", (400, 200), (60 * index,) * 3) for index in range(4)]
    llm, video = saying("qwen3_vl", TIMED), {"type": "video", "video": frames, "sample_fps": 2}
    result = llm.ask(video, "Track it.")
    assert [box.time for box in result.boxes] == [0, 1.5]
    [cell] = llm.sweep([video], "Track it.", out=tmp_path / "run", use_tqdm=False)
    with warnings.catch_warnings(action="error"):
        sheets = result.draw(), load_run(tmp_path / "run")[0].draw()
    for sheet in sheets:
        assert marked_halves(sheet) == [True, False, False, True]
        assert [sheet.getpixel((x, 190))[0] for x in (200, 600)] == pytest.approx([0, 180], abs=3)
    cell._folder.preview(cell._answer["frames"][1][1]).unlink()
    with pytest.warns(UserWarning, match="no copy of 1 of the marked frames"):
        assert load_run(tmp_path / "run")[0].draw().size == (400, 200)


def summary(text):
    found = parse_regions(text, (1, 1), (1000, 1000)).regions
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
