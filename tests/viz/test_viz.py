import base64
import io
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from workbench.errors import InputError
from workbench.grounding import Box, Point
from workbench.viz import contact_sheet, draw_boxes, draw_heat, html

GREY = (128, 128, 128)


def blank(width=400, height=300, color=GREY):
    return Image.new("RGB", (width, height), color)


def ink(image):
    """Where a drawing differs from the blank picture, as [y, x]."""
    return (np.asarray(image) != GREY).any(-1)


def ink_bounds(image):
    ys, xs = np.nonzero(ink(image))
    return xs.min(), ys.min(), xs.max() + 1, ys.max() + 1


def hottest(image):
    warmth = np.asarray(image).astype(int)[..., :2].sum(-1)
    ys, xs = np.nonzero(warmth == warmth.max())
    return xs.mean(), ys.mean()


def test_a_box_is_an_outline_at_its_coordinates_on_a_copy():
    picture = blank()
    drawn = draw_boxes(picture, [Box("", (50, 80, 300, 200))])
    assert ink_bounds(drawn) == pytest.approx((50, 80, 300, 200), abs=2)
    assert not ink(drawn)[85:195, 55:295].any()
    assert not ink(picture).any()


def test_a_quad_is_drawn_and_not_its_bounds():
    diamond = Box("", (100, 50, 300, 250), quad=((200, 50), (300, 150), (200, 250), (100, 150)))
    drawn = ink(draw_boxes(blank(), [diamond]))
    assert drawn[100, 250]
    assert not drawn[50, 100]


def test_a_point_is_drawn_at_its_place():
    x1, y1, x2, y2 = ink_bounds(draw_boxes(blank(), [], [Point("", (120, 40))]))
    assert ((x1 + x2) / 2, (y1 + y2) / 2) == pytest.approx((120, 40), abs=1)


def test_a_flagged_box_is_dashed():
    def bottom_edge(problem):
        return ink(draw_boxes(blank(), [Box("a", (50, 80, 300, 200), problem=problem)]))[200, 50:300]

    assert bottom_edge(None).all()
    assert 0.3 < bottom_edge("cut off").mean() < 0.9


def test_marks_keep_their_proportion_on_a_large_picture():
    small, large = (
        ink(draw_boxes(blank(600 * k, 400 * k), [Box("mug", (100 * k, 100 * k, 300 * k, 300 * k))])).mean()
        for k in (1, 4)
    )
    assert large == pytest.approx(small, rel=0.3)


@pytest.mark.parametrize("xyxy", [(0, 0, 30, 30), (380, 0, 400, 30), (380, 280, 400, 300), (0, 0, 400, 300)])
def test_a_label_at_an_edge_stays_whole(xyxy):
    def lettering(xyxy):
        one, other = (
            np.asarray(draw_boxes(blank(), [Box(text, xyxy)])) for text in ("左边的杯子", "一二三四五")
        )
        return (one != other).any(-1).sum()

    assert lettering(xyxy) == lettering((150, 100, 200, 200)) > 100


def test_chinese_characters_have_their_own_glyphs():
    drawings = {draw_boxes(blank(), [Box(char, (50, 80, 300, 200))]).tobytes() for char in "击掌貓の"}
    assert len(drawings) == 4


def test_labels_of_coinciding_boxes_do_not_hide_each_other():
    def drawn(hidden):
        return draw_boxes(blank(), [Box(hidden, (50, 80, 300, 200)), Box("a longer one", (50, 80, 300, 200))])

    assert drawn("猫") != drawn("狗")


@pytest.mark.parametrize("size", [(1, 1), (332, 27), (10, 3000)])
@pytest.mark.parametrize("mode", ["RGBA", "P", "L"])
def test_any_picture_can_be_drawn_on(size, mode):
    picture = Image.new(mode, size)
    boxes = [Box("long\n\0\ud800" * 500, (0, 0, *size)), Box("far", (-90, -90, -50, -50), problem="outside")]
    for drawn in (draw_boxes(picture, boxes), draw_heat(picture, np.eye(2), marks=[(0, 0)])):
        assert (drawn.size, drawn.mode) == (size, "RGB")
    assert max(contact_sheet([picture], ["a"]).size) < 3000


def one_hot(row, col):
    grid = np.zeros((6, 8))
    grid[row, col] = 1e-4
    return grid


def test_heat_peaks_at_the_centre_of_its_cell():
    assert hottest(draw_heat(blank(), one_hot(1, 5))) == pytest.approx((275, 75), abs=2)


def test_heat_follows_the_extent_of_a_padded_picture():
    assert hottest(draw_heat(blank(), one_hot(1, 5), extent=(480, 600))) == pytest.approx((330, 150), abs=2)


