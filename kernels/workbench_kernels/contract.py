"""What every back end implements. `reference.py` specifies each op's values and rounding.

Activations share one floating dtype, the compute dtype, which norm weights, biases and the KV cache
have too. The last axis of every argument is contiguous. Queries, keys and values may be views into a
fused projection, so their other strides are free. No op but `write_kv` changes an argument.

A KV cache is [pages, kv_heads, PAGE_SIZE, head_dim]. Slot s is row s % PAGE_SIZE of page s // PAGE_SIZE.
Slots that no sequence has written may hold anything, NaN included.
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

from workbench_kernels.int4 import Int4Matrix

PAGE_SIZE = 16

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


class Linear(Protocol[_Weight]):
    def __call__(
        self, x: Tensor, weight: _Weight, bias: Tensor | None, out_dtype: torch.dtype | None = None
    ) -> Tensor: ...


@dataclass(frozen=True)
class Ops:
    """One function per op, with the signature of its namesake in `reference.py`."""

    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
    layer_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    silu_and_mul: Callable[[Tensor], Tensor]
    quick_gelu: Callable[[Tensor], Tensor]
    rotary: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    write_kv: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
    paged_attention: Callable[[Tensor, Tensor, Tensor, PagedBatch, float], Tensor]
    varlen_attention: Callable[[Tensor, Tensor, Tensor, Segments, float], Tensor]
    attention_rows: Callable[[Tensor, Tensor, Tensor, Tensor, int, float], Tensor]
    linear: Linear[Tensor]
    linear_int4: Linear[Int4Matrix]
    penalise: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    draw: Callable[[Tensor, Draws, Tensor], Tensor]
    choices: Mapping[str, Choice]


OP_NAMES = tuple(field.name for field in fields(Ops) if field.name != "choices")
