"""The same sizes, frames and pixels as qwen-vl-utils with decord."""

import random
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image

from workbench.media import load_video, process_vision_info, resize_image, smart_resize
from workbench.media.video.sampling import Timeline, sample_frames
from workbench.params import MediaOptions

reference = pytest.importorskip("qwen_vl_utils.vision_process")


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


def message(**part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}]


def test_sizes():
    rng = random.Random(0)
    for _ in range(20_000):
        height, width = (round(2 ** rng.uniform(0, 13)) for _ in range(2))
        factor, low = rng.choice([28, 32]), rng.randint(1000, 200_000)
        arguments = height, width, factor, low, low * rng.randint(1, 100)
        size = smart_resize(*arguments)
        assert min(size) >= factor
        if max(height, width) <= 200 * min(height, width) and min(
            expected := reference.smart_resize(*arguments)
        ):
            assert size == expected


@pytest.mark.filterwarnings("ignore:.*max_frames")
def test_frame_counts_and_indices():
    rng = random.Random(0)
    for _ in range(1000):
        total, rate = round(2 ** rng.uniform(5, 15)), rng.choice([1, 10, 24000 / 1001, 25, 30000 / 1001, 60])
        settings = rng.choice(
            [
                {},
                {"fps": rng.choice([0.5, 1, 5])},
                {"nframes": rng.randint(2, 12)},
                {"min_frames": 7, "max_frames": 21},
            ]
        )
        if rng.random() < 0.3:
            settings |= {
                "video_start": rng.uniform(0, 0.3) * total / rate,
                "video_end": rng.uniform(0.8, 1.2) * total / rate,
            }
        first, last, span = reference.calculate_video_frame_range(settings, total, rate)
        count = reference.smart_nframes(settings, span, rate)
        sample = sample_frames("clip", Timeline(np.arange(total) / rate, rate), MediaOptions(**settings))
        assert sample.indices == torch.linspace(first, last, count).round().long().tolist()
        assert sample.fps == count / span * rate


@pytest.mark.parametrize("resample", [Image.Resampling.BICUBIC, Image.Resampling.LANCZOS])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((1501, 997), (1484, 980)),
        ((1501, 997), (308, 196)),
        ((300, 201), (1536, 1024)),
        ((700, 1900), (700, 512)),
        ((700, 1900), (672, 512)),
        ((1500, 900), (512, 900)),
        ((90, 12000), (84, 11990)),
        ((50, 40), (56, 28)),
    ],
)
def test_resize_image_is_pillows(old, new, resample, monkeypatch):
    monkeypatch.setattr("workbench.media.resize.thread_count", lambda: 3)
    image = noise(*old)
    assert np.array_equal(resize_image(image, new, resample), image.resize(new, resample))


@pytest.mark.parametrize("patch", [14, 16])
@pytest.mark.parametrize(
    ("size", "settings"),
    [
        ((640, 427), {}),
        ((1, 1), {}),
        ((332, 27), {}),
        ((1920, 1080), {"max_pixels": 1003520}),
        ((64, 48), {"min_pixels": 224 * 224}),
        ((640, 427), {"resized_height": 280, "resized_width": 430}),
    ],
)
def test_pictures(size, settings, patch):
    image = noise(*size)
    for mode in ("RGB", "RGBA"):
        if mode == "RGBA":
            image.putalpha(image.getchannel("G"))
        messages = message(type="image", image=image, **settings)
        [ours], videos = process_vision_info(messages, image_patch_size=patch)
        [theirs], _ = reference.process_vision_info(messages, image_patch_size=patch)
        assert videos is None and np.array_equal(ours, theirs)


@pytest.fixture(scope="module")
def clips(write_clip):
    pytest.importorskip("decord")
    return {
        "small": write_clip(count=100, rate=Fraction(30000, 1001), size=(162, 90), g="25"),
        "720p": write_clip(count=4, size=(1280, 720), preset="ultrafast", colorspace="bt709"),
    }


@pytest.mark.parametrize(
    ("clip", "settings", "patch"),
    [
        ("720p", {}, 14),
        ("720p", {"max_pixels": 360 * 420}, 14),
        ("720p", {"total_pixels": 500_000}, 16),
        ("small", {}, 14),
        ("small", {"fps": 5.0, "min_pixels": 3136}, 14),
        ("small", {"fps": 2, "min_pixels": 224 * 224, "total_pixels": 16384 * 28 * 28}, 14),
        ("small", {"nframes": 7, "resized_height": 60, "resized_width": 120}, 14),
        ("small", {"video_start": 0.5, "video_end": 2.9}, 16),
    ],
)
def test_videos(clips, clip, settings, patch, monkeypatch):
    monkeypatch.setattr(reference, "get_video_reader_backend", lambda: "decord")
    messages = message(type="video", video=str(clips[clip]), **settings)
    images, [ours], our_kwargs = process_vision_info(messages, True, image_patch_size=patch)
    _, [theirs], their_kwargs = reference.process_vision_info(messages, True, image_patch_size=patch)
    assert images is None and ours.dtype == theirs.dtype and torch.equal(ours, theirs)
    assert our_kwargs == {**their_kwargs, "fps": pytest.approx(their_kwargs["fps"])}


@pytest.mark.parametrize("settings", [{}, {"video_start": 1}])
def test_video_metadata(clips, settings, monkeypatch):
    monkeypatch.setattr(reference, "get_video_reader_backend", lambda: "decord")
    messages = message(type="video", video=str(clips["small"]), **settings)
    _, [(_, ours)], our_kwargs = process_vision_info(messages, True, True)
    _, [(_, theirs)], their_kwargs = reference.process_vision_info(messages, True, True)
    assert ours == {**theirs, "fps": pytest.approx(theirs["fps"]), "video_backend": "pyav"}
    assert our_kwargs == their_kwargs


def test_both_readers_agree(clips):
    for source in (clips["small"], clips["small"].read_bytes()):
        ours, decords = load_video(source, fps=5), load_video(source, fps=5, backend="decord")
        assert np.array_equal(ours.frames, decords.frames)
