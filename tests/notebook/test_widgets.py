"""The widgets' Python side. test_lab.py drives them in a browser."""

import io

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.notebook.execute import WIDGET
from tests.support.scenes import find_task
from workbench.inspect.attention import combine

explorer_module = pytest.importorskip("workbench.notebook.explorer")
PICTURE, PROMPT, SHAPE = find_task(3)
HOSTILE = "<img src=x onerror=alert(1)> </style></div> {0} $x$"


def sent(explorer, token):
    """The levels that the browser has for a token of the current page."""
    maps = explorer._maps
    levels = np.frombuffer(maps["levels"], np.uint8).reshape(len(maps["shares"]), -1)
    return levels[explorer._tokens.index(token) % explorer_module.PAGE_TOKENS]


def assert_shows(explorer, token, grid):
    grid = grid.flatten().numpy()
    np.testing.assert_allclose(sent(explorer, token), 255 * (grid - grid.min()) / np.ptp(grid), atol=0.6)


def test_the_explorer_sends_the_maps_that_attention_gives(shapes):
    result = shapes.ask(PICTURE, PROMPT, logprobs=0)
    explorer = wb.explore(result, SHAPE.kind)
    assert result.tokens[explorer.token].strip() == SHAPE.kind
    for token in 0, 2, 9:
        assert_shows(explorer, token, result.attention(token).grid)
    for explorer.layer, explorer.head in (1, None), (-1, 3), (None, 0):
        looked = result.attention(2, explorer.layer, explorer.head, method="raw")
        assert_shows(explorer, 2, looked.grid)
        assert explorer._maps["shares"][2] == pytest.approx(looked.image_share, abs=1e-4)
    output = result.outputs[0]
    logprobs = [table[token].logprob for table, token in zip(output.logprobs, output.token_ids)]
    np.testing.assert_allclose(
        [t["probability"] for t in explorer._answer["tokens"]], np.exp(logprobs), atol=1e-4
    )


def test_each_picture_and_frame_has_its_maps(shapes):
    frames = [PICTURE.rotate(10 * step).resize((112, 112)) for step in range(6)]
    result = shapes.ask([PICTURE, frames], PROMPT, max_tokens=3)
    explorer = wb.explore(result)
    explorer.layer, explorer.media = 0, 1
    assert_shows(explorer, 1, result.attention(1, 0, method="raw").grids[1])
    assert [Image.open(io.BytesIO(frame)).size for frame in explorer._picture["frames"]] == [(112, 112)] * 3
    explorer.frame = 2
    explorer.media = 0
    assert explorer.frame == 0 and len(explorer._picture["frames"]) == 1


def test_a_long_answer_on_a_large_picture_stays_within_bounds(qwen, monkeypatch):
    monkeypatch.setattr(explorer_module, "SENT_BYTES", 4096)
    large = PICTURE.resize((4000, 3000))
    result = qwen.ask(large, "Go on.", max_pixels=200 * 28 * 28, max_tokens=140, ignore_eos=True)
    explorer = wb.explore(result, 0)
    assert len(explorer._maps["shares"]) == 128 and len(explorer._maps["levels"]) <= 4096
    assert explorer._maps["grid"] < explorer._maps["fullGrid"]
    assert Image.open(io.BytesIO(explorer._picture["frames"][0])).size == (900, 675)
    explorer.token = 135  # the last page is short, so its cells need no merging
    assert_shows(explorer, 135, result.attention(135).grid)


