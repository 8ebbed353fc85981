"""Options, budgets and the context's limit."""

import numpy as np
import pytest
import torch
from PIL import Image

from workbench.errors import InputError
from workbench.media import Budget, MediaOptions, Video, fit_image, fit_video, image_size

CELL = 28 * 28
BUDGET = Budget(28, 4 * CELL, 16384 * CELL)


def tokens(fitted):
    frames, height, width, _ = fitted.pixels.shape
    return frames // 2 * height * width // CELL


def fit(source, max_tokens=None, budget=BUDGET, presized=False, **settings):
    return fit_video(source, MediaOptions(**settings), budget, max_tokens=max_tokens, presized=presized)


@pytest.fixture(scope="module")
def clip(write_clip):
    """By default, 12 frames of 23 by 13 cells."""
    return write_clip(count=12, rate=2, size=(640, 360), preset="ultrafast", crf="45")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_pixel": 1}, "Did you mean 'max_pixels'"),
        ({"fps": 0}, "fps=0"),
        ({"fps": float("nan")}, "fps=nan"),
        ({"max_pixels": "many"}, "max_pixels='many'"),
        ({"nframes": 2.5}, "nframes=2.5"),
        ({"fps": 1, "nframes": 4}, "give one"),
        ({"min_pixels": 9, "max_pixels": 8}, "min_pixels=9 is above"),
        ({"resized_height": 28}, "go together"),
        ({"video_start": 2, "video_end": 1}, "video_end=1"),
        ({"backend": "decor"}, "Did you mean 'decord'"),
        ({"do_image_splitting": 0}, "True or False"),
    ],
)
def test_bad_options(settings, message):
    with pytest.raises(InputError, match=message):
        MediaOptions.parse(settings)


@pytest.mark.parametrize(
    ("own", "defaults", "merged"),
    [
        ({"fps": 1}, {"fps": 2, "max_pixels": 9}, {"fps": 1, "max_pixels": 9}),
        ({"nframes": 4}, {"fps": 2, "max_frames": 2}, {"nframes": 4}),
        ({"fps": 2}, {"nframes": 4}, {"fps": 2}),
        ({"max_pixels": 5}, {"min_pixels": 9}, {"min_pixels": 5, "max_pixels": 5}),
        ({"min_pixels": 9}, {"max_pixels": 5}, {"min_pixels": 9, "max_pixels": 9}),
        ({"max_pixels": 5}, {"resized_height": 9, "resized_width": 9}, {"max_pixels": 5}),
        ({"do_image_splitting": False}, {"do_image_splitting": True}, {"do_image_splitting": False}),
    ],
)
def test_own_options_win(own, defaults, merged):
    assert MediaOptions(**own).over(MediaOptions(**defaults)).given() == merged


def test_options_override_the_budget_and_low_detail_only_lowers_it():
    small = Budget(28, 4 * CELL, 64 * CELL)
    assert image_size(2800, 2800, MediaOptions(), small) == (224, 224)
    assert image_size(2800, 2800, MediaOptions(max_pixels=100 * CELL), small) == (280, 280)
    assert image_size(2800, 2800, MediaOptions(min_pixels=100 * CELL), small) == (280, 280)
    assert image_size(2800, 2800, MediaOptions(detail="low"), small) == (224, 224)
    assert image_size(2800, 2800, MediaOptions(detail="low"), BUDGET) == (504, 504)
    assert image_size(2800, 2800, MediaOptions(detail="low", max_pixels=10**7), BUDGET) == (504, 504)
    with pytest.raises(InputError, match="It is an area"):
        image_size(2800, 2800, MediaOptions(max_pixels=512), BUDGET)
    with pytest.raises(InputError, match="Lower min_pixels"):
        image_size(28, 28, MediaOptions(min_pixels=10**12), BUDGET)


