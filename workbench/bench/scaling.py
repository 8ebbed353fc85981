"""How time and memory grow at ten times the usual context, batch and frames."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

import numpy as np

from workbench.bench.cases import random_prompts
from workbench.bench.isolation import Isolated
from workbench.bench.our_engine import OurEngine
from workbench.bench.table import Table


class ScalingEngine(OurEngine):
    def context(self, tokens: int, steps: int) -> float:
        return self.decode(random_prompts(1, tokens), steps)["step"]

    def batch(self, sequences: int, steps: int) -> float:
        return self.decode(random_prompts(sequences, 16), steps)["step"]

    def frames(self, count: int, steps: int) -> float:
        frames = np.random.default_rng(0).integers(0, 256, (count, 224, 224, 3), dtype=np.uint8)
        size: dict[str, Any] = {} if self.media else {"resized_height": 224, "resized_width": 224}
        began = perf_counter()
        self.llm.ask(frames, "Describe the video.", max_tokens=1, **size)
        return perf_counter() - began


def measure(model: str, settings: Mapping[str, Any], steps: int) -> Table:
    times, peaks = ([f"Usual ({unit})", f"Ten times ({unit})"] for unit in ("s", "GiB"))
    table = Table("Ten times the job", ["Work", "Usual", "Ten times", *times, "Growth", *peaks])
    settings = {"max_num_seqs": 80, "max_num_batched_tokens": 2048, **settings}
    for work, method, usual in (
        ("A decode step, by tokens of context", "context", 300),
        ("A decode step, by batch", "batch", 8),
        ("First token, by frames of 224x224", "frames", 4),
    ):
        with Isolated("workbench", ScalingEngine, model, settings) as side:
            side.call(method, 2, 2)
            (short, low), (long, high) = (
                (side.call(method, size, steps), side.peak_bytes() / 2**30) for size in (usual, 10 * usual)
            )
        table.rows.append([work, usual, 10 * usual, short, long, f"{long / short:.1f}x", low, high])
    table.notes.append("One run each. Memory is the process's peak, weights included.")
    return table