def test_sinks_are_crossed_and_left_out_of_a_raw_map_even_among_merged_cells(shapes, monkeypatch):
    monkeypatch.setattr(combine, "_SINK_TIMES", 1.5)  # this model has no sink by the usual measure
    result = shapes.ask(PICTURE.resize((224, 224)), PROMPT, max_tokens=4)
    explorer, first = wb.explore(result), result.layout.tokens((0, 0, 1, 1))[0]
    monkeypatch.setattr(explorer_module, "SENT_BYTES", 4 * 16)
    merged = wb.explore(result)
    assert (explorer._maps["grid"], merged._maps["grid"]) == ([8, 8], [4, 4])
    explorer.layer = 1
    for token in range(4):
        looked = result.attention(token, 1, method="raw")
        cells = [divmod(sink - first, 8) for sink in looked.sinks]
        assert explorer._maps["crosses"][token] == [[0, row, col] for row, col in cells]
        assert {*map(tuple, merged._maps["crosses"][token])} == {
            (0, row // 2, col // 2) for row, col in cells
        }
        for cell in cells:
            looked.grid[cell] = looked.grid.min()
        assert_shows(explorer, token, looked.grid)
    assert any(explorer._maps["crosses"])


@pytest.mark.parametrize(("how", "edit"), [("cover", wb.occlude), ("hide", wb.knockout)])
def test_a_probe_gives_what_but_and_control_give(shapes, how, edit):
    result = shapes.ask([PICTURE.rotate(180), PICTURE], PROMPT, temperature=1.5, max_tokens=8)
    explorer, box = wb.explore(result), SHAPE.xyxy(*PICTURE.size)
    explorer.media = 1
    explorer.region = box
    expected = result.but(edit(box, media=1))
    for ours, theirs in (explorer.probe(how), expected), (explorer.control, expected.control):
        assert (ours.tokens, repr(ours)) == (theirs.tokens, repr(theirs))
    scan = result.scan(lambda region: edit(region, media=1), regions=[box, explorer._probe.control.box])
    shown = [float(card["facts"][-1].split()[-1]) for card in explorer._outcomes["cards"]]
    assert shown == pytest.approx([scan.baseline, *scan.logprobs.tolist()], abs=0.006)
    explorer.media = 0
    assert explorer.region is None and explorer.edited.tokens == expected.tokens


def test_a_probe_darkens_the_whole_cells_that_it_hides(shapes):
    explorer = wb.explore(shapes.ask(Image.new("RGB", (224, 224), "white"), PROMPT, max_tokens=1))
    explorer.region = (40, 40, 70, 45)  # within the cells from (28, 28) to (84, 56)
    explorer.probe("hide")
    dark = np.asarray(Image.open(io.BytesIO(explorer._outcome_pictures[1])).convert("L")) < 128
    rows, cols = np.nonzero(dark)
    assert (cols.min(), rows.min(), cols.max() + 1, rows.max() + 1) == (28, 28, 84, 56)
    assert explorer._outcomes["cards"][1]["facts"][0] == "Region 40, 40, 70, 45, 2 tokens"


def test_a_control_leaves_earlier_edits_in_place_and_may_not_fit(shapes):
    earlier = wb.occlude((0, 0, 100, 100))
    explorer = wb.explore(shapes.ask(PICTURE, PROMPT, edits=[earlier], max_tokens=2))
    explorer.region = (200, 200, 300, 300)
    explorer.probe("cover")
    assert f"edits=[{earlier!r}, occlude(" in repr(explorer.control) != repr(explorer.edited)
    explorer.region = (0, 0, 600, 400)
    explorer.probe("cover")
    assert explorer.control is None and "edit a smaller region" in explorer._outcomes["noControl"]


def test_a_closed_model_is_reported_in_the_widgets():
    with wb.LLM("shapes", device="cpu") as llm:
        explorer, comparison = wb.explore(llm.ask([PICTURE] * 2, PROMPT)), wb.compare(llm, PICTURE, PROMPT)
    explorer.media = 1
    assert "closed" in explorer._maps["error"] and "closed" in explorer._repr_mimebundle_()["text/html"]
    explorer._on_button(explorer, {"how": "cover", "media": 1, "region": [0, 0, 9, 9]}, [])
    assert "closed" in explorer._outcomes["error"]
    comparison._columns[0].controls["seed"].value = 1
    assert comparison.results[0] is None and "closed" in comparison._repr_mimebundle_()["text/html"]


def test_a_column_equals_the_same_request_alone_and_follows_its_controls(shapes):
    comparison = wb.compare(shapes, PICTURE, PROMPT, max_pixels=[5000, None, 20000], top_k=5)
    for budget, result in zip([5000, None, 20000], comparison.results, strict=True):
        assert result.tokens == shapes.ask(PICTURE, PROMPT, max_pixels=budget).tokens
    others, controls = comparison.results[1:], comparison._columns[0].controls
    changes = {"prompt": f"Where is the {SHAPE.name}?", "temperature": 1.5, "top_p": 0.9, "seed": 7}
    for name, value in changes.items():
        controls[name].value = value
    alone = shapes.ask(PICTURE, **changes, max_pixels=5000, top_k=5, max_tokens=256)
    assert (comparison.results[0].tokens, comparison.results[0].settings) == (alone.tokens, alone.settings)
    assert comparison.results[1:] == others


def test_a_flat_list_of_choices_is_one_value_and_a_list_of_lists_varies(shapes):
    flat = wb.compare(shapes, PICTURE, PROMPT, choices=["yes", "no", "maybe"])
    assert [result.text in ("yes", "no", "maybe") for result in flat.results] == [True, True]
    nested = wb.compare(shapes, PICTURE, PROMPT, choices=[["yes"], ["no"]])
    assert [result.text for result in nested.results] == ["yes", "no"]
    assert nested._repr_mimebundle_()["text/html"].count("<i>choices</i>") == 2


def test_both_widgets_carry_a_still_in_which_text_stays_text(shapes):
    result = shapes.ask(PICTURE, HOSTILE, max_tokens=2)
    for widget in wb.explore(result), wb.compare(shapes, PICTURE, [HOSTILE, PROMPT], max_tokens=2):
        bundle = widget._repr_mimebundle_()
        assert bundle[WIDGET]["model_id"] == widget.model_id
        assert '<img src="data:image/jpeg' in bundle["text/html"]
        assert "&lt;img src=x" in bundle["text/html"] and "<img src=x" not in bundle["text/html"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: wb.explore("text"), "give a Result"),
        (lambda llm: wb.explore(llm.ask(None, "Hi", max_tokens=1)), "no picture"),
        (lambda llm: wb.explore(llm.ask(PICTURE, PROMPT), "zebra"), "not in the answer"),
        (lambda llm: wb.explore(llm.ask(PICTURE, PROMPT), 9, tokens=slice(3)), "leaves out"),
        (lambda llm: setattr(wb.explore(llm.ask(PICTURE, PROMPT)), "layer", 3), "layer=3"),
        (lambda llm: wb.explore(llm.ask(PICTURE, PROMPT)).probe("cover"), "No region"),
        (lambda llm: setattr(wb.explore(llm.ask(PICTURE, PROMPT)), "region", (700, 0, 800, 9)), "outside"),
        (lambda llm: wb.compare("shapes", PICTURE, PROMPT), "takes an LLM"),
        (lambda llm: wb.compare(llm, PICTURE, ["a", "b"], seed=range(3)), "prompt has 2, seed has 3"),
        (lambda llm: wb.compare(llm, PICTURE, PROMPT, seed=range(5)), "llm.sweep"),
        (lambda llm: wb.compare(llm, PICTURE, PROMPT, temperature="hot"), "temperature='hot'"),
        (lambda llm: wb.compare(llm, PICTURE, PROMPT, temprature=1), "Did you mean"),
    ],
)
def test_refusals(shapes, call, cause):
    with pytest.raises(wb.InputError, match=cause):
        call(shapes)
