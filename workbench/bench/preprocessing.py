"""From a file to what the vision tower takes, beside qwen-vl-utils and transformers' processor."""

from importlib.util import find_spec
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from workbench import media, samples
from workbench.bench.isolation import Isolated
from workbench.bench.table import Table
from workbench.errors import InputError
from workbench.prompt import Kind


class OurReader:
    """It ends with hashed uint8 pixels: the tower normalises them and cuts patches on the device."""

    def __init__(self, folder: str) -> None:
        from workbench.models.loading.checkpoint import Checkpoint
        from workbench.models.registry import family_of

        self.family = family_of(Checkpoint.find(folder))

    def read(self, kind: Kind, path: str) -> Any:
        if kind == "image":
            return self.family.fit_image(media.load_image(path), media.MediaOptions()).pixels
        return self.family.fit_video(path, media.MediaOptions(), 115_200, False).pixels

    def time(self, kind: Kind, path: str) -> float:
        began = perf_counter()
        self.read(kind, path)
        return perf_counter() - began

    def pixels(self, kind: Kind, path: str) -> Any:
        return np.asarray(self.read(kind, path))


class QwenUtilsReader(OurReader):
    def __init__(self, folder: str) -> None:
        from transformers import AutoProcessor

        self.processor = AutoProcessor.from_pretrained(folder)

    def read(self, kind: Kind, path: str) -> Any:
        images, videos = self._resized(kind, path)
        if kind == "image":
            return self.processor.image_processor(images, do_resize=False, return_tensors="pt")
        return self.processor.video_processor(videos, do_resize=False, return_tensors="pt")

    def pixels(self, kind: Kind, path: str) -> Any:
        images, videos = self._resized(kind, path)
        return np.array(images) if images else videos[0].permute(0, 2, 3, 1).byte().numpy()

    def _resized(self, kind: Kind, path: str) -> tuple[Any, Any]:
        from qwen_vl_utils import process_vision_info

        return process_vision_info([{"role": "user", "content": [{"type": kind, kind: path}]}])


def compare(metadata: Path, scratch: Path, rounds: int, seconds: int = 60) -> Table:
    """`metadata` is a Qwen2-VL folder, whose weights are not needed."""
    if not (find_spec("qwen_vl_utils") and find_spec("decord")):
        raise InputError("This compares with qwen-vl-utils: pip install qwen-vl-utils decord torchvision.")
    times, memory = ([f"workbench ({unit})", f"Base ({unit})"] for unit in ("s", "GiB"))
    table = Table("From a file to model input", ["Work", *times, "Ratio", *memory, "Largest difference"])
    jpeg, clip = _write_files(scratch, seconds)
    works = [
        ("A 3840x2160 JPEG, full budget", "image", jpeg),
        (f"{seconds} s of 720p at 2 fps", "video", clip),
    ]
    for work, kind, path in works:
        with (
            Isolated("workbench", OurReader, str(metadata)) as ours,
            Isolated("base", QwenUtilsReader, str(metadata)) as base,
        ):
            turns = [[side.call("time", kind, str(path)) for side in (ours, base)] for _ in range(rounds + 1)]
            peaks = [side.peak_bytes() / 2**30 for side in (ours, base)]
            frames = zip(*(side.call("pixels", kind, str(path)) for side in (ours, base)), strict=True)
        difference = max(int(np.abs(a.astype(np.int16) - b).max()) for a, b in frames)
        mine, theirs = map(median, zip(*turns[1:]))
        table.rows.append([work, mine, theirs, f"{theirs / mine:.1f}x", *peaks, f"{difference} levels"])
    table.notes.append(
        f"Medians of {rounds} rounds; memory is each process's peak. The base is qwen-vl-utils with decord, "
        "then transformers' processor, which also normalises on the CPU; workbench does that in the vision "
        f"tower. The clip is H.264 at 30 fps and {clip.stat().st_size * 8 / seconds / 1e6:.1f} Mbit/s."
    )
    return table


def _write_files(folder: Path, seconds: int) -> tuple[Path, Path]:
    """A grainy photo, and a pan across it at the bit rate of ordinary web video."""
    import av

    photo = np.array(media.load_image(samples.photo("coffee")).resize((3840, 2160)))
    grain = np.random.default_rng(0).normal(0, 4, (2160, 3840, 1))
    photo = (photo + grain).clip(0, 255).astype(np.uint8)
    media.load_image(photo).save(jpeg := folder / "photo.jpg", quality=90)
    with av.open(str(clip := folder / "clip.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=30, options={"preset": "veryfast"})
        stream.width, stream.height, stream.bit_rate = 1280, 720, 2_500_000
        for index in range(30 * seconds):
            top, left = index * 7 // 10 % 1440, index * 13 // 10 % 2560
            crop = np.ascontiguousarray(photo[top : top + 720, left : left + 1280])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(crop, format="rgb24")))
        container.mux(stream.encode())
    return jpeg, clip
