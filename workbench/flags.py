"""Settings as flags, for the command line and the magics. One that is not given keeps its default."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Mapping
from typing import Any

# By setting: how to read the value (bool is a switch with a --no- form), and the help.
Flags = Mapping[str, tuple[Callable[[str], Any], str]]


def pixels(text: str) -> int:
    """A whole number, or a product such as 256*28*28 or 640x480."""
    product = 1
    for factor in text.replace("x", "*").split("*"):
        product *= int(factor)
    return product


def mapping(text: str) -> dict[str, Any]:
    """JSON, or name=value pairs such as image=4,video=1."""
    if text.lstrip().startswith("{"):
        return json.loads(text)
    pairs = (pair.split("=") for pair in text.split(","))
    return {name.strip(): json.loads(value) for name, value in pairs}


MODEL_FLAGS: Flags = {
    "dtype": (str, "auto, float32, float16 or bfloat16"),
    "device": (str, "auto, cpu, cuda, cuda:N or mps"),
    "revision": (str, "a branch, tag or commit on the hub"),
    "kernels": (str, "auto, reference or triton"),
    "max_model_len": (int, "the context, in tokens"),
    "max_num_seqs": (int, "sequences in one batch"),
    "max_num_batched_tokens": (int, "tokens in one step"),
    "gpu_memory_utilization": (float, "the share of the device's memory to stay within"),
    "enable_prefix_caching": (bool, "reuse the KV cache of earlier prompts (default: yes)"),
    "tensor_parallel_size": (int, "how many cards, or CPU processes, share the decoder"),
    "quantization": (str, "gptq or awq; detected from the checkpoint"),
    "enforce_eager": (bool, "use no CUDA graphs, and on a CPU no step replay"),
    "limit_mm_per_prompt": (mapping, "as in image=4,video=1"),
    "mm_processor_kwargs": (mapping, "default media settings, as JSON"),
}
MEDIA_FLAGS: Flags = {
    "min_pixels": (pixels, "the least area of a picture or frame"),
    "max_pixels": (pixels, "the greatest area of a picture or frame, as in 256*28*28"),
    "total_pixels": (pixels, "the pixel budget of a whole video"),
    "fps": (float, "video frames to take each second"),
    "nframes": (int, "video frames to take in all"),
    "backend": (str, "the video reader: pyav or decord"),
    "do_image_splitting": (bool, "cut pictures into tiles (SmolVLM)"),
}
SAMPLING_FLAGS: Flags = {
    "max_tokens": (int, "the longest answer (default: what fits)"),
    "temperature": (float, "0, the default, is greedy"),
    "top_p": (float, "sample from the likeliest tokens that hold this much probability"),
    "top_k": (int, "sample from this many tokens"),
    "min_p": (float, "drop tokens less likely than this share of the likeliest"),
    "repetition_penalty": (float, "above 1 discourages repeats"),
    "seed": (int, "makes sampling repeatable"),
}


def add_flags(parser: argparse.ArgumentParser, title: str, flags: Flags) -> None:
    group = parser.add_argument_group(title)
    for name, (read, text) in flags.items():
        flag = "--" + name.replace("_", "-")
        if read is bool:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            group.add_argument(flag, type=read, help=text, metavar="X")


def given(args: argparse.Namespace, *tables: Flags) -> dict[str, Any]:
    values = {name: getattr(args, name) for flags in tables for name in flags}
    return {name: value for name, value in values.items() if value is not None}
