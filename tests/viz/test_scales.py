"""Drawings that must not mislead: scales, legends and the fonts of saved figures."""

import io

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from PIL import Image

from workbench.viz import effects, series
from workbench.viz.plots import Plot, Series, line_plot

PROMPTS = ["Find the red circle.", "Where is the red circle?", "Locate the red circle."]


def centres(grid):
    """Red minus blue at the middle of each cell of a 2x2 map."""
    drawn = np.asarray(effects.draw_effects(Image.new("RGB", (400, 400), "red"), np.array(grid))).astype(int)
    return drawn[100::200, 100::200, 0] - drawn[100::200, 100::200, 2]


def plot(labels, y_label="IoU"):
    lines = [Series(label, [(1, [0.1 * n]), (2, [0.5])]) for n, label in enumerate(labels)]
    return line_plot(lines, {1: "1", 2: "2"}, "max_pixels", y_label)


def test_a_tiny_effect_has_no_colour_and_a_large_one_keeps_its_sign():
    assert not centres([[-0.0009, 0.0004], [0, 0]]).any()
    (lowered, raised), (half, untouched) = centres([[-4, 4], [-2, 0]])
    assert lowered > 150 and raised < -150 and untouched == 0
    assert half == pytest.approx(lowered / 2, abs=2)
    assert centres([[-0.5, -0.5], [-0.5, -0.5]]) == pytest.approx(np.full((2, 2), half), abs=2)


@pytest.mark.parametrize(("largest", "top"), [(0.0009, 1), (-7.5, 7.5)])
def test_the_scale_is_shown_away_from_the_effect(largest, top):
    drawn = effects.draw_effects(Image.new("RGB", (400, 400)), np.array([[0, 0], [0, largest]]))
    key = effects._key(top, 11)
    left = 400 - key.width if top == 1 else 0
    assert drawn.crop((left, 400 - key.height, left + key.width, 400)).tobytes() == key.tobytes()


@pytest.mark.parametrize("size", [(1, 1), (56, 56), (2000, 20)])
def test_a_map_keeps_the_size_of_any_picture(size):
    assert effects.draw_effects(Image.new("RGB", size), np.eye(3)).size == size


@pytest.mark.parametrize("baseline", [-0.001, -5])
def test_a_curve_over_layers_spans_a_nat(baseline, monkeypatch):
    monkeypatch.setattr(series, "_picture", lambda axes: axes.get_ylim())
    low, high = series.draw_scan([0, 1], [baseline - 0.001, baseline], baseline, "red")
    assert high - low == pytest.approx(1) and low < baseline - 0.001 < baseline < high


@pytest.mark.parametrize(
    "labels",
    [
        PROMPTS,
        ["W" * 29, "M" * 29],
        ["请找出图片中红色的圆形并给出它的边界框" * 4, "_b costs $1 or $2"],
        [
            f"{'Look closely. ' * 5}Find the {color} one. {'Answer in JSON. ' * 5}"
            for color in ("red", "blue")
        ],
    ],
)
def test_every_label_is_whole_and_inside_the_figure(labels):
    figure = plot(labels, "the share of answers in which " * 3)
    figure.draw_without_rendering()
    [legend], [axes] = figure.legends, figure.axes
    for box in legend.get_window_extent(), axes.yaxis.label.get_window_extent():
        assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max)
    assert legend.get_window_extent().y0 >= axes.bbox.y1 and axes.bbox.height > 250
    shown = ["".join(text.get_text().split()) for text in legend.get_texts()]
    assert shown == ["".join(label.split()) for label in labels]


@pytest.mark.parametrize(
    ("kind", "ours", "type3"), [("pdf", b"/FontFile2", b"/Type3"), ("eps", b"/FontType 42", b"/FontType 3 ")]
)
def test_saved_figures_embed_truetype_and_leave_the_settings_alone(kind, ours, type3):
    plot(["red", "红色"]).savefig(file := io.BytesIO(), format=kind)
    assert ours in file.getvalue() and type3 not in file.getvalue()
    assert matplotlib.rcParams["pdf.fonttype"] == matplotlib.rcParams["ps.fonttype"] == 3


def test_a_page_of_the_users_own_pdf_is_encoded_for_that_files_fonts():
    def saved(save):
        with PdfPages(file := io.BytesIO(), metadata={"CreationDate": None}) as pages:
            save(plot(["red"]), pages, format="pdf")
        return file.getvalue()

    assert saved(Plot.savefig) == saved(Figure.savefig)
