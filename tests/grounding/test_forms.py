"""The forms in which models write regions, and the text that only resembles them."""

import json
import random

import pytest

from workbench.grounding import Box, Coordinates, final_part, parse_regions

A, B = (100, 200, 300, 600), (500, 100, 900, 400)
a, b = list(A), list(B)


def parse(text, **options):
    return parse_regions(text, (1, 1), (1000, 1000), **options)


def summary(regions):
    return [(r.label, r.xyxy if isinstance(r, Box) else r.xy) for r in regions]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f'{{"label": "cup", "bbox_2d": {a}, "label": "pen", "bbox_2d": {b}}}', [("cup", A), ("pen", B)]),
        (
            f'{{"bbox_2d": {a}, "object_name": "cup", "bbox_2d": {b}, "object_name": "pen"}}',
            [("cup", A), ("pen", B)],
        ),
        (f'{{"label": "cup", "bbox_2d": {a}, "bbox_2d": {b}}}', [("cup", A), ("cup", B)]),
        (f'{{"bbox_2d": {a}, "label": "cup", "bbox_2d": {b}, "label": "p', [("cup", A), ("", B)]),
        (f'{{"label": "cup", "instances": [{{"box": {a}}}]}}', [("cup", A)]),
        ('{"bbox": [[100, 200], [300, 600]]}', [("", A)]),
        ('{"bbox": "(100,200),(300,600)", "label": "cup"}', [("cup", A)]),
        ("{'bbox': (100, 200, 300, 600)}", [("", A)]),
        (f"{a}<|im_end|>", [("", A)]),
        (f"[{a}, {b}]", [("", A), ("", B)]),
        (f"{a}\n{b}.", [("", A), ("", B)]),
        (f"Here:\n```json\n{a}\n```", [("", A)]),
        (f"<think>{b}</think> <answer>{a}</answer>", [("", A)]),
        ("[(100, 200), (300, 600)]", [("", A)]),
        ("(250, 500)", [("", (250, 500))]),
        ("cup(100, 200), (300, 600), (500, 100), (900, 400)", [("cup", A), ("cup", B)]),
        (f"<ref>cup</ref><box>[{a}, {b}]</box>", [("cup", A), ("cup", B)]),
        (
            '<tool_call>{"name": "use", "arguments": {"action": "left_click", "coordinate": [250, 500]}}',
            [("left_click", (250, 500))],
        ),
        ("<point>250 500</point>", [("", (250, 500))]),
        ('<p class="x" data-bbox="100 200 300 600"><b>Tea</b> &amp; cake</p> More', [("Tea & cake", A)]),
        ("<!-- Table (100, 200, 300, 600) -->", [("Table", A)]),
        (f'<box>(100,200),(300,600)</box> and {{"bbox": {b}}}', [("", A), ("", B)]),
    ],
)
def test_forms(text, expected):
    regions, warning = parse(text)
    assert (summary(regions), warning) == (expected, None)
    assert not any(region.problem for region in regions)


@pytest.mark.parametrize(
    "text",
    [
        f"The cup is at {a}.",
        f"The bounding box of the cup is {a}.",
        f"cup: {a}",
        f"{a} is the cup.",
        "cup (100, 200), (300, 600)",
        "100, 200, 300, 600",
        "click(start_box='(250,500)')",
        '{"x1": 100, "y1": 200, "x2": 300, "y2": 600}',
        '{"bbox_3d": [0.1, 0.2, 3.0, 1, 1, 1, 0, 0, 0]}',
        '{"polygon": [[1, 2], [3, 4], [5, 6]]}',
        "<loc0100><loc0200><loc0300><loc0600> cup",
        "杯子的坐标是[100, 200, 300, 600]",
        f'<think>{{"bbox_2d": {a}}}',
    ],
)
def test_coordinates_that_are_not_read_are_reported(text):
    regions, warning = parse(text)
    assert regions == []
    assert "coordinates" in warning


@pytest.mark.parametrize(
    "text",
    [
        "The scores were [10, 20, 30, 40] in all.",
        "Primes: [2, 3, 5, 7]",
        f"The prices are {a}.",
        "The box holds 10, 20, 30 or 40 pens.",
        "[1, 2, 3]",
        "[10, 20, 30, 40, 50]",
        '{"size": [640, 480], "points": [3, 1, 4, 1]}',
        "It costs 1,000 (or 2,500).",
        f"The box is at {a}?</think>There is none.",
    ],
)
def test_ordinary_numbers_are_neither_regions_nor_reported(text):
    assert parse(text) == ([], None)


def test_a_model_with_no_box_format_reports_its_coordinates():
    assert "scale is unknown" in parse_regions(str(a), None, (400, 200)).warning
    assert parse_regions("A cup.", None, (400, 200)) == ([], None)


@pytest.mark.parametrize("numbers", ["0.125, 0.25, 0.5, 0.75", "0.0, 0.0, 1.0, 1.0", ".5, .5"])
def test_fractions_are_flagged(numbers):
    [region] = parse(f'{{"coordinate": [{numbers}]}}').regions
    assert "look like fractions" in region.problem


