"""Every awkward file against its manifest."""

import base64
import json
import warnings

import numpy as np
import pytest
from PIL import Image

from tests.support.awkward.scene import BAR_PER_SECOND, BAR_START, SAMPLE_POINTS
from workbench.errors import InputError
from workbench.media import Budget, MediaOptions, fit_image, fit_video, load_image, load_video, media_kind

BUDGET = Budget(28, 3136, 12845056)


def entries(folder, kind, *expected):
    files = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))["files"]
    return [
        (folder / name, entry)
        for name, entry in files.items()
        if entry["kind"] == kind and entry["expect"] in expected
    ]


def assert_shows(frames, entry, name):
    height, width = frames.shape[1:3]
    assert frames.dtype == np.uint8
    assert (width, height) == (entry["width"], entry["height"]), name
    for (x, y), colour in zip(SAMPLE_POINTS, entry["quadrants"]):
        error = np.abs(frames[:, int(y * height), int(x * width)].astype(int) - colour).max()
        assert error <= entry["tolerance"], name


def assert_on_time(video, entry, name):
    assert_shows(video.frames, entry, name)
    times = np.array(video.timestamps)
    bar = video.frames[:, entry["height"] // 2, entry["width"] // 2, 0]
    assert np.abs(bar - (BAR_START + BAR_PER_SECOND * times)).max() <= 3, name
    assert np.abs(times[:, None] - entry["frame_times"]).min(axis=1).max() < 1e-6, name
    if entry["expect"] == "ok":
        assert times[[0, -1]] == pytest.approx([0, entry["frame_times"][-1]]), name
        if entry["duration"] == 4:
            assert (len(times), video.fps) == (8, pytest.approx(2)), name
            assert np.abs(times - np.linspace(0, 3.9, 8)).max() < 0.4, name


def test_all_files_are_written(awkward):
    manifest = json.loads((awkward / "manifest.json").read_text(encoding="utf-8"))
    assert (len(manifest["files"]), manifest["skipped"]) == (74, {})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("route", ["path", "file URL", "bytes", "data URL", "PIL", "twice"])
def test_pictures(awkward, route):
    for path, entry in entries(awkward, "image", "ok"):
        with Image.open(path) as opened:
            source = {
                "path": str(path),
                "file URL": path.as_uri(),
                "bytes": path.read_bytes(),
                "data URL": "data:image/jpeg;base64," + base64.b64encode(path.read_bytes()).decode(),
                "PIL": opened,
                "twice": load_image(path),
            }[route]
            assert media_kind(source) == "image"
            assert_shows(np.asarray(load_image(source))[None], entry, path.name)


def test_every_picture_fits_the_grid(awkward):
    for path, entry in entries(awkward, "image", "ok"):
        fitted = fit_image(load_image(path), MediaOptions(), BUDGET)
        _, height, width, _ = fitted.pixels.shape
        assert height % 28 == width % 28 == 0 and height * width >= 3136
        assert fitted.source_size == (entry["width"], entry["height"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("as_bytes", [False, True])
def test_videos(awkward, as_bytes):
    for path, entry in entries(awkward, "video", "ok"):
        source = path.read_bytes() if as_bytes else str(path)
        assert media_kind(source) == "video"
        assert_on_time(load_video(source), entry, path.name)


def test_every_frame_of_every_video(awkward):
    for path, entry in entries(awkward, "video", "ok"):
        video = load_video(path, nframes=100)
        assert_on_time(video, {**entry, "duration": None}, path.name)
        assert sorted(set(video.timestamps)) == pytest.approx(entry["frame_times"]), path.name


def test_a_cut_video_gives_its_intact_frames_and_a_warning(awkward):
    for path, entry in entries(awkward, "video", "error_or_warning"):
        with pytest.warns(UserWarning, match=f"{path.name} is damaged"):
            video = load_video(path)
        assert_on_time(video, entry, path.name)
        assert video.timestamps[-1] >= 2


@pytest.mark.parametrize(("kind", "load"), [("image", load_image), ("video", load_video)])
def test_unreadable_files_are_named(awkward, kind, load):
    for path, _ in entries(awkward, kind, "error"):
        with pytest.raises(InputError, match=path.name):
            load(path)


def test_decord_is_right_or_refuses(awkward):
    pytest.importorskip("decord")
    refused = set()
    for path, entry in entries(awkward, "video", "ok", "error_or_warning", "error"):
        try:
            video = load_video(path, backend="decord")
        except InputError as error:
            assert path.name in str(error)
            refused.add(path.name)
        else:
            assert_on_time(video, entry, path.name)
    unreadable = {path.name for path, _ in entries(awkward, "video", "error_or_warning", "error")}
    assert refused == unreadable | {"recorder.webm", "av1.mp4", "late_start.ts", "trimmed.mp4"}


@pytest.mark.parametrize(
    ("name", "settings", "times"),
    [
        ("one_frame.mp4", {}, [0, 0]),
        ("three_frames.mp4", {}, [0, 0.1, 0.2, 0.2]),
        ("three_frames.mp4", {"nframes": 20}, [0, 0.1, 0.2, 0.2]),
        ("animated.gif", {}, [0, 0.1, 0.2, 0.2]),
    ],
)
def test_short_videos_keep_every_frame_and_end_on_a_pair(awkward, name, settings, times):
    with warnings.catch_warnings(action="error"):
        video = load_video(awkward / name, **settings)
        fitted = fit_video(awkward / name, MediaOptions(**settings), BUDGET, max_tokens=None)
    assert video.timestamps == fitted.timestamps == pytest.approx(times)
    assert np.array_equal(fitted.pixels[-1], fitted.pixels[-2])
    assert fitted.fps == pytest.approx(10)


def test_the_wrong_loader_says_what_the_file_is(awkward):
    with pytest.raises(InputError, match=r"h264\.mp4 is a video"):
        load_image(awkward / "h264.mp4")
    with pytest.raises(InputError, match=r"plain\.jpg is a still picture"):
        load_video(awkward / "plain.jpg")
