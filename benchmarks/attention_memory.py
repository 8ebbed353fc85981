"""The host memory that one attention map adds, over a large picture. Linux with glibc only.

With no model given, it builds one with the attention of a Qwen2-VL and random weights. Its tower, MLP and
vocabulary are small. Run it from the repository root: python -m benchmarks.attention_memory
"""

import argparse
import ctypes
import gc
import re
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

from tests.support.cases import texture
from tests.support.checkpoints import build_qwen2_vl
from workbench import LLM
from workbench.engine.runner import Runner
from workbench.inspect.attention.combine import METHODS
from workbench.layers.step import Step

HEADS = {"2B": (12, 2), "7B": (28, 4)}  # query and KV heads, of 128 channels, in each of 28 layers


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def start_measuring() -> float:
    """Give freed memory back, so that using it again counts, and reset the peak."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def build(folder: str, size: str) -> Path:
    heads, kv_heads = HEADS[size]
    sizes = {"hidden_size": 128 * heads, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return build_qwen2_vl(folder, num_hidden_layers=28, depth=1, embed_dim=16, num_heads=1, **sizes)


def fill_cache(runner: Runner, embeddings: Tensor, step: Step, inputs: object) -> Tensor:
    """In place of the decoder, while the picture is first read: that takes a CPU up to half an hour.

    A map's memory does not depend on what the cached keys are. The map itself runs the real decoder.
    """
    noise = torch.randn(len(embeddings), *step.cache[0][0].shape[1::2], dtype=runner.dtype)
    for keys, values in step.cache:
        step.ops.write_kv(noise, noise, keys, values, step.slots)
    return embeddings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--size", choices=HEADS, default="2B", help="of the model that is built")
    parser.add_argument("--cells", type=int, nargs="+", default=[90, 128], help="a picture's side, in tokens")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(args.model or build(folder, args.size), device="cpu") as llm,
    ):
        engine = llm._runtime.engine
        llm.ask(texture(56, 56), "", max_tokens=2).attention().draw()  # compiles and loads what a map uses
        for side in (28 * cells for cells in args.cells):
            with patch.object(Runner, "_run_layers", fill_cache):
                settings = {"max_pixels": side**2, "max_tokens": 4, "ignore_eos": True}
                result = llm.ask(texture(side, side), "What is this?", **settings)
            print(f"{result.settings['media'][0]['tokens']} picture tokens")
            for method in METHODS:
                before, resident = engine.stats(), start_measuring()
                looked = result.attention(slice(1, 3), method=method)
                for_map = megabytes("VmHWM") - resident
                looked.draw()
                after = engine.stats()
                print(
                    f"{method}: {for_map:.0f} MB, {megabytes('VmHWM') - resident:.0f} MB with the overlay; "
                    f"the weights are {looked.weights.nbytes / 1e6:.0f} MB; "
                    f"{after.visuals_encoded - before.visuals_encoded} pictures encoded, "
                    f"{after.tokens_computed - before.tokens_computed} tokens computed"
                )
                del looked


if __name__ == "__main__":
    main()