def test_a_sink_is_crossed_and_does_not_drown_the_map():
    grid = one_hot(1, 5)
    plain = np.asarray(draw_heat(blank(), grid))
    grid[5, 7] = 0.9
    ys, xs = np.nonzero((np.asarray(draw_heat(blank(), grid, marks=[(5, 7)])) != plain).any(-1))
    assert (xs.mean(), ys.mean()) == pytest.approx((375, 275), abs=2)
    assert np.ptp(xs) < 50


def test_the_picture_shows_through_the_heat_everywhere():
    white, black = (
        np.asarray(draw_heat(blank(color=c), one_hot(1, 5))).astype(int) for c in ("white", "black")
    )
    assert (white - black).min() > 60


def test_a_flat_grid_has_no_hot_spot():
    assert len(draw_heat(blank(), np.full((3, 4), 0.25)).getcolors()) == 1


def test_a_contact_sheet_keeps_order_and_proportions():
    colors = [(200, 30 * index, 0) for index in range(7)]
    pictures = [blank(100 + 40 * index, 160, color) for index, color in enumerate(colors)]
    sheet = np.asarray(contact_sheet(pictures, [f"{index} s" for index in range(7)]))
    places = []
    for picture, color in zip(pictures, colors):
        ys, xs = np.nonzero((sheet == color).all(-1))
        assert np.ptp(xs) / np.ptp(ys) == pytest.approx(picture.width / picture.height, rel=0.02)
        places.append((ys.max(), xs.min()))
    assert places == sorted(places)
    assert contact_sheet(pictures[:1], ["猫"]) != contact_sheet(pictures[:1], ["狗"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: draw_boxes("cat.png", []), "PIL image"),
        (lambda: draw_boxes(blank(), [(1, 2, 3, 4)]), "give a Box"),
        (lambda: draw_boxes(blank(), [Box("a", (0, 0, 1, np.nan))]), "finite"),
        (lambda: draw_heat(blank(), np.zeros((2, 3, 4))), "one frame pair"),
        (lambda: draw_heat(blank(), np.full((2, 2), np.nan)), "NaN"),
        (lambda: draw_heat(blank(), np.eye(2), extent=(100, 300)), "width=100"),
        (lambda: draw_heat(blank(), np.eye(2), marks=[(2, 0)]), "row=2"),
        (lambda: contact_sheet([]), "at least one"),
        (lambda: contact_sheet([blank()], ["a", "b"]), "one for each"),
        (lambda: html.table(["a", "b"], [[1]]), "Row 0 has 1"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


class Parsed(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def structure(self):
        return [(tag, list(attributes)) for tag, attributes in self.tags]


def page_of(text):
    card = html.card(text, text, text, [html.figure(blank(), text), text], {text: text})
    return html.page(text, text, card, html.table([text], [[text]]))


@pytest.mark.parametrize(
    "text", ["<b>bold</b>", '" title="x', "</title></style><i>", "&amp; {0} {{ 1 }} $x$"]
)
def test_text_stays_text_in_every_slot(text):
    parsed = Parsed(page_of(text))
    assert parsed.structure() == Parsed(page_of("plain")).structure()
    assert parsed.texts.count(text) == 12
    assert dict(parsed.tags)["img"]["alt"] == text


def test_special_tokens_in_an_answer_are_shown():
    answer = "<|box_start|>(1,2),(3,4)<|box_end|> <b>"
    assert answer in "".join(Parsed(html.card("", "", answer)).texts)


def test_a_page_is_utf8_and_names_no_other_file():
    source = page_of("杯子 \ud800").encode().decode()
    links = [
        value for _, attrs in Parsed(source).tags for name, value in attrs.items() if name in ("src", "href")
    ]
    assert [link[:11] for link in links] == ["data:image/"]
    assert "url(" not in source
    assert "@import" not in source


def test_a_figure_holds_its_picture_shrunk():
    source = dict(Parsed(html.figure(blank(4096, 1024, (200, 40, 90)))).tags)["img"]["src"]
    picture = Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2])))
    assert picture.size == (1024, 256)
    assert picture.getpixel((9, 9)) == pytest.approx((200, 40, 90), abs=2)


def test_a_fragment_opts_out_of_mathjax_and_leaves_its_host_unstyled():
    parsed = Parsed(html.fragment("$5 and $6"))
    assert [tag for tag, _ in parsed.tags] == ["style", "div", "p"]
    assert {"wb", "mathjax_ignore", "tex2jax_ignore"} <= set(parsed.tags[1][1]["class"].split())
    selectors = [line.strip() for line in parsed.texts[0].splitlines() if "{" in line]
    assert [selector for selector in selectors if not selector.startswith((".wb", "@media"))] == []


def test_a_zero_in_a_table_is_not_taken_for_empty():
    assert Parsed(html.table(["n", "ok"], [[0, False], [None, ""]])).texts == ["n", "ok", "0", "False"]
