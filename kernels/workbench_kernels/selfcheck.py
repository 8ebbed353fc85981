"""Compare the chosen ops with the reference, on small inputs, on the machine that will run them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench_kernels import reference, reference_sampling
from workbench_kernels.contract import OP_NAMES, PAGE_SIZE, Draws, Ops, PagedBatch, Segments
from workbench_kernels.int4 import Int4Matrix

Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class OpCheck:
    """`error` is the worst difference from the float32 reference, as a share of its row's largest value."""

    error: float
    tolerance: float
    failure: str | None = None  # the exception, if the op raised one

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return self.failure or f"error {self.error:.1e}, limit {self.tolerance:.1e}"


class Samples:
    """Awkward but legal arguments for each op: strided views, shuffled pages and NaN in unused slots."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        heads: int = 12,
        kv_heads: int = 2,
        head_dim: int = 128,
    ) -> None:
        self.device, self.dtype = device, dtype
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu").to(self.device, self.dtype)

    def qkv(self, tokens: int) -> tuple[Tensor, ...]:
        counts = [self.heads, self.kv_heads, self.kv_heads]
        return self.normal(tokens, sum(counts), self.head_dim).split(counts, dim=1)

    def rotary(self, tokens: int) -> Arguments:
        angles = 3 * self.normal(tokens, self.head_dim // 2).float()
        return *self.qkv(tokens)[:2], angles.cos(), angles.sin()

    def write_kv(self, tokens: int) -> Arguments:
        pages = tokens // PAGE_SIZE + 2
        slots = torch.randperm(pages * PAGE_SIZE, generator=self._generator, device="cpu")[:tokens]
        caches = self.normal(2, pages, self.kv_heads, PAGE_SIZE, self.head_dim)
        return *self.qkv(tokens)[1:], *caches, slots.to(self.device)

    def paged_attention(self, sequences: Sequence[tuple[int, int]]) -> Arguments:
        """sequences: (queries, context length) of each."""
        counts, lengths = tuple(count for count, _ in sequences), tuple(length for _, length in sequences)
        needs = [-(-length // PAGE_SIZE) for length in lengths]
        order = torch.randperm(sum(needs), generator=self._generator, device="cpu") + 1
        caches = self.normal(2, sum(needs) + 1, self.kv_heads, PAGE_SIZE, self.head_dim)
        caches[:, 0] = torch.nan
        table = torch.zeros(len(needs), max(needs) + 1, dtype=torch.int32, device="cpu")
        for row, pages, length in zip(table, order.split(needs), lengths):
            row[: len(pages)] = pages
            caches[:, int(pages[-1]), :, (length - 1) % PAGE_SIZE + 1 :] = torch.nan
        starts = (0, *accumulate(counts))
        decodes = len(list(takewhile(lambda count: count == 1, counts)))
        batch = PagedBatch(
            table.to(self.device), self._ints(starts), self._ints(lengths), starts, lengths, decodes
        )
        return self.qkv(starts[-1])[0], *caches, batch, self.head_dim**-0.5

    def attention_rows(self, indices: Sequence[int], length: int) -> Arguments:
        q, k_cache, _, batch, scale = self.paged_attention([(len(indices), length)])
        return q, k_cache, batch.block_table[0], self._ints(indices), length, scale

    def varlen_attention(self, lengths: Sequence[int]) -> Arguments:
        q, k, v = self.normal(sum(lengths), 3, self.heads, self.head_dim).unbind(1)
        return q, k, v, Segments.of(lengths, self.device), self.head_dim**-0.5

    def linear_int4(self, tokens: int, outputs: int, inputs: int, group: int, bias: bool = True) -> Arguments:
        def below(limit: int, columns: int) -> Tensor:
            drawn = torch.randint(limit, (outputs, columns), generator=self._generator, device="cpu")
            return drawn.to(self.device, torch.uint8)

        scales = self.normal(outputs, inputs // group).float() / 64
        weight = Int4Matrix(below(256, inputs // 2), below(17, inputs // group), scales)
        return self.normal(tokens, inputs + 16)[:, :inputs], weight, self.normal(outputs) if bias else None

    def penalise(self, vocabulary: int) -> Arguments:
        history = torch.randint(6, (4, vocabulary), generator=self._generator, device="cpu")
        penalties = history.new_tensor([[1.3, 0, 0], [1, 0, 0], [0.8, 0.5, -0.25]], dtype=torch.float32)
        rest = history.int(), history.new_tensor([3, 0, 1]), penalties
        return self._logits(3, vocabulary), *(tensor.to(self.device) for tensor in rest)

    def draw(self, vocabulary: int, repeats: int = 1) -> Arguments:
        every = vocabulary
        kinds = [(0, 0, every, 1), (1, 0, every, 1), (2, 0.3, every, 1), (3, 0, 5, 1), (2, 0, every, 0.1)]
        settings = np.array([*kinds, (3, 0, min(300, every), 0.3)] * repeats, np.float32)
        seeds = torch.randint(2**56, (len(settings),), generator=self._generator, device="cpu")
        draws = Draws(torch.from_numpy(settings).to(self.device), settings)
        return self._logits(len(settings), vocabulary), draws, seeds.to(self.device)

    def _logits(self, rows: int, vocabulary: int) -> Tensor:
        wider = torch.randn(rows, vocabulary + 16, generator=self._generator, device="cpu")
        return (2 * wider).to(self.device, torch.float32).narrow(1, 0, vocabulary)

    def _ints(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def _calls(name: str, samples: Samples) -> list[Arguments]:
    normal, width = samples.normal, samples.heads * samples.head_dim
    # The vision towers' head size is not a power of two.
    vision = Samples(samples.device, samples.dtype, 4, 4, 80)
    stored = torch.bfloat16 if samples.dtype == torch.float32 else samples.dtype
    calls: dict[str, Callable[[], list[Arguments]]] = {
        "rms_norm": lambda: [
            (normal(5, width), normal(width), 1e-6),
            (samples.qkv(5)[0], normal(samples.head_dim), 1e-6),
        ],
        "add_rms_norm": lambda: [(normal(5, width), normal(5, width), normal(width), 1e-6)],
        "layer_norm": lambda: [(normal(5, 1280), normal(1280), normal(1280), 1e-6)],
        "silu_and_mul": lambda: [(normal(5, 2 * 1296),)],
        "quick_gelu": lambda: [(normal(5, 1296),)],
        "rotary": lambda: [samples.rotary(5), vision.rotary(5)],
        "write_kv": lambda: [samples.write_kv(19)],
        "paged_attention": lambda: [samples.paged_attention([(1, 1), (1, 531), (19, 19), (23, 150)])],
        "varlen_attention": lambda: [vision.varlen_attention([36, 36, 131])],
        "attention_rows": lambda: [samples.attention_rows([0, 70, 130], 131)],
        "linear": lambda: [
            (normal(1, 272), normal(136, 272), None),
            (normal(70, 272), normal(136, 272), normal(136)),
            (normal(5, 272), normal(136, 272).to(stored), None),
        ],
        "linear_int4": lambda: [
            (*samples.linear_int4(1, 144, 384, 128), torch.float32),
            samples.linear_int4(3, 144, 1152, 128),
            samples.linear_int4(40, 144, 384, 128),
            samples.linear_int4(70, 144, 384, 128, bias=False),
        ],
        "penalise": lambda: [samples.penalise(1296)],
        "draw": lambda: [samples.draw(4496, repeats=2)],
    }
    return calls[name]()


def on_cpu(value: Any, dtype: torch.dtype) -> Any:
    """A copy of an op's argument on the CPU, with floating tensors in `dtype`."""
    if isinstance(value, Tensor):
        return value.to("cpu", dtype if value.is_floating_point() else value.dtype, copy=True)
    if isinstance(value, PagedBatch | Segments | Draws | Int4Matrix):
        return replace(
            value, **{f.name: on_cpu(getattr(value, f.name), torch.float32) for f in fields(value)}
        )
    return value


