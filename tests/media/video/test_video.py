"""Decoding and sampling, against a plain decode of every frame."""

import tracemalloc
import warnings
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image

from workbench.errors import InputError
from workbench.media import Budget, MediaOptions, Video, fit_video, load_video

av = pytest.importorskip("av")

FRAMES = np.random.default_rng(0).integers(0, 256, (9, 20, 30, 3), dtype=np.uint8)
BUDGET = Budget(28, 3136, 12845056)
X265 = "log-level=none:pools=none:keyint=12:min-keyint=12:open-gop=1:bframes=3:b-adapt=0"


def decode_all(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def remux(source, target, keep=lambda index: True, prepare=lambda stream: None):
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        prepare(stream)
        for index, packet in enumerate(old.demux(video=0)):
            if packet.size and keep(index):
                packet.stream = stream
                new.mux(packet)
    return target


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("closed.mp4", "libx264", {"x264-params": "keyint=12:bframes=3:b-adapt=0"}),
        ("open.mp4", "libx264", {"x264-params": "keyint=12:open-gop=1:bframes=3:b-adapt=0"}),
        ("refresh.mkv", "libx264", {"x264-params": "keyint=12:intra-refresh=1"}),
        ("interlaced.ts", "libx264", {"x264-params": "keyint=12:interlaced=1"}),
        ("reordered.avi", "libx264", {"x264-params": "keyint=12:bframes=3:b-adapt=0"}),
        ("raw.h264", "libx264", {}),
        ("flash.flv", "libx264", {}),
        ("open_hevc.mp4", "libx265", {"x265-params": X265, "preset": "ultrafast"}),
        ("dvd.mpg", "mpeg2video", {"bf": "2", "g": "12"}),
        ("divx.avi", "mpeg4", {"bf": "2", "g": "12"}),
        ("windows.wmv", "wmv2", {}),
    ],
)
def test_skipping_frames_changes_none(write_clip, name, codec, options):
    path = write_clip(name, 61, 25, codec=codec, **options)
    every = decode_all(path)
    for count in (2, 4, 6, 14, 60):
        indices = torch.linspace(0, 60, count).round().long().numpy()
        video = load_video(path, nframes=count)
        assert np.array_equal(video.frames, every[indices]), count
        assert video.timestamps == pytest.approx(indices / 25, abs=1e-3)


def test_a_recording_that_starts_between_keyframes(write_clip, tmp_path):
    path = write_clip("whole.ts", 40, 10, g="10", bf="0", sc_threshold="0")
    video = load_video(remux(path, tmp_path / "joined.ts", keep=lambda index: index >= 4), nframes=100)
    assert np.array_equal(video.frames, decode_all(path)[10:])


@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_joined_recordings_whose_clock_restarts_and_size_changes(write_clip, tmp_path):
    first, second = write_clip("a.ts", 20, 10), write_clip("b.ts", 20, 10, size=(64, 48))
    (tmp_path / "joined.ts").write_bytes(first.read_bytes() + second.read_bytes())
    video = load_video(tmp_path / "joined.ts", nframes=40)
    assert video.frames.shape == (40, 64, 96, 3)
    assert video.timestamps == pytest.approx(np.arange(40) / 10)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_mirrored_video(write_clip, tmp_path, degrees):
    path = write_clip(count=2)
    mirrored = remux(path, tmp_path / "m.mp4", prepare=lambda s: s.set_display_rotation(degrees, hflip=True))
    expected = np.rot90(decode_all(path), degrees // 90, axes=(1, 2))[:, :, ::-1]
    assert np.array_equal(load_video(mirrored).frames, expected)


def test_damage_in_the_middle_warns(write_clip):
    data = bytearray(write_clip(count=30, g="5").read_bytes())
    data[len(data) // 2 : len(data) // 2 + 600] = bytes(600)
    with pytest.warns(UserWarning, match="is damaged"):
        assert load_video(bytes(data), nframes=30).timestamps[-1] == pytest.approx(29 / 30)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["b_frames.mp4", "vp9.webm", "late_start.ts", "mpeg4.avi"])
def test_scrambled_files_load_or_are_refused(awkward, name):
    original, rng = np.fromfile(awkward / name, np.uint8), np.random.default_rng(0)
    for _ in range(15):
        data = original.copy()
        data[rng.integers(0, len(data), 12)] = rng.integers(0, 256, 12)
        try:
            video = load_video(data.tobytes())
        except InputError:
            continue
        assert len(video) == len(video.timestamps) >= 2


@pytest.mark.parametrize("file_format", ["GIF", "PNG", "WEBP"])
def test_an_animation_is_sampled_by_its_own_delays(tmp_path, file_format):
    first, *rest = (Image.new("RGB", (8, 8), (level,) * 3) for level in (0, 80, 160, 240))
    path = tmp_path / "animation"
    first.save(
        path, file_format, save_all=True, append_images=rest, duration=[500, 2500, 500, 500], lossless=True
    )
    video = load_video(path)
    assert video.frames[:, 0, 0, 0].tolist() == [0, 80, 80, 80, 80, 80, 160, 240]
    assert video.timestamps == pytest.approx([0, 0.5, 0.5, 0.5, 0.5, 0.5, 3, 3.5])


def test_a_range_of_a_variable_rate_video(awkward):
    options = MediaOptions(video_start=1.2, video_end=3.2)
    fitted = fit_video(awkward / "variable_rate.mp4", options, BUDGET, max_tokens=None)
    assert (fitted.timestamps, fitted.fps) == (pytest.approx([1, 1.5, 2, 3]), pytest.approx(2))
    with pytest.raises(InputError, match=r"video_start=9.*ends at 4\.00 s"):
        fit_video(awkward / "h264.mp4", MediaOptions(video_start=9), BUDGET, max_tokens=None)


def test_an_hour_of_video_is_sampled_in_bounded_memory(write_clip, tmp_path):
    piece, path = write_clip(count=10, rate=5, size=(320, 240), crf="45", bf="0"), tmp_path / "hour.mp4"
    with av.open(str(piece)) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        packets = [bytes(packet) for packet in old.demux(video=0) if packet.size]
        for index in range(18_000):
            packet = av.Packet(packets[index % 10])
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 5), index % 10 == 0
            packet.pts, packet.dts, packet.duration = index, index, 1
            new.mux(packet)
    tracemalloc.start()
    try:
        fitted = fit_video(path, MediaOptions(max_pixels=6 * 28 * 28), BUDGET, max_tokens=None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(fitted.pixels), fitted.timestamps[-1]) == (768, pytest.approx(3599.8))
    # The 768 frames would take 177 MB at their own size.
    assert peak < fitted.pixels.nbytes + 20e6


