"""The conversations on which the engine must agree with the reference.

CASES maps a name to a function that writes its media into a folder and returns messages in Qwen's format.
"""

import random
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.checkpoints import WORDS
from workbench.samples import write_clip


def texture(width, height, seed=0):
    """Seeded blotches at two scales: no two patches are alike, and any flip or transpose changes it."""
    rng = np.random.default_rng(seed)

    def blotches(side):
        coarse = rng.integers(0, 256, (height // side + 2, width // side + 2, 3), np.uint8)
        return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)

    return Image.blend(blotches(48), blotches(5), 0.35)


def moving_texture(width, height, count, seed=0):
    """The frames of a diagonal pan, each unlike the others."""
    scene = texture(width + 3 * count, height + 2 * count, seed)
    return [scene.crop((3 * i, 2 * i, 3 * i + width, 2 * i + height)) for i in range(count)]


def picture_part(folder, width, height, seed=0, **settings):
    path = Path(folder) / f"picture-{width}x{height}-{seed}.png"
    texture(width, height, seed).save(path, compress_level=0)
    return {"type": "image", "image": str(path), **settings}


def video_part(folder, width, height, seconds, rate, seed=0, **settings):
    path = Path(folder) / f"video-{width}x{height}-{seconds}s-{rate}fps-{seed}.mp4"
    write_clip(path, moving_texture(width, height, seconds * rate, seed), rate)
    return {"type": "video", "video": str(path), **settings}


def user(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content}


def one_picture(folder):
    return [user(picture_part(folder, 300, 200), "Describe this picture.")]


def several_turns(folder):
    first, second = picture_part(folder, 150, 260, seed=1), picture_part(folder, 224, 112, seed=2)
    third = picture_part(folder, 640, 480, seed=3, max_pixels=40 * 28 * 28)
    return [
        {"role": "system", "content": "Answer in one line."},
        user(first, second, "Which is large?"),
        {"role": "assistant", "content": "The one on the left."},
        user("And this one, 这张呢?", third, "Where is the red stone?"),
    ]


def video_then_text(folder):
    """Twelve frame pairs on a grid of 3x5, so time decides where the following text starts."""
    clip = video_part(
        folder, 160, 96, 12, 5, seed=4, fps=2.0, min_pixels=4 * 28 * 28, max_pixels=16 * 28 * 28
    )
    return [user(clip, "Which way does it move, and what is in the last frame?")]


def picture_and_video(folder):
    """The video comes first, although processors take pictures first, and has the default settings."""
    clip = video_part(folder, 320, 180, 3, 10, seed=5)
    return [user(clip, "Is this picture in the video?", picture_part(folder, 190, 250, seed=6), "Say where.")]


def frame_list(folder):
    """Five frames, so the last is repeated.

    qwen-vl-utils 0.0.14 rounds the sides of listed frames to two cells where it means one. These sides
    come to an even number of cells of 28 pixels or of 32, so they are resized alike either way.
    """
    frames = moving_texture(200, 130, 5, seed=7)
    clip = {"type": "video", "video": frames, "resized_height": 120, "resized_width": 180}
    return [user(clip, "Describe the video.")]


def several_rates(folder):
    """One clip at three rates, none a whole number of positions a pair, each straight after some text."""
    small = {"seed": 10, "min_pixels": 4 * 28 * 28, "max_pixels": 8 * 28 * 28}
    slow, usual, fast = (video_part(folder, 128, 64, 6, 30, fps=fps, **small) for fps in (0.7, 3.0, 5.0))
    return [user("Slow:", slow, "Then ", usual, "\n", fast, "Are they the same?")]


def wide_picture(folder):
    return [user(picture_part(folder, 5120, 1440, seed=8), "What is on the right?")]


def long_text(folder):
    words = random.Random(0).choices(WORDS, k=11_000)
    return [user(" ".join(words) + "\nWhat is this?")]


def long_video(folder):
    """117 frame pairs, which total_pixels shrinks to 8x15 tokens each: 14,040 in all."""
    settings = {"fps": 2.0, "min_pixels": 224 * 224, "total_pixels": 16384 * 28 * 28}
    return [user(video_part(folder, 448, 252, 117, 3, seed=9, **settings), "Describe the video.")]


SHORT_CASES = {
    case.__name__: case
    for case in (one_picture, several_turns, video_then_text, picture_and_video, frame_list, several_rates)
}
LONG_CASES = {case.__name__: case for case in (wide_picture, long_text, long_video)}
CASES = SHORT_CASES | LONG_CASES
