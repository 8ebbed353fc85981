import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.errors import InputError
from workbench.grounding import Box, Point, iou, parse_regions


def parse(text):
    """On a picture of 1000x1000, so that pixels equal the written numbers."""
    return parse_regions(text, (1, 1), (1000, 1000)).regions


def summary(text):
    return [(r.label, r.xyxy if isinstance(r, Box) else r.xy, r.problem) for r in parse(text)]


APPLES = [("Two apples", (302, 257, 582, 671), None), ("Two apples", (603, 252, 878, 642), None)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        # The first three are real answers: two of Qwen-VL-Chat and one of Qwen2-VL.
        ("<ref>击掌</ref><box>(536,509),(588,602)</box>", [("击掌", (536, 509, 588, 602), None)]),
        ("<ref> Two apples</ref><box>(302,257),(582,671)</box><box>(603,252),(878,642)</box>", APPLES),
        (
            "<|object_ref_start|>击掌<|object_ref_end|><|box_start|>(531,516),(581,596)<|box_end|>",
            [("击掌", (531, 516, 581, 596), None)],
        ),
        ("<|box_start|>(1, 2), (3.5, 4)<|box_end|><|im_end|>", [("", (1, 2, 3.5, 4), None)]),
        ("<ref>tip</ref><box>(5,6)</box>", [("tip", (5, 6), None)]),
        (
            "A <ref>cat</ref><box>(1,2),(3,4)</box> beside this: <box>(5,6),(7,8)</box>",
            [("cat", (1, 2, 3, 4), None), ("", (5, 6, 7, 8), None)],
        ),
        ("red circle(88,71),(329,311)", [("red circle", (88, 71, 329, 311), None)]),
        ("(88,71),(329,311)<|im_end|>", [("", (88, 71, 329, 311), None)]),
        (" Two apples(302,257),(582,671)(603,252),(878,642)", APPLES),
        (
            "I see two. cat(1,2),(3,4), 狗(5,6),(7,8)",
            [("cat", (1, 2, 3, 4), None), ("狗", (5, 6, 7, 8), None)],
        ),
    ],
)
def test_well_formed_answers(text, expected):
    assert summary(text) == expected


def test_each_axis_has_its_own_scale_and_the_span_covers_the_coordinates():
    text = "<ref>杯子</ref><box>(100,200),(1000,1000)</box>"
    [box] = parse_regions(text, (1.2, 0.9), (1200, 900)).regions
    assert box.xyxy == pytest.approx((120, 180, 1200, 900))
    assert text[slice(*box.span)] == "(100,200),(1000,1000)"
    assert (box.problem, box.quad, box.logprob, box.media) == (None, None, None, 0)


def test_the_far_edge_is_inside_at_every_size():
    for side in range(1, 3000):
        [box] = parse_regions("<box>(0,0),(1000,1000)</box>", (side / 1000,) * 2, (side, side)).regions
        assert box.problem is None


@pytest.mark.parametrize(
    "form",
    [
        "<ref>STOP</ref><quad>{}</quad>",
        "<|object_ref_start|>STOP<|object_ref_end|><|quad_start|>{}<|quad_end|>",
        "STOP{}",
    ],
)
def test_a_quad_keeps_its_corners(form):
    [box] = parse(form.format("(10,20),(90,10),(95,50),(15,60)"))
    assert (box.label, box.xyxy, box.problem) == ("STOP", (10, 10, 95, 60), None)
    assert box.quad == ((10, 20), (90, 10), (95, 50), (15, 60))


@pytest.mark.parametrize(
    ("text", "where", "problem"),
    [
        ("<box>(-5,20),(1200,40)</box>", (0, 20, 1000, 40), "outside the picture"),
        (f"<box>(5,20),({'9' * 5000},40)</box>", (5, 20, 1000, 40), "outside the picture"),
        ("<box>(30,40),(10,20)</box>", (10, 20, 30, 40), "corners reversed"),
        ("<box>(10,20),(10,40)</box>", (10, 20, 10, 40), "no area"),
        ("<box>(1,2),(3,4),(5,6)</box>", (1, 2, 5, 6), "a box with 3 corners"),
        ("<quad>(1,2),(3,4)</quad>", (1, 2, 3, 4), "a quad with 2 corners"),
        ("<box>1 2 3 4</box>", (1, 2, 3, 4), "not written as (x,y) corners"),
        ("<box>(1,2),(3,x)</box>", (1, 2), "stray text among the corners"),
        ("<box>(10,20),(30,4", (10, 20), "cut off"),
        ("<quad>(1,2),(3,4),(5", (1, 2, 3, 4), "cut off"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_region_is_kept_and_flagged(text, where, problem):
    assert summary(text) == [("", where, problem)]


@pytest.mark.parametrize(
    "text",
    [
        "<ref>a</ref><box>(302,257),(582,671)</box><ref>b</ref><quad>(10,20),(90,10),(95,50),(15,60)</quad>",
        "a(302,257),(582,671)(603,252),(878,642)",
    ],
)
def test_cutting_an_answer_anywhere_never_gives_an_unflagged_wrong_box(text):
    whole = parse(text)
    for stop in range(len(text)):
        trusted = [region for region in parse(text[:stop]) if region.problem is None]
        assert trusted == whole[: sum(box.span[1] <= stop for box in whole)]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "The line passes through (1,2),(3,4).",
        "The corners are (1, 2), (3, 4).",
        "f(1,2) is 3, and the crowd was large(1,000).",
        "edges=[(1,2),(3,4)]",
        "path(1,2),(3,4),(5,6)",
        "<ref>nothing</ref><box></box>",
    ],
)
def test_prose_is_not_a_box(text):
    assert parse(text) == []


MARKERS = ["<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>", "<|box_start|>", "<|box_end|>"]
CORNER = st.builds("({},{})".format, st.integers(-50, 1200), st.integers(-50, 1200))
PIECE = st.sampled_from([*MARKERS, *"(),.-9 \n"]) | st.lists(CORNER, max_size=5).map(",".join) | st.text()


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(PIECE, max_size=12).map("".join))
def test_any_text_gives_ordered_regions_inside_the_picture(text):
    done = 0
    for region in parse_regions(text, (0.64, 0.48), (640, 480)).regions:
        x1, y1, x2, y2 = region.xy * 2 if isinstance(region, Point) else region.xyxy
        assert 0 <= x1 <= x2 <= 640
        assert 0 <= y1 <= y2 <= 480
        assert done <= region.span[0] < region.span[1] <= len(text)
        done = region.span[1]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ((0, 0, 2, 2), (1, 1, 3, 3), 1 / 7),
        (Box("a", (0, 0, 4, 2)), [0, 0, 2, 2], 0.5),
        ((0, 0, 1, 1), (2, 2, 3, 3), 0),
        ((1, 1, 1, 1), (1, 1, 1, 1), 0),
    ],
)
def test_iou(a, b, expected):
    assert iou(a, b) == iou(b, a) == pytest.approx(expected)


@pytest.mark.parametrize("box", [(1, 2, 3), "1234", None, (0, 0, 1, float("nan")), Point("a", (1, 2))])
def test_iou_refuses_what_is_not_a_box(box):
    with pytest.raises(InputError, match="not a box"):
        iou(box, (0, 0, 1, 1))
