"""What vision towers share: the state of one pass, and attention within pictures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.layers.attention import rows_at_once
from workbench.layers.tapping import Tapper
from workbench.layers.transfer import to_device, upload
from workbench_kernels import Ops, Segments, select_ops

Angles = tuple[Tensor, Tensor]  # the rotary cosines and sines


@dataclass(frozen=True)
class VisionPass:
    """One pass of a tower over some frames or tiles. A tapped pass holds those of one visual only."""

    ops: Ops
    dtype: torch.dtype
    patches: np.ndarray  # each row's index among its visual's patches; a tower that reorders rows replaces it
    tapper: Tapper | None = None
    media: int = 0

    def tap(self, site: str, layer: int, x: Tensor) -> Tensor:
        """Taps see the rows in patch order, whichever order the tower keeps them in."""
        if self.tapper is None or not self.tapper.at(site, layer, self.media):
            return x
        order = self.patches.argsort()
        rows = torch.from_numpy(order).to(x.device)
        in_order = x[rows]
        tapped = self.tapper.apply(site, layer, in_order, self.patches[order], self.media)
        return x if tapped is in_order else x.index_copy(0, rows, tapped)


def in_float32(state: VisionPass, device: torch.device) -> VisionPass:
    """The rest of a half-precision pass, in float32. Each weight is widened as it is used.

    It runs on plain torch, because the model's own kernels were chosen and checked for its dtype alone.
    But torch's sums vary with the batch, so a batch-invariant pass takes Triton's float32 kernels.
    """
    if state.ops.batch_invariant:
        ops = select_ops(device, torch.float32, "triton", self_check=False, batch_invariant=True)
        return replace(state, ops=ops, dtype=torch.float32)

    def with_wide_bias(linear: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def call(x: Tensor, weight: Any, bias: Tensor | None, out_dtype: torch.dtype | None = None) -> Tensor:
            return linear(x, weight, None if bias is None else bias.float(), out_dtype)

        return call

    plain = select_ops(device, torch.float32, "reference")
    ops = replace(
        plain,
        linear=with_wide_bias(plain.linear),
        linear_int4=with_wide_bias(plain.linear_int4),
        linear_fp8=with_wide_bias(plain.linear_fp8),
        linear_integer=with_wide_bias(plain.linear_integer),
    )
    return replace(state, ops=ops, dtype=torch.float32)


def normalise(pixels: Tensor, mean: Sequence[float], std: Sequence[float], dtype: torch.dtype) -> Tensor:
    """uint8 [..., 3] to the compute dtype, on the pixels' device, rounding as transformers does."""
    shift, scale = to_device(torch.tensor([mean, std], dtype=torch.float32) * 255, pixels.device)
    return pixels.float().sub_(shift).div_(scale).to(dtype)


def segments_of(lengths: Sequence[int], device: torch.device) -> Segments:
    """As `Segments.of`, without waiting for the device."""
    return Segments(upload(np.cumsum([0, *lengths]), np.int32, device), tuple(lengths))


def attend_within(
    qkv: Tensor, angles: Angles | None, segments: Segments, layer: int, state: VisionPass
) -> Tensor:
    """qkv: [patches, 3, heads, head_dim]. Returns [patches, heads * head_dim]."""
    q, k, v = qkv.unbind(1)
    if angles is not None:
        q, k = state.ops.rotary(q, k, *angles)
    scale = q.shape[-1] ** -0.5
    out = state.ops.varlen_attention(q, k, v, segments, scale)
    if state.tapper is not None:
        _record_pattern(q, k, segments, scale, layer, state, state.tapper)
        out = state.tapper.mixed(
            "vision.pattern", layer, out, v, state.patches, segments.lengths, state.media
        )
    return out.flatten(1)


def _record_pattern(
    q: Tensor, k: Tensor, segments: Segments, scale: float, layer: int, state: VisionPass, tapper: Tapper
) -> None:
    """Rows over all of the visual's patches so far, which are zero outside the query's segment."""
    heads, width = q.shape[1], int(state.patches.max()) + 1
    segment = np.repeat(np.arange(len(segments.lengths)), segments.lengths)
    at_once = rows_at_once(heads, width)
    for capture, rows in tapper.wanted_rows("vision.pattern", layer, state.patches, at_once, state.media):
        scores = torch.einsum("rhd,nhd->rhn", q[torch.from_numpy(rows)].float(), k.float()) * scale
        hidden = torch.from_numpy(segment[rows, None, None] != segment).to(q.device)
        whole = scores.new_zeros(len(rows), heads, width)
        whole[..., torch.from_numpy(state.patches)] = scores.masked_fill_(hidden, -torch.inf).softmax(-1)
        tapper.record(capture, layer, whole, state.patches[rows])