def test_a_family_states_its_scale_and_axis_order():
    scale = Coordinates(steps=1000).scale((400, 200), (224, 112))
    text = '{"box_2d": [200, 100, 600, 300]} <point x="250" y="500">'
    regions = parse_regions(text, scale, (400, 200), y_first=True).regions
    assert summary(regions) == [("", (40, 40, 120, 120)), ("", (100, 100))]


@pytest.mark.parametrize("time", ["61.5", '"61.5"', '"61.5 seconds"', '"01:01.5"'])
def test_times(time):
    text = (
        f'[{{"bbox": {a}, "time": {time}}}, {{"time": {time}, "in": [{{"point": [1, 2]}}]}}, {{"bbox": {a}}}]'
    )
    assert [region.time for region in parse(text).regions] == [61.5, 61.5, None]


@pytest.mark.parametrize(
    ("start", "answer", "final"),
    [
        ("", "red", "red"),
        ("It is ", "red", "red"),
        ("", "a</think>b</think>red", "red"),
        ("<think>", "blue</think>red", "red"),
        ("<think></think>It is ", "red", "red"),
        ("<think>\n", "red", None),
        ("", "<think>a</think>b<think>c", None),
    ],
)
def test_final_part(start, answer, final):
    assert final_part(answer, start) == final


FORMS = [
    lambda label, c: json.dumps({"bbox_2d": c, "label": label}),
    lambda label, c: f"```json\n{json.dumps([{'object_name': label, 'box_2d': c}], indent=2)}\n```",
    lambda label, c: repr({"label": label, "bbox": c}),
    lambda label, c: json.dumps({"name": "use", "arguments": {"action": label, "coordinate": c}}),
    lambda label, c: "<ref>{}</ref><box>({},{}),({},{})</box>".format(label, *c),
    lambda label, c: f"<|object_ref_start|>{label}<|object_ref_end|><|box_start|>{c}<|box_end|>",
    lambda label, c: '<p data-bbox="{1} {2} {3} {4}">{0}</p>'.format(label, *c),
    lambda label, c: "\n{}({}, {}), ({}, {})".format(label, *c),
    lambda label, c: f"<answer>{c}</answer>",
]
PROSE = ["It's here. ", "我看到了。", "The scores were [10, 20, 30, 40]. ", 'A "quote" (of 3). ', "\n", ""]


@pytest.mark.parametrize("form", range(len(FORMS)))
def test_random_regions_among_prose_come_back(form):
    rng = random.Random(form)
    for _ in range(60):
        text, expected = rng.choice(["", f'{{"bbox": {a}}}</think>']), []
        for _ in range(rng.randint(1, 4)):
            (x1, x2), (y1, y2) = (sorted(rng.sample(range(2, 1001), 2)) for _ in "xy")
            label = rng.choice(["cup", "red pen", "杯子", "no 7"])
            written = FORMS[form](label, [x1, y1, x2, y2])
            text += f"{rng.choice(PROSE)}{written}. {rng.choice(PROSE)}"
            expected.append((label if "answer" not in written else "", (x1, y1, x2, y2)))
        regions, warning = parse(text)
        assert (summary(regions), warning) == (expected, None), text
        for box in regions:
            spelt = "".join(c if c.isdigit() else " " for c in text[slice(*box.span)])
            assert tuple(map(int, spelt.split())) == box.xyxy
        cut = rng.randrange(len(text))
        assert summary(parse(text[cut:], start=text[:cut]).regions) == expected


PIECES = [
    *"{}[]()\"',:<> \n-.e1",
    *[
        '"bbox":',
        '"coordinate":[',
        '"label":"',
        '"time":',
        "<box>",
        "</box>",
        "<ref>",
        "<|im_end|>",
        "<answer>",
    ],
    *[
        "```",
        '<p data-bbox="',
        "<point>",
        "<points x1=",
        "<!-- a",
        "(1,2)",
        "(3,4),",
        "1, 2",
        "1e999",
        "&#",
        "</think>",
    ],
    *[
        '{"a":',
        '"bbox":[1,2,3,4],"label":"a",',
        "a(1,2),(3,4) ",
        "box (",
        "x=1 ",
        "<loc1>",
        "<a ",
        "[1,2,3,4]",
    ],
]


def test_no_text_raises():
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices(PIECES, k=rng.randint(1, 25)))
        for region in parse(text).regions:
            assert all(0 <= value <= 1000 for value in summary([region])[0][1]), text
            assert 0 <= region.span[0] < region.span[1] <= len(text)


@pytest.mark.parametrize(
    "piece", ["[", " ", "1", "<a ", '{"a":', '"label":"', "<box>", "(3,4),", "```[", "[1] "]
)
def test_long_repetition_ends(piece):
    """A model can repeat itself up to its limit. At this length, a quadratic search would take minutes."""
    assert not any(
        region.problem is None for region in parse("See " + piece * (200_000 // len(piece))).regions
    )
