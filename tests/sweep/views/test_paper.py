"""From a saved run to the tables, figures and files of a paper."""

import resource
import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import workbench as wb
from workbench.cli import main

RELEASED = Path(__file__).parents[2] / "released" / "0.1.0" / "run"


@pytest.fixture(scope="module")
def released():
    return wb.load_run(RELEASED)


def test_a_released_run_gains_intervals_and_scores(released):
    summary = released.evaluate("box_f1,contains").summary()
    assert list(summary["box_f1"]) == list(summary["accuracy"])
    assert {"iou_low", "iou_high", "contains_low"} <= set(summary.columns)
    assert "Dashed boxes" in released.worst(1, "iou")._repr_html_()


@pytest.mark.parametrize("x", ["image_tokens", "seconds"])
def test_a_plot_fits_a_column_or_the_users_axes(released, x):
    figure = released.plot("iou", x, width=3.25)
    figure.draw_without_rendering()
    drawn = figure.get_tightbbox()
    assert figure.get_figwidth() == 3.25 and drawn.x0 >= 0 and drawn.x1 <= 3.25
    left, right = (own := Figure()).subplots(1, 2)
    assert released.plot("iou", x, ax=right) is own and not left.lines and not own.legends
    means = released.df.groupby("temperature")[x].mean()
    assert list(right.lines[0].get_xdata()) == pytest.approx(sorted(means))
    with pytest.raises(wb.InputError, match="Both ax and width"):
        released.plot(ax=left, width=3)


def test_a_failed_export_leaves_the_older_file_whole(released, tmp_path):
    (file := tmp_path / "table.csv").write_text("older")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError):
            released.to_csv(file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert file.read_text() == "older" and list(tmp_path.iterdir()) == [file]
    (link := tmp_path / "link.csv").symlink_to(file)
    assert released.to_csv(link).is_symlink() and "iou" in file.read_text("utf-8")


def test_the_command_scores_compares_and_plots_a_saved_run(tmp_path, capsys):
    command = ["sweep", "--out", str(shutil.copytree(RELEASED, tmp_path / "run")), "--score", "box_f1,iou"]
    figure = ["--plot", str(tmp_path / "f.pdf"), "--plot-x", "image-tokens"]
    assert main([*command, "--compare", "temperature", *figure]) == 0
    assert {"box_f1_low", "difference", "p_holm"} <= set(capsys.readouterr().out.split())
    assert b"/FontFile2" in (tmp_path / "f.pdf").read_bytes()
    assert main([*command, "--worst", "1"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 2
    assert main([*command, "--coco", str(tmp_path / "boxes.json")]) == 2
    assert "needs an image_id" in capsys.readouterr().err
