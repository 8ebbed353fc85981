"""How soon a sweep over a large Parquet file answers its first cell, and what memory its pictures take.

    python benchmarks/parquet_start.py [ROWS] [KILOBYTES_PER_PICTURE]

It writes a temporary file in which every picture differs, and sweeps it with the shapes model until the first
answer. Then it reads every picture as the sweep's cells would, and reports how far resident memory rose.
"""

import io
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import workbench as wb
from workbench.sweep.datasets.inputs import StoredInput
from workbench.sweep.datasets.rows import read_dataset

GROUP_ROWS = 10_000


def write(path: Path, rows: int, kilobytes: int) -> None:
    file = io.BytesIO()
    Image.new("RGB", (56, 56), "red").save(file, "PNG")

    def group(numbers: range) -> Any:
        # A decoder stops at the PNG's end, so the noise only makes each file large and different.
        images = [
            {"bytes": file.getvalue() + os.urandom(kilobytes * 1000), "path": f"{n}.png"} for n in numbers
        ]
        return pa.table(
            {"image": images, "question": ["What color?"] * len(images), "answer": ["red"] * len(images)}
        )

    with pq.ParquetWriter(path, group(range(1)).schema) as writer:
        for start in range(0, rows, GROUP_ROWS):
            writer.write_table(group(range(start, min(start + GROUP_ROWS, rows))))
    pa.default_memory_pool().release_unused()


def megabytes() -> float:
    return psutil.Process().memory_info().rss / 1e6


def main(rows: int = 100_000, kilobytes: int = 10) -> None:
    llm = wb.LLM("shapes")
    llm.ask(Image.new("RGB", (56, 56)), "What color?", max_tokens=1)

    def report(cell: Any) -> None:
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu_began
        print(f"First answer after {seconds:.1f} s ({cpu:.1f} s of CPU), with {megabytes() - before:+.0f} MB")
        raise KeyboardInterrupt

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.parquet")
        write(path, rows, kilobytes)
        print(f"{rows:,} rows in {path.stat().st_size / 1e6:,.0f} MB")
        before, began, cpu_began = megabytes(), time.perf_counter(), time.process_time()
        with suppress(KeyboardInterrupt):
            llm.sweep(dataset=path, score=["exact_match", report], max_tokens=1, use_tqdm=False)
        planned = read_dataset(path)
        before = most = megabytes()
        for number, row in enumerate(planned):
            StoredInput(row.media[0]).portable()
            most = max(most, megabytes()) if number % 500 == 0 else most
        print(f"Reading every picture added at most {most - before:.0f} MB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