def test_a_rate_cut_by_the_default_frame_limit_warns(write_clip):
    with pytest.warns(UserWarning, match="800 frames at fps=10.*max_frames"):
        assert len(load_video(write_clip(count=800, rate=10, size=(16, 16)), fps=10)) == 768


@pytest.mark.parametrize(
    "frames",
    [
        FRAMES,
        list(FRAMES),
        [Image.fromarray(frame) for frame in FRAMES],
        torch.tensor(FRAMES).permute(0, 3, 1, 2) / 255,
    ],
)
def test_frames_in_memory_are_kept_and_fps_states_their_rate(frames):
    for video in (Video(frames, fps=30), load_video(frames, fps=30), load_video(Video(frames, fps=30))):
        assert np.array_equal(video.frames, FRAMES)
        assert (video.fps, video.source_size) == (30, (30, 20))
        assert video.timestamps == pytest.approx(np.arange(9) / 30)


def test_frames_in_memory_are_thinned_when_asked():
    assert np.array_equal(load_video(list(FRAMES), nframes=4).frames, FRAMES[[0, 3, 5, 8]])
    resampled = load_video(Video(FRAMES, fps=4), fps=2)
    assert np.array_equal(resampled.frames, FRAMES[[0, 3, 5, 8]])
    assert resampled.fps == pytest.approx(4 / 9 * 4)
    uneven = Video(FRAMES, timestamps=[0, 0.1, 0.2, 0.3, 0.4, 1, 2, 2.9, 3])
    assert load_video(uneven, fps=1).timestamps == (0, 1, 2, 3)
    assert load_video(uneven, fps=60).timestamps == load_video(uneven).timestamps == uneven.timestamps


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frames": []}, "no frames"),
        ({"frames": FRAMES[0]}, "not a video"),
        ({"frames": "clip.mp4"}, "load_video"),
        ({"frames": [FRAMES[0], b"junk"]}, "Frame 1"),
        ({"frames": FRAMES, "fps": 0}, "fps=0"),
        ({"frames": FRAMES, "timestamps": [0, 1]}, "2 timestamps for 9 frames"),
        ({"frames": FRAMES[:2], "timestamps": [1, 0]}, "in order"),
    ],
)
def test_bad_videos_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        Video(**arguments)


def test_listed_frames_of_another_size_are_resized_once_and_another_shape_warns():
    first, larger, cropped = (
        Image.fromarray(frame) for frame in (FRAMES[0], np.tile(FRAMES[1], (2, 2, 1)), FRAMES[2, :10])
    )
    with warnings.catch_warnings(action="error"):
        assert np.array_equal(Video([first, larger]).frames[1], larger.resize(first.size))
    pictures = [first, larger, cropped, cropped]
    with pytest.warns(UserWarning, match="Frame 2 .* 30x10, and is stretched .* 30x20") as warned:
        fitted = fit_video(
            pictures, MediaOptions(resized_width=84, resized_height=56), BUDGET, max_tokens=None
        )
    assert len(warned) == 1 and fitted.source_size == (30, 20)
    assert np.array_equal(fitted.pixels, [np.asarray(picture.resize((84, 56))) for picture in pictures])


def test_listed_slivers_of_two_sizes_are_padded_alike():
    slivers = [Image.new("RGB", size) for size in ((10, 3000), (5, 1500))]
    first, second = fit_video(slivers, MediaOptions(min_pixels=784), BUDGET, max_tokens=None).pixels
    assert np.array_equal(first, second) and (first[:, 0] == 0).all() and (first[:, -1] == 255).all()