def outputs(function: Callable[..., Any], arguments: Iterable[Any]) -> tuple[Tensor, ...]:
    """An op's results as a tuple. For an op that works in place, these are its tensor arguments."""
    arguments = tuple(arguments)
    result = function(*arguments)
    if result is None:
        return tuple(value for value in arguments if isinstance(value, Tensor) and value.is_floating_point())
    return result if isinstance(result, tuple) else (result,)


def _wrong_draws(function: Callable[..., Any], arguments: Arguments) -> float:
    """The share of rows with another id than the reference's, under the noise that fits best."""
    logits, draws, seeds = (on_cpu(value, torch.float32) for value in arguments)
    chosen = function(*arguments).cpu()
    return min(
        float(
            (chosen != reference_sampling.race(logits, draws, noise(seeds, logits.shape[1]))).float().mean()
        )
        for noise in (reference_sampling.twister_noise, reference_sampling.philox_noise)
    )


def _error(name: str, function: Callable[..., Any], arguments: Arguments) -> float:
    if name == "draw":
        return _wrong_draws(function, arguments)
    expected = outputs(getattr(reference, name), (on_cpu(value, torch.float32) for value in arguments))
    worst = 0.0
    for got, want in zip(outputs(function, arguments), expected, strict=True):
        if got.shape != want.shape:
            raise ValueError(f"the result has shape {tuple(got.shape)}, not {tuple(want.shape)}")
        share = (got.cpu().float() - want).abs() / want.abs().amax(-1, keepdim=True)
        worst = max(worst, float(share.nan_to_num(math.inf, math.inf).max()))
    return worst


@torch.inference_mode()
def check_ops(
    ops: Ops,
    device: torch.device,
    dtype: torch.dtype,
    *,
    heads: int = 12,
    kv_heads: int = 2,
    head_dim: int = 128,
    names: Iterable[str] = OP_NAMES,
) -> dict[str, OpCheck]:
    """Check each named op against the reference run in float32 on the CPU. An op that raises has failed."""
    # An op rounds up to three times. In float32, the limit passes any order of summing and fails TF32.
    tolerance = max(2 * torch.finfo(dtype).eps, 5e-5)
    checks = {}
    for name in names:
        calls = _calls(name, Samples(device, dtype, heads, kv_heads, head_dim))
        try:
            checks[name] = OpCheck(max(_error(name, getattr(ops, name), call) for call in calls), tolerance)
        except Exception as error:
            checks[name] = OpCheck(math.inf, tolerance, f"{type(error).__name__}: {error}")
    return checks
