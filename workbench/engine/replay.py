"""Replay a CPU's decode steps. Between a small model's kernels, Python takes as long as they do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from workbench.layers.step import Step
from workbench_kernels import PAGE_SIZE, Ops

if TYPE_CHECKING:
    from workbench_kernels.cpu.tape import Tape

# A tape keeps every layer's activations, and a larger batch spends its time in the kernels anyway.
_MOST_SEQUENCES = 8
_PAGES = 16  # a tape serves lengths up to a multiple of this many
# Steps with the same batch size before one is recorded, so that a batch that keeps changing pays nothing.
_WAIT = 2


def why_no_replay(ops: Ops, enforce_eager: bool) -> str | None:
    if enforce_eager:
        return "enforce_eager=True"
    if ops.choices["paged_attention"].backend != "cpu":
        return "it needs the float32 CPU kernels"
    try:
        import_module("workbench_kernels.cpu.tape")  # which watches torch through a private class
    except ImportError as error:
        return f"torch {torch.__version__} lacks what records a step: {error}"
    return None


class DecodeReplay:
    """Holds the tape of one batch size and range of lengths. It gives the same bits as an eager step."""

    def __init__(self) -> None:
        self.failure: str | None = None  # why this model cannot be replayed
        self.drop()

    def serves(self, sequences: int) -> bool:
        return self.failure is None and sequences <= _MOST_SEQUENCES

    def drop(self) -> None:
        """A tape holds the KV cache's addresses, so it must go whenever that moves."""
        self._shape, self._waited = (0, 0), 0
        self._recorded: tuple[Tensor, Step, Tape] | None = None

    def run(self, layers: Callable[[Tensor, Step], Tensor], embeddings: Tensor, step: Step) -> Tensor:
        """A step of one token per sequence, with no taps. The result is valid until the next call."""
        count, width = step.batch.block_table.shape
        if (shape := (count, -(-width // _PAGES) * _PAGES)) != self._shape:
            self.drop()
            self._shape = shape
        if self._recorded is None:
            self._waited += 1
            return (
                layers(embeddings, step) if self._waited <= _WAIT else self._record(layers, embeddings, step)
            )
        held_embeddings, held, tape = self._recorded
        held_embeddings.copy_(embeddings)
        held.angles.cos.copy_(step.angles.cos)
        held.angles.sin.copy_(step.angles.sin)
        held.slots.copy_(step.slots)
        held.batch.context_lens.copy_(step.batch.context_lens)
        held.batch.block_table[:, :width] = step.batch.block_table
        for held_round, each in zip(held.rounds, step.rounds):
            held_round.rows.copy_(each.rows)
        return tape.replay()

    def _record(self, layers: Callable[[Tensor, Step], Tensor], embeddings: Tensor, step: Step) -> Tensor:
        from workbench_kernels.cpu.tape import Tape

        (count, pages), table = self._shape, step.batch.block_table
        batch = replace(
            step.batch,
            block_table=torch.nn.functional.pad(table, (0, pages - table.shape[1])),
            host_context_lens=(pages * PAGE_SIZE,) * count,  # which size attention's launch
        )
        held = replace(step, batch=batch)
        tape = Tape(lambda: layers(embeddings, held))
        self.failure = tape.obstacle
        self._recorded = None if self.failure else (embeddings, held, tape)
        return tape.output
