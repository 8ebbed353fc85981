"""An engine in another process, built like the caller's. Nothing here knows of Ray."""

from __future__ import annotations

import os
import socket
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

import torch

from workbench.engine.settings import EngineConfig
from workbench.errors import EngineError
from workbench.inspect.tensors.capture import CaptureSpec
from workbench.models.loading.checkpoint import ADAPTER_FOLDER, Checkpoint
from workbench.runtime.core import Runtime
from workbench.sweep.executors.local import Outcome, answer_all
from workbench.sweep.storage.folder import Record, Scratch
from workbench.sweep.storage.provenance import describe_model, fingerprint
from workbench.sweep.tasks import Task

Card = tuple[str, str]  # a machine's name, and the card's name in CUDA_VISIBLE_DEVICES there
# The caller's names for what a worker knows only by its fingerprint.
_ORIGINS = ("name", "revision", "base_model", "adapter", "adapter_revision", "tokenizer")


class LoadResult(Enum):
    LOADED = auto()
    NEEDS_CHECKPOINT = auto()  # this machine lacks the caller's folder, which `receive` then takes
    CARD_IN_USE = auto()  # by the caller's own engine


def cards_at(indices: Iterable[int]) -> list[Card]:
    """The cards that this process numbers so, under names that other processes share."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [(socket.gethostname(), visible.split(",")[i].strip() if visible else str(i)) for i in indices]


def cards_of(runtime: Runtime) -> list[Card]:
    first = runtime.device.index
    return cards_at(range(first, first + len(runtime.shards))) if runtime.device.type == "cuda" else []


@dataclass(frozen=True)
class WorkerConfig:
    """How to load a model again, and what that must come to."""

    model: Record
    folder: str | None  # None for a model on the hub
    config: EngineConfig
    cards: list[Card]  # the caller's

    @classmethod
    def of(cls, runtime: Runtime) -> WorkerConfig:
        facts, checkpoint = runtime.describe(), runtime.family.checkpoint
        on_hub = checkpoint.revision is not None and (
            checkpoint.parts is None or checkpoint.origins().keys() == {"hf_overrides"}
        )
        config = replace(
            runtime.config,
            dtype=facts["dtype"] if facts["dtype"] == facts["weights"] else "auto",
            device=runtime.device.type,
            revision=checkpoint.revision if on_hub else None,
            adapter=None,  # a gathered folder holds both
            tokenizer=None,
            # The context sizes videos and ends answers, so it must not follow a node's free memory.
            max_model_len=runtime.capacity.context,
        )
        folder = None if on_hub else str(checkpoint.folder.absolute())
        return cls(describe_model(runtime), folder, config, cards_of(runtime))


class Worker:
    def __init__(self, config: WorkerConfig, captures: Sequence[CaptureSpec], threads: int) -> None:
        self._config, self._captures = config, captures
        self._copy: Scratch | None = None
        self._runtime: Runtime | None = None
        self._warnings: list[str] = []
        torch.set_num_threads(threads)
        warnings.showwarning = lambda message, *_, **__: self._warnings.append(str(message))

    def load(self) -> LoadResult:
        config = self._config
        if set(config.cards) & set(cards_at(range(len(config.cards)))):
            return LoadResult.CARD_IN_USE
        folder = config.folder if self._copy is None else str(self._copy.path)
        if folder is not None and self._copy is None and not _holds(Path(folder), config.model):
            return LoadResult.NEEDS_CHECKPOINT
        adapter = Path(folder, ADAPTER_FOLDER) if folder and "adapter" in config.model else None
        self._runtime = Runtime(folder or config.model["name"], replace(config.config, adapter=adapter))
        for name, value in describe_model(self._runtime).items():
            if name not in _ORIGINS and value != config.model[name]:
                raise EngineError(
                    f"A worker's model has {name}={value!r}, not {config.model[name]!r}: "
                    "give every node the same checkpoint and the same vlm-workbench."
                )
        return LoadResult.LOADED

    def receive(self, name: str, piece: bytes) -> None:
        self._copy = self._copy or Scratch()
        (self._copy.path / name).parent.mkdir(exist_ok=True)
        with (self._copy.path / name).open("ab") as file:
            file.write(piece)

    def answer(self, tasks: Sequence[Task]) -> tuple[list[Outcome], list[str]]:
        """The outcomes, and the warnings that the caller has not had yet."""
        assert self._runtime is not None
        outcomes = list(answer_all(self._runtime, tasks, self._captures))
        for outcome in outcomes:
            if outcome.answer is not None:
                origins = {name: value for name, value in self._config.model.items() if name in _ORIGINS}
                outcome.answer["settings"] |= {"model": origins.pop("name"), **origins}
        messages, self._warnings = self._warnings, []
        return outcomes, messages

    def close(self) -> None:
        self._copy = None
        if self._runtime is not None:
            self._runtime.close()


def _holds(folder: Path, model: Record) -> bool:
    return folder.is_dir() and fingerprint(Checkpoint(model["name"], folder)) == model["fingerprint"]
