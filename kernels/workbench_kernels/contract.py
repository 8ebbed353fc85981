"""What every back end implements. `reference.py` specifies each op's values and rounding.

Activations share one floating dtype, the compute dtype, which norm weights, biases and the KV cache
have too. The last axis of every argument is contiguous. Queries, keys and values may be views into a
fused projection, so their other strides are free. Only a KV cache or a recurrent state is changed in place.
Results are contiguous.

A KV cache is [pages, kv_heads, PAGE_SIZE, head_dim]. Slot s is row s % PAGE_SIZE of page s // PAGE_SIZE.
Slots that no sequence has written may hold anything, NaN included.

A recurrent state is a tensor whose first axis is slots. `slots`, int32 [sequences], gives each sequence of a
`PagedBatch` its own. A sequence whose queries are its whole context starts from zero, whatever its slot
holds, so a slot needs no clearing. Rows that pad a CUDA graph have context length 1 and share a spare slot.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from workbench_kernels.fp8 import Fp8Matrix
from workbench_kernels.int4 import Int4Matrix
from workbench_kernels.integer import IntegerMatrix

PAGE_SIZE = 16
L2_EPS = 1e-6  # added to the sum of squares of a delta net's query or key

_Weight = TypeVar("_Weight", contravariant=True)


@dataclass(frozen=True)
class PagedBatch:
    """The sequences of one step. A sequence's queries are its last tokens, and their keys are cached.

    A CUDA graph replays a batch of decodes with new values in the tensors and stale `host_context_lens`,
    so a kernel that runs on a card takes context lengths from the tensor alone.
    """

    block_table: Tensor  # int32 [sequences, pages]; entries past a sequence's end are valid but arbitrary
    query_starts: Tensor  # int32 [sequences + 1], offsets into the step's flat tokens
    context_lens: Tensor  # int32 [sequences], queries included
    host_query_starts: tuple[int, ...]
    host_context_lens: tuple[int, ...]
    num_decodes: int  # this many leading sequences have exactly one query; later ones have one or more


@dataclass(frozen=True)
class Segments:
    """Runs of tokens that attend only among themselves: pictures, frame pairs, tiles or windows."""

    starts: Tensor  # int32 [segments + 1]
    lengths: tuple[int, ...]

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> Segments:
        starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return cls(starts.to(device), tuple(lengths))


@dataclass(frozen=True)
class Draws:
    """How each row of logits is sampled: its temperature, min-p, top-k and top-p.

    A temperature of 0 takes the first of the largest logits. top-k is from 1 to the size of the vocabulary.
    """

    settings: Tensor  # contiguous float32 [rows, 4]
    host_settings: np.ndarray

    @cached_property
    def greedy(self) -> bool:
        return not self.host_settings[:, 0].any()


@dataclass(frozen=True)
class Choice:
    """Which back end serves an op, and why."""

    backend: str
    reason: str


class RmsNorm(Protocol):
    def __call__(self, x: Tensor, weight: Tensor, eps: float, zero_centred: bool = False) -> Tensor: ...


class AddRmsNorm(Protocol):
    def __call__(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, zero_centred: bool = False
    ) -> tuple[Tensor, Tensor]: ...


class Linear(Protocol[_Weight]):
    def __call__(
        self, x: Tensor, weight: _Weight, bias: Tensor | None, out_dtype: torch.dtype | None = None
    ) -> Tensor: ...


@dataclass(frozen=True)
class Ops:
    """One function per op, with the signature of its namesake in `reference.py`."""

    rms_norm: RmsNorm
    add_rms_norm: AddRmsNorm
    layer_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    silu_and_mul: Callable[[Tensor], Tensor]
    quick_gelu: Callable[[Tensor], Tensor]
    gelu: Callable[[Tensor, bool], Tensor]
    rotary: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    write_kv: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
    paged_attention: Callable[[Tensor, Tensor, Tensor, PagedBatch, float], Tensor]
    varlen_attention: Callable[[Tensor, Tensor, Tensor, Segments, float], Tensor]
    attention_rows: Callable[[Tensor, Tensor, Tensor, Tensor, int, float], Tensor]
    linear: Linear[Tensor]
    linear_int4: Linear[Int4Matrix]
    penalise: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    draw: Callable[[Tensor, Draws, Tensor], Tensor]
    log_softmax: Callable[[Tensor], Tensor]
    choices: Mapping[str, Choice]
    # Only some models use the rest. They name them to `select_ops`, so that no other pays to check them.
    sigmoid_mul: Callable[[Tensor, Tensor], Tensor]
    gated_rms_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    causal_conv: Callable[[Tensor, Tensor, Tensor, Tensor, PagedBatch], Tensor]
    delta_rule: Callable[
        [Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, PagedBatch], Tensor
    ]
    delta_rows: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
    route: Callable[[Tensor, int], tuple[Tensor, Tensor]]
    grouped_linear: Callable[[Tensor, Tensor, Tensor], Tensor]
    sum_experts: Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Tensor]
    linear_fp8: Linear[Fp8Matrix]
    grouped_linear_fp8: Callable[[Tensor, Fp8Matrix, Tensor], Tensor]
    linear_integer: Linear[IntegerMatrix]
    grouped_linear_integer: Callable[[Tensor, IntegerMatrix, Tensor], Tensor]
    # Whether a token's results are promised the same bits, whatever else a call holds and however it is cut.
    batch_invariant: bool = False


OP_NAMES = tuple(field.name for field in fields(Ops) if field.name not in ("choices", "batch_invariant"))
EXTRA_OPS = OP_NAMES[OP_NAMES.index("sigmoid_mul") :]
