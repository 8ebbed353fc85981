"""The host memory that one attention map adds, over a picture of 8,100 tokens. Linux with glibc only.

With no model given, it builds one with Qwen2-VL-2B's attention (28 layers, 12 heads of 128 on 2 KV heads)
and random weights. Its tower, MLP and vocabulary are small, so that a CPU can read the picture in minutes.
Run it from the repository root: python -m benchmarks.attention_memory
"""

import argparse
import ctypes
import gc
import re
import tempfile
from pathlib import Path

from tests.support.cases import texture
from tests.support.checkpoints import build_qwen2_vl
from workbench import LLM
from workbench.inspect.maps import METHODS

SIDE = 90 * 28
SIZES = {
    "hidden_size": 1536,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "depth": 1,
}


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def start_measuring() -> float:
    """Give freed memory back, so that using it again counts, and reset the peak."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    model = parser.parse_args().model
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(model or build_qwen2_vl(folder, **SIZES), device="cpu") as llm,
    ):
        result = llm.ask(
            texture(SIDE, SIDE), "What is this?", max_pixels=SIDE**2, max_tokens=4, ignore_eos=True
        )
        engine = llm._runtime.engine
        print(f"{result.settings['media'][0]['tokens']} picture tokens")
        for method in METHODS:
            before, resident = engine.stats(), start_measuring()
            looked = result.attention(slice(1, 3), method=method)
            for_map = megabytes("VmHWM") - resident
            looked.draw()
            after = engine.stats()
            print(
                f"{method}: {for_map:.0f} MB, {megabytes('VmHWM') - resident:.0f} MB with the overlay; "
                f"{after.visuals_encoded - before.visuals_encoded} pictures encoded, "
                f"{after.tokens_computed - before.tokens_computed} tokens computed"
            )


if __name__ == "__main__":
    main()
