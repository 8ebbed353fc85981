"""Compare the chosen ops with the reference, on small inputs, on the machine that will run them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from workbench_kernels import reference, reference_sampling
from workbench_kernels.contract import OP_NAMES, Draws, Ops, PagedBatch, Segments
from workbench_kernels.fp8 import Fp8Matrix
from workbench_kernels.int4 import Int4Matrix
from workbench_kernels.integer import GROUPS, IntegerMatrix
from workbench_kernels.samples import Arguments, Samples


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


def _calls(name: str, samples: Samples) -> list[Arguments]:
    normal, width = samples.normal, samples.heads * samples.head_dim
    # The vision towers' head size is not a power of two.
    vision = Samples(samples.device, samples.dtype, 4, 4, 80)
    stored = torch.bfloat16 if samples.dtype == torch.float32 else samples.dtype
    delta = Samples(samples.device, samples.dtype, 4, 2, 128)
    sequences = [(1, 1), (1, 9), (2, 7), (70, 70), (19, 150)]

    def grouped(weight: Tensor | Fp8Matrix | IntegerMatrix) -> list[Arguments]:
        return [samples.grouped_linear(weight, 1, 3, False), samples.grouped_linear(weight, 70, 3, True)]

    calls: dict[str, Callable[[], list[Arguments]]] = {
        "rms_norm": lambda: [
            (normal(5, width), normal(width), 1e-6),
            (samples.qkv(5)[0], normal(samples.head_dim), 1e-6),
            (normal(5, width), normal(width), 1e-6, True),
        ],
        "add_rms_norm": lambda: [
            (normal(5, width), normal(5, width), normal(width), 1e-6, zero_centred)
            for zero_centred in (False, True)
        ],
        "layer_norm": lambda: [(normal(5, 1280), normal(1280), normal(1280), 1e-6)],
        "silu_and_mul": lambda: [(normal(5, 2 * 1296),)],
        "quick_gelu": lambda: [(normal(5, 1296),)],
        "gelu": lambda: [(2 * normal(5, 1296), tanh) for tanh in (False, True)],
        "log_softmax": lambda: [samples.draw(4499)[:1]],
        "rotary": lambda: [samples.rotary(5), vision.rotary(5), samples.rotary(5, min(64, samples.head_dim))],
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
        "sigmoid_mul": lambda: [samples.gated(5)],
        "gated_rms_norm": lambda: [(*delta.gated(5), normal(128), 1e-6)],
        "causal_conv": lambda: [samples.causal_conv(sequences, 1296)],
        "delta_rule": lambda: [delta.delta_rule(sequences)],
        "delta_rows": lambda: [delta.delta_rows([0, 70, 130], 131)],
        "route": lambda: [(normal(5, 256), 8)],
        "grouped_linear": lambda: grouped(normal(6, 144, 272).to(stored)),
        "sum_experts": lambda: [samples.sum_experts(5, 8, 1296, shared) for shared in (False, True)],
        "linear_fp8": lambda: [
            (normal(1, 384), samples.fp8(144, 384), None),
            (normal(70, 384), samples.fp8(144, 384), normal(144)),
        ],
        "grouped_linear_fp8": lambda: grouped(samples.fp8(6, 144, 384)),
        "linear_integer": lambda: [
            samples.linear_integer(bits, tokens, 136, 272, bias=tokens > 1)
            for bits in GROUPS
            for tokens in (1, 70)
        ],
        "grouped_linear_integer": lambda: [
            samples.on_grid(call) for bits in GROUPS for call in grouped(samples.integer(bits, 6, 136, 272))
        ],
    }
    return calls[name]()


def on_cpu(value: Any, dtype: torch.dtype) -> Any:
    """A copy of an op's argument on the CPU, with floating tensors in `dtype`."""
    if isinstance(value, Tensor):
        return value.to("cpu", dtype if value.is_floating_point() else value.dtype, copy=True)
    if isinstance(value, PagedBatch | Segments | Draws | Int4Matrix | Fp8Matrix | IntegerMatrix):
        return replace(
            value, **{f.name: on_cpu(getattr(value, f.name), torch.float32) for f in fields(value)}
        )
    return value


def outputs(function: Callable[..., Any], arguments: Iterable[Any]) -> tuple[Tensor, ...]:
    """An op's results as a tuple. For an op that has none, these are its tensor arguments.

    A recurrent op's state, which comes before the slots and the batch, counts as a result.
    """
    arguments = tuple(arguments)
    result = function(*arguments)
    if result is None:
        return tuple(value for value in arguments if isinstance(value, Tensor) and value.is_floating_point())
    if isinstance(arguments[-1], PagedBatch):
        return result, arguments[-3]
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
        if name in ("causal_conv", "delta_rule", "delta_rows"):  # Here one row can be all zeros, or nearly.
            got, want = got.flatten(1), want.flatten(1)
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
