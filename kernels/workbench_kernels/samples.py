"""Arguments for each op, for the self-check and the tests."""

from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench_kernels.contract import PAGE_SIZE, Draws, PagedBatch, Segments
from workbench_kernels.fp8 import Fp8Matrix
from workbench_kernels.int4 import Int4Matrix
from workbench_kernels.integer import GROUPS, IntegerMatrix

Arguments = tuple[Any, ...]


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

    def rotary(self, tokens: int, rotated: int | None = None) -> Arguments:
        angles = 3 * self.normal(tokens, (rotated or self.head_dim) // 2).float()
        return *self.qkv(tokens)[:2], angles.cos(), angles.sin()

    def write_kv(self, tokens: int) -> Arguments:
        pages = tokens // PAGE_SIZE + 2
        slots = torch.randperm(pages * PAGE_SIZE, generator=self._generator, device="cpu")[:tokens]
        caches = self.normal(2, pages, self.kv_heads, PAGE_SIZE, self.head_dim)
        return *self.qkv(tokens)[1:], *caches, slots.to(self.device)

    def paged_attention(self, sequences: Sequence[tuple[int, int]]) -> Arguments:
        """sequences: (queries, context length) of each."""
        lengths = [length for _, length in sequences]
        needs = [-(-length // PAGE_SIZE) for length in lengths]
        order = torch.randperm(sum(needs), generator=self._generator, device="cpu") + 1
        caches = self.normal(2, sum(needs) + 1, self.kv_heads, PAGE_SIZE, self.head_dim)
        caches[:, 0] = torch.nan
        table = torch.zeros(len(needs), max(needs) + 1, dtype=torch.int32, device="cpu")
        for row, pages, length in zip(table, order.split(needs), lengths):
            row[: len(pages)] = pages
            caches[:, int(pages[-1]), :, (length - 1) % PAGE_SIZE + 1 :] = torch.nan
        batch = self._batch(table.to(self.device), sequences)
        return self.qkv(batch.host_query_starts[-1])[0], *caches, batch, self.head_dim**-0.5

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

    def gated(self, tokens: int) -> Arguments:
        """Values and their gates, which alternate by head."""
        return self.normal(tokens, self.heads, 2 * self.head_dim).chunk(2, dim=2)

    def causal_conv(self, sequences: Sequence[tuple[int, int]], channels: int, taps: int = 4) -> Arguments:
        x = self.normal(sum(count for count, _ in sequences), channels + 16)[:, :channels]
        state = self.normal(len(sequences) + 1, taps - 1, channels)
        return x, self.normal(taps, channels), *self._recurrent(state, sequences)

    def delta_rule(self, sequences: Sequence[tuple[int, int]], value_dim: int | None = None) -> Arguments:
        """There are `kv_heads` key heads. Some heads forget within a token, and others hardly at all."""
        tokens, value_dim = sum(count for count, _ in sequences), value_dim or self.head_dim
        q, k = self.normal(tokens, 2, self.kv_heads, self.head_dim).unbind(1)
        v = self.normal(tokens, self.heads + 1, value_dim)[:, 1:]
        a, b = (2 * self.normal(tokens, 2 * self.heads)).chunk(2, dim=1)
        a_log = torch.linspace(-6, 2, self.heads, dtype=torch.float32, device=self.device)
        state = self.normal(len(sequences) + 1, self.heads, self.head_dim, value_dim).float()
        return q, k, v, a, b, a_log, self.normal(self.heads).float(), *self._recurrent(state, sequences)

    def delta_rows(self, indices: Sequence[int], length: int) -> Arguments:
        q, k, _, *gates = self.delta_rule([(length, length)])[:7]
        return q[: len(indices)], k, *gates, self._ints(indices)

    def fp8(self, *shape: int, block: tuple[int, int] = (128, 128)) -> Fp8Matrix:
        codes = torch.randint(256, shape, generator=self._generator, device="cpu", dtype=torch.uint8)
        codes[codes & 127 == 127] = 0  # NaN
        blocks = (-(-size // side) for size, side in zip(shape[-2:], block))
        return Fp8Matrix(codes.to(self.device), self.normal(*shape[:-2], *blocks).float() / 2048, block)

    def integer(self, bits: int, *shape: int) -> IntegerMatrix:
        (_, words), (_, groups), (_, scales) = IntegerMatrix.layout(bits, shape).values()
        codes, groups_of = (
            torch.randint(256, size, generator=self._generator, device="cpu", dtype=torch.uint8).to(
                self.device
            )
            for size in ((*words[:-1], 4 * words[-1]), groups)
        )
        sizes = self.normal(*scales).float() / 2 ** (bits + 10)
        return IntegerMatrix(codes.view(torch.int32), groups_of, sizes, bits, shape)

    def on_grid(self, arguments: Arguments) -> Arguments:
        """The arguments of a product with an `IntegerMatrix`, with inputs that rounding leaves alone."""
        x = arguments[0].mul_(32).round_().clamp_(-127, 127)
        x[:, :: min(GROUPS.values())] = 127
        return x.div_(32), *arguments[1:]

    def linear_integer(
        self, bits: int, tokens: int, outputs: int, inputs: int, bias: bool = True
    ) -> Arguments:
        x, weight = self.normal(tokens, inputs + 16)[:, :inputs], self.integer(bits, outputs, inputs)
        return self.on_grid((x, weight, self.normal(outputs) if bias else None))

    def grouped_linear(
        self, weight: Tensor | Fp8Matrix | IntegerMatrix, tokens: int, count: int, own_rows: bool
    ) -> Arguments:
        experts, _, inputs = weight.shape
        chosen = torch.rand(tokens, experts, generator=self._generator, device="cpu").topk(count).indices
        x = self.normal(tokens * count if own_rows else tokens, inputs)
        return x, weight, chosen.to(self.device, torch.int32)

    def sum_experts(self, tokens: int, count: int, width: int, shared: bool) -> Arguments:
        rest = (self.normal(tokens, width), self.normal(tokens, 3)[:, 2:]) if shared else (None, None)
        return self.normal(tokens * count, width), self.normal(tokens, count).float().softmax(-1), *rest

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

    def _batch(self, table: Tensor, sequences: Sequence[tuple[int, int]]) -> PagedBatch:
        counts, lengths = zip(*sequences)
        starts = (0, *accumulate(counts))
        decodes = len(list(takewhile(lambda count: count == 1, counts)))
        return PagedBatch(table, self._ints(starts), self._ints(lengths), starts, lengths, decodes)

    def _recurrent(self, state: Tensor, sequences: Sequence[tuple[int, int]]) -> Arguments:
        """The state, with NaN where a sequence must start from zero, then the slots and the batch."""
        slots = torch.randperm(len(state), generator=self._generator, device="cpu")[: len(sequences)].tolist()
        for slot, (count, length) in zip(slots, sequences):
            if count == length:
                state[slot] = torch.nan
        return state, self._ints(slots), self._batch(self._ints([0] * len(slots))[:, None], sequences)

    def _logits(self, rows: int, vocabulary: int) -> Tensor:
        wider = torch.randn(rows, vocabulary + 16, generator=self._generator, device="cpu")
        return (2 * wider).to(self.device, torch.float32).narrow(1, 0, vocabulary)

    def _ints(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)