def test_a_thin_picture_keeps_one_cell_and_its_budget():
    assert image_size(690, 15420, MediaOptions(max_pixels=16 * CELL), BUDGET) == (28, 16 * 28)


def test_past_an_aspect_of_200_the_short_side_is_padded():
    picture = fit_image(Image.new("RGB", (10, 3000)), MediaOptions(), BUDGET)
    video = fit(np.zeros((2, 3000, 10, 3), np.uint8), min_pixels=CELL)
    for fitted in (picture, video):
        assert (fitted.source_size, fitted.extent) == ((10, 3000), (15, 3000))
        assert fitted.pixels.shape[1:] == (2996, 28, 3)
        assert (fitted.pixels[:, :, :15] == 0).all() and (fitted.pixels[:, :, 23:] == 255).all()


def test_defaults_shrink_to_the_context(clip):
    assert fit(clip).pixels.shape == fit(clip, 1794).pixels.shape == (12, 364, 644, 3)
    for limit, frames in [(1793, 12), (800, 12), (400, 6), (100, 4), (7, 4), (2, 4)]:
        fitted = fit(clip, limit)
        assert limit / 2 <= tokens(fitted) <= limit and len(fitted.pixels) == frames
        assert (fitted.source_size, fitted.settings["nframes"]) == ((640, 360), frames)


def test_only_what_the_caller_left_open_shrinks(clip):
    assert fit(clip, 100, fps=2).pixels.shape == (12, 84, 140, 3)
    assert fit(clip, 700, max_pixels=300 * CELL).pixels.shape == (4, 364, 644, 3)
    assert len(fit(np.zeros((11, 280, 280, 3), np.uint8), 24).pixels) == 12


def test_explicit_settings_are_refused_with_the_count(clip):
    with pytest.raises(InputError, match=r"1,794 tokens.*leaves 1,000.*max_pixels=235200 or fps=2"):
        fit(clip, 1000, fps=2, max_pixels=300 * CELL)
    with pytest.raises(InputError, match="min_pixels"):
        fit(clip, 100, min_pixels=128 * CELL)
    with pytest.raises(InputError, match="total_pixels"):
        fit(clip, min_pixels=128 * CELL, total_pixels=128 * CELL)
    with pytest.raises(InputError, match="leaves 0"):
        fit(clip, 0)


def test_the_callers_pixel_limits_beat_the_defaults(clip):
    large = np.zeros((2, 1120, 1120, 3), np.uint8)
    assert (tokens(fit(large)), tokens(fit(large, max_pixels=1600 * CELL))) == (27 * 27, 1600)
    assert tokens(fit(clip, total_pixels=96 * CELL)) == 6 * 15


def test_a_small_checkpoint_caps_the_frames_and_never_enlarges_them(clip):
    small = Budget(28, 4 * CELL, 64 * CELL)
    assert fit(clip, budget=small).pixels.shape == (12, 168, 280, 3)
    assert fit(np.zeros((2, 112, 112, 3), np.uint8), budget=small).pixels.shape == (2, 112, 112, 3)


@pytest.mark.parametrize("peak", [1, 255])
def test_presized_frames_are_untouched(peak):
    frames = np.random.default_rng(0).integers(0, peak + 1, (6, 56, 84, 3), dtype=np.uint8)
    for source in (frames, torch.tensor(frames).permute(0, 3, 1, 2).float(), Video(frames, fps=30)):
        fitted = fit(source, presized=True, fps=1)
        assert np.array_equal(fitted.pixels, frames)
        assert (fitted.fps, fitted.timestamps) == (1, (0, 1, 2, 3, 4, 5))
    with pytest.raises(InputError, match="18 tokens"):
        fit(frames, 17, presized=True)


def test_the_same_frames_keep_the_rate_they_are_given():
    frames = np.zeros((4, 56, 56, 3), np.uint8)
    assert [fit(Video(frames, fps=rate)).fps for rate in (1, 30)] == [1, 30]
