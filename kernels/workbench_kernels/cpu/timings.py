"""`python -m workbench_kernels.cpu.timings`: the kernels beside torch in float32, at real models' shapes."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench_kernels import PAGE_SIZE, PagedBatch, Segments, reference
from workbench_kernels.cpu.attention import paged_attention, varlen_attention
from workbench_kernels.cpu.matmul.linear import linear
from workbench_kernels.cpu.matmul.linear_int4 import linear_int4
from workbench_kernels.selfcheck import Samples

_QWEN_LAYER = [(2048, 1536), (1536, 1536), (17920, 1536), (1536, 8960)]
_QWEN_VISION_BLOCK = [(3840, 1280), (1280, 1280), (5120, 1280), (1280, 5120)]
_SMOLVLM_LAYER = [(960, 576), (576, 576), (3072, 576), (576, 1536)]
_SECONDS_PER_CASE = 3.0

Case = tuple[str, Callable[[], Any], Callable[[], Any]]


def _multiply(function: Callable[..., Tensor], inputs: dict[int, Tensor], weights: list[Any]) -> None:
    for weight in weights:
        function(inputs[weight.shape[1]], weight, None)


def _linears(name: str, shapes: list[tuple[int, int]], token_counts: list[int]) -> Iterator[Case]:
    wide = [torch.rand(shape) for shape in shapes]
    narrow = [weight.bfloat16() for weight in wide]
    for tokens in token_counts:
        inputs = {width: torch.randn(tokens, width) for _, width in shapes}
        ours, theirs = (
            partial(_multiply, linear, inputs, narrow),
            partial(_multiply, reference.linear, inputs, wide),
        )
        yield f"linear, {name}, batch {tokens}", ours, theirs


def _int4_linears(name: str, shapes: list[tuple[int, int]], token_counts: list[int]) -> Iterator[Case]:
    samples = Samples(torch.device("cpu"), torch.float32)
    narrow = [samples.linear_int4(1, *shape, 128)[1] for shape in shapes]
    wide = [weight.dequantize() for weight in narrow]
    for tokens in token_counts:
        inputs = {width: torch.randn(tokens, width) for _, width in shapes}
        ours = partial(_multiply, linear_int4, inputs, narrow)
        yield (
            f"4-bit linear, {name}, batch {tokens}",
            ours,
            partial(_multiply, reference.linear, inputs, wide),
        )


def _cases() -> Iterator[Case]:
    yield from _linears("4 Qwen2-VL-2B layers", _QWEN_LAYER * 4, [1, 8, 20, 280])
    yield from _int4_linears("4 Qwen2-VL-2B layers", _QWEN_LAYER * 4, [1, 8, 280])
    yield from _linears("Qwen2-VL vision block", _QWEN_VISION_BLOCK, [1024])
    yield from _linears("SmolVLM-256M decoder", [*_SMOLVLM_LAYER * 30, (49280, 576)], [1])
    for queries, keys in ((1, 300), (1, 14000), (20, 300), (512, 4096)):
        table = torch.randperm(-(-keys // PAGE_SIZE), dtype=torch.int32)[None]
        starts, lengths = torch.tensor([0, queries]).int(), torch.tensor([keys]).int()
        batch = PagedBatch(table, starts, lengths, (0, queries), (keys,), int(queries == 1))
        k, v = torch.randn(2, table.numel(), 2, PAGE_SIZE, 128)
        paged = torch.randn(queries, 12, 128), k, v, batch, 128**-0.5
        name = f"paged attention, {queries} x {keys} (queries x keys)"
        yield name, partial(paged_attention, *paged), partial(reference.paged_attention, *paged)
    q, k, v = torch.randn(1024, 3, 16, 80).unbind(1)
    dense = q, k, v, Segments.of([1024], q.device), 80**-0.5
    name = "vision attention, 1024 tokens"
    yield name, partial(varlen_attention, *dense), partial(reference.varlen_attention, *dense)


def _print_table() -> None:
    for name, *functions in _cases():
        times: list[list[float]] = [[], []]
        while len(times[0]) < 6 or sum(map(sum, times)) < _SECONDS_PER_CASE:
            for function, seconds in zip(functions, times):
                for _ in range(2):  # the other side's threads are still spinning during the first
                    start = time.perf_counter()
                    function()
                    seconds.append(time.perf_counter() - start)
        ours, theirs = map(min, times)
        print(f"| {name} | {ours * 1e3:.4g} | {theirs * 1e3:.4g} | {theirs / ours:.1f}x |", flush=True)


if __name__ == "__main__":
    # As in a notebook: the main thread has used torch's pool, and the ops run on another.
    torch.rand(1 << 22).sum()
    print("| Work | Kernel, ms | torch, ms | Ratio |\n|---|---|---|---|")
    with ThreadPoolExecutor(1) as engine:
        engine.submit(_print_table).result()
