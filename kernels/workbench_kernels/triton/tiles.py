"""Tile sizes for the kernels that multiply matrices, by card.

They were chosen from the compiler's output: at a head size of 128 they spill no register and fit in
the card's shared memory. None has been timed.
"""

from dataclasses import dataclass, replace

import torch

OLDEST_CARD = (7, 5)


@dataclass(frozen=True)
class Tiles:
    keys: int  # keys that attention folds in at a time
    stages: int  # page look-ups take pipeline stages of their own, so it takes five to double-buffer keys
    few_rows: int  # rows of a tile for few queries: attention rows, and a decode unless its group needs more
    prefill_rows: int | None  # None where torch's SDPA takes the prefill kernel's place
    int4_rows: tuple[int, ...]  # a launch takes the first that holds its tokens, or else the last
    int4_inputs: int  # the most inputs that the 4-bit product takes at a time
    int4_outputs: int
    product_rows: tuple[int, ...]  # these three are the same for experts and FP8
    product_inputs: int
    product_outputs: int
    delta_chunks: bool  # a delta net's prefill goes by chunks with tensor cores, and otherwise by token
    one_order: bool = False  # attention and the 4-bit product use one kernel for any number of tokens

    def in_one_order(self) -> "Tiles":
        """For `batch_invariant`. Tiles of another size may compile to instructions that round differently."""
        return replace(
            self, prefill_rows=self.prefill_rows or 16, int4_rows=self.int4_rows[-1:],
            product_rows=self.product_rows[-1:], delta_chunks=False, one_order=True,
        )  # fmt: skip

    def for_head(self, head_dim: int) -> "Tiles":
        """A head of over 128 channels gets fewer rows and keys, to fit the registers and shared memory."""
        if head_dim <= 128:
            return self
        rows = self.prefill_rows and self.prefill_rows // 2
        return replace(self, keys=max(16, self.keys // 2), prefill_rows=rows)


_AMPERE = Tiles(
    keys=32, stages=5, few_rows=16, prefill_rows=128,
    int4_rows=(16, 32, 64), int4_inputs=128, int4_outputs=64,
    product_rows=(16, 64), product_inputs=64, product_outputs=64, delta_chunks=True,
)  # fmt: skip
# Triton leaves a T4's tensor cores unused. So rows of padding cost as much as real ones there, and prefill,
# which arithmetic bounds, is left to torch, which does use them.
_TURING = Tiles(
    keys=32, stages=2, few_rows=4, prefill_rows=None,
    int4_rows=(4, 16), int4_inputs=64, int4_outputs=64,
    product_rows=(4, 16), product_inputs=32, product_outputs=64, delta_chunks=False,
)  # fmt: skip
# True float32 runs on the ordinary cores, from registers.
_FLOAT32 = Tiles(
    keys=16, stages=2, few_rows=16, prefill_rows=32,
    int4_rows=(16,), int4_inputs=32, int4_outputs=32,
    product_rows=(16,), product_inputs=32, product_outputs=32, delta_chunks=False,
)  # fmt: skip
_HALF_PRECISION = {(7, 5): _TURING, (8, 0): _AMPERE, (8, 9): _AMPERE, (9, 0): replace(_AMPERE, keys=64)}


def tiles_for(capability: tuple[int, int], dtype: torch.dtype) -> Tiles:
    """A card that is not listed takes sm_89's tiles: no card after the T4 has less shared memory."""
    return _FLOAT32 if dtype == torch.float32 else _HALF_PRECISION.get(capability, _HALF_PRECISION[8, 9])
