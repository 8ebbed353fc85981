"""Projections whose weights stay in four bits. They are repacked at load into the kernels' one layout."""

import math
from functools import partial

import torch
from torch import Tensor

from workbench.errors import InputError
from workbench.layers.linear import Projection
from workbench.layers.quantized.int4_formats import Scheme
from workbench.layers.weights.loading import WeightLoader
from workbench.layers.weights.parameter import unloaded_as
from workbench.layers.weights.shard_range import ShardRange
from workbench_kernels import Ops
from workbench_kernels.int4 import GROUP_SIZES, Int4Matrix, pack_codes

_PANEL_WEIGHTS = 1 << 22  # repacked at a time


class Int4Linear(Projection):
    """The 4-bit form of `dense`. Its g_idx loaders must be filled before its qweight loaders.

    Act-order scatters each group over the inputs. The columns are then held sorted by group, and the
    inputs are put in that order on the way in.
    """

    def __init__(self, dense: Projection, scheme: Scheme) -> None:
        super().__init__(dense.inputs, dense.parts, dense.bias is not None)
        inputs, self.scheme = self.inputs, scheme
        self._stored_group = scheme.group_size or inputs.total
        # A stored group that is large, or that a rank's edge cuts, is held as several with equal scales.
        self._group = math.gcd(self._stored_group, max(GROUP_SIZES), inputs.start, inputs.stop)
        if self._group not in GROUP_SIZES:
            raise InputError(
                f"4-bit inputs {inputs.start} to {inputs.stop} of {inputs.total} do not make whole blocks of "
                f"{min(GROUP_SIZES)}: lower tensor_parallel_size, or load the unquantised release."
            )
        self.codes = unloaded_as(torch.uint8, self.outputs, inputs.size // 2)
        self.zeros = unloaded_as(torch.uint8, self.outputs, inputs.size // self._group)
        self.scales = unloaded_as(torch.float32, self.outputs, inputs.size // self._group)
        self._orders: dict[int, Tensor] = {}  # by a part's first row: the input that each column takes
        self._runs: list[tuple[slice, Tensor | None]] = []

    def forward(self, x: Tensor, ops: Ops, out_dtype: torch.dtype | None = None) -> Tensor:
        weight = Int4Matrix(self.codes, self.zeros, self.scales)
        if not self._runs:
            return ops.linear_int4(x, weight, self.bias, out_dtype)
        results = []
        for rows, order in self._runs:
            inputs = x if order is None else x.index_select(1, order)
            bias = None if self.bias is None else self.bias[rows]
            results.append(ops.linear_int4(inputs, weight[rows], bias, out_dtype))
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)

    def weight_loaders(self, path: str) -> dict[str, WeightLoader]:
        found = super().weight_loaders(path)
        for stem, part, rows in self.stems(path):
            fills = {
                "qweight": partial(self._fill_codes, rows, part),
                "qzeros": partial(self._fill_zeros, rows, part),
                "scales": partial(self._fill_scales, rows, part),
                "g_idx": partial(self._fill_order, rows, stem),
            }
            for name, shape in self.scheme.shapes(self.inputs.total, part.total).items():
                found[f"{stem}.{name}"] = WeightLoader(shape, fills[name])
        return found

    def _fill_codes(self, rows: slice, part: ShardRange, qweight: Tensor) -> None:
        order, height = self._orders.get(rows.start), max(1, _PANEL_WEIGHTS // self.inputs.total // 8) * 8
        inputs = self.inputs.held if order is None else slice(0, self.inputs.total)
        for start, panel in zip(range(part.start, part.stop, height), self.codes[rows].split(height)):
            codes = self.scheme.codes(qweight, slice(start, start + len(panel)), inputs, panel.device)
            panel.copy_(pack_codes(codes if order is None else codes.index_select(1, order)))

    def _fill_zeros(self, rows: slice, part: ShardRange, qzeros: Tensor) -> None:
        self.zeros[rows] = self.scheme.zeros(qzeros[self._stored_groups()], part.held, self.zeros.device)

    def _fill_scales(self, rows: slice, part: ShardRange, scales: Tensor) -> None:
        self.scales[rows] = scales[self._stored_groups(), part.held].T

    def _stored_groups(self) -> Tensor:
        """The stored group that each held group lies in."""
        return torch.arange(self.inputs.start, self.inputs.stop, self._group) // self._stored_group

    def _fill_order(self, rows: slice, stem: str, g_idx: Tensor) -> None:
        plain = torch.arange(len(g_idx)) // self._stored_group
        groups, order = g_idx.sort(stable=True)
        if (groups != plain).any():
            raise InputError(
                f"{stem}.g_idx does not put {self._stored_group} inputs in each group, as config.json's "
                "group_size says: download the checkpoint again."
            )
        if (g_idx != plain).any():
            self._orders[rows.start] = order[self.inputs.held].to(self.codes.device, copy=True)
            self._runs = self._join_parts()
            self.reads_whole = True

    def _join_parts(self) -> list[tuple[slice, Tensor | None]]:
        """Neighbouring parts that take their inputs in the same order share one product."""
        runs: list[tuple[slice, Tensor | None]] = []
        for _, _, rows in self.stems(""):
            order = self._orders.get(rows.start)
            if runs and _same(runs[-1][1], order):
                rows = slice(runs.pop()[0].start, rows.stop)
            runs.append((rows, order))
        return runs


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)
