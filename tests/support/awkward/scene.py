"""The scene that every awkward file shows, and the folder that records what each should read as."""

from pathlib import Path

import numpy as np

WIDTH, HEIGHT = 192, 128
MAX_BYTES = 60_000
RED, GREEN, BLUE, YELLOW = (220, 30, 30), (30, 180, 60), (30, 60, 220), (240, 220, 40)
BLACK, WHITE = (0, 0, 0), (255, 255, 255)
COLOURS = [RED, GREEN, BLUE, YELLOW]
GREYS = [(level,) * 3 for level in (40, 100, 160, 220)]
SAMPLE_POINTS = [(0.25, 0.25), (0.75, 0.25), (0.25, 0.75), (0.75, 0.75)]
LOSSLESS, LOSSY = 2, 10
BAR_START, BAR_PER_SECOND = 30, 50
AWKWARD_NAME = "my scan #2 100% a%20b 图片"
FRAME_MS = 100


def scene(values=COLOURS, size=(WIDTH, HEIGHT)):
    """Return an array whose four quadrants hold the four values."""
    width, height = size
    right = np.arange(width) >= width / 2
    lower = np.arange(height) >= height / 2
    return np.array(values, np.uint8)[2 * lower[:, None] + right[None, :]]


def scene_at(seconds, size=(WIDTH, HEIGHT)):
    """Return the scene with the time bar set to the given moment."""
    pixels = scene(size=size)
    level = round(BAR_START + BAR_PER_SECOND * seconds)
    pixels[size[1] * 3 // 8 : size[1] * 5 // 8] = min(max(level, 0), 255)
    return pixels


def cut(data):
    return data[: len(data) * 6 // 10]


class Folder:
    """The output folder and the manifest entries of the files written so far."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        self.files, self.skipped = {}, {}

    def add(self, name, data, kind, expect, note, **expected):
        if len(data) >= MAX_BYTES:
            raise ValueError(f"{name} has {len(data)} bytes; the limit is {MAX_BYTES}")
        (self.path / name).write_bytes(data)
        self.files[name] = {"kind": kind, "expect": expect, "note": note, **expected}

    def image(self, name, data, note, quadrants=COLOURS, size=(WIDTH, HEIGHT), tolerance=LOSSY):
        self.add(
            name,
            data,
            "image",
            "ok",
            note,
            width=size[0],
            height=size[1],
            quadrants=quadrants,
            tolerance=tolerance,
        )

    def video(self, name, data, note, times, size=(WIDTH, HEIGHT), expect="ok"):
        self.add(
            name,
            data,
            "video",
            expect,
            note,
            width=size[0],
            height=size[1],
            quadrants=COLOURS,
            tolerance=LOSSY,
            duration=(times[-1] + FRAME_MS) / 1000,
            frame_times=[ms / 1000 for ms in times if ms >= 0],
        )

    def manifest(self):
        time_bar = {
            "point": (0.5, 0.5),
            "level_at_start": BAR_START,
            "levels_per_second": BAR_PER_SECOND,
            "level_tolerance": 3,
        }
        return {
            "sample_points": SAMPLE_POINTS,
            "time_bar": time_bar,
            "skipped": self.skipped,
            "files": self.files,
        }
