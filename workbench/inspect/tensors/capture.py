"""Captures declared before a batch runs, kept on the results or streamed to files."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm.auto import tqdm

from workbench.checks import check_int, check_names
from workbench.engine.request import Completion
from workbench.errors import InputError
from workbench.inspect.selection import Selection, is_several, plain, select, select_media
from workbench.inspect.sites import check_fits, in_tower, layers_at, row_shape, rows_in_tower
from workbench.models.family import Family
from workbench.prompt import Prompt
from workbench.runtime.core import Runtime
from workbench.runtime.query import Query
from workbench.runtime.run import Run, prepare_all
from workbench.taps import LAYERLESS_SITES, SITES, Capture

_PARTS = ("all", "prompt", "picture", "answer", "last")
# Captures of the requests in flight stay below this, unless one alone is larger.
_BYTES_IN_FLIGHT = 512 * 2**20
# What an answer with no max_tokens counts as in a size estimate.
_USUAL_ANSWER = 256


@dataclass(frozen=True, eq=False, kw_only=True)
class _Declared(Capture):
    """The tap that a declaration comes to for one prompt."""

    name: str
    order: tuple[int, ...]  # of the layers
    stacked: bool  # whether the tensor has an axis of layers
    out: Path | None
    file: Path | None = None  # where its tensor went, once written


@dataclass(frozen=True)
class CaptureSpec:
    """What `capture` returns: plain data, which makes its tap once the prompt is known."""

    site: str
    layers: int | tuple[int, ...] | slice | None
    tokens: str | tuple[int, ...]
    pool: Literal["mean", "max"] | None
    media: int | None
    name: str
    out: Path | None

    def __call__(self, family: Family, prompt: Prompt) -> list[Capture]:
        layers = layers_at(family, self.site, self.layers)
        media = select_media(prompt, self.media or 0) if in_tower(self.site) else 0
        if in_tower(self.site):
            count = rows_in_tower(family, self.site, prompt.spans[media].visual)
            tokens = np.unique(select("tokens", None if isinstance(self.tokens, str) else self.tokens, count))
        else:
            tokens = self._tokens(family, prompt)
        tap = _Declared(
            site=self.site,
            layers=frozenset(layers),
            tokens=tokens,
            media=media,
            pool=self.pool,
            name=self.name,
            order=tuple(layers),
            stacked=is_several(self.layers) and self.site not in LAYERLESS_SITES,
            out=self.out,
        )
        return [tap]

    def _tokens(self, family: Family, prompt: Prompt) -> np.ndarray:
        if not isinstance(self.tokens, str):
            return np.unique(select("tokens", self.tokens, len(prompt)))
        if self.tokens == "picture":
            chosen = prompt.spans[select_media(prompt, self.media or 0)]
            return np.concatenate([s.indices for s in (prompt.spans if self.media is None else [chosen])])
        end = len(prompt)
        parts = {"all": (0, None), "prompt": (0, end), "answer": (end, None), "last": (end - 1, end)}
        return _indices(family.spec.context)[slice(*parts[self.tokens])]


def capture(
    site: str,
    layers: Selection = None,
    tokens: str | int | Sequence[int] = "all",
    *,
    pool: Literal["mean", "max"] | None = None,
    media: int | None = None,
    name: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> CaptureSpec:
    """Declare a tensor to keep, for `capture=` of `ask`, `chat` or `generate`. See docs/tensors.md.

    Args:
        tokens: "all", "prompt", "picture", "answer", "last" (of the prompt), or indices into the prompt.
        pool: "mean" or "max" over those tokens.
        media: Which picture. By default, all of them for "picture", and the first at a vision site.
        name: The tensor's key in `result.captured`; by default, the site.
        out: A folder. Each request's tensors are written there as it finishes, and not kept in memory.
    """
    check_names("site", [site], SITES)
    check_names("pool", [] if pool is None else [pool], ("mean", "max"))
    chosen: str | tuple[int, ...]
    if isinstance(tokens, str) or tokens is None:
        chosen = "all" if tokens is None else tokens
        check_names(f"tokens at {site!r}:", [chosen], ("all", "picture") if in_tower(site) else _PARTS)
    else:
        listed = plain(tokens) if is_several(tokens) and not isinstance(tokens, slice) else [plain(tokens)]
        chosen = tuple(check_int("tokens", token) for token in listed)
    if media is not None:
        media = check_int("media", media)
        if not in_tower(site) and chosen != "picture":
            raise InputError(f"media={media} has no effect with tokens={tokens!r}: add tokens='picture'.")
    if name is not None and (not isinstance(name, str) or not name or "#" in name or name == "__metadata__"):
        raise InputError(f"name={name!r}: give some text without '#', which marks further samples.")
    if not isinstance(out, str | os.PathLike | None):
        raise InputError(f"out={out!r}: give the path of a folder.")
    given = plain(layers)
    given = tuple(given) if is_several(given) and not isinstance(given, slice | None) else given
    folder = None if out is None else Path(out).expanduser().absolute()
    return CaptureSpec(site, given, chosen, pool, media, name or site, folder)


def declarations(given: object) -> tuple[CaptureSpec, ...]:
    """One declaration or a list of them, checked."""
    listed = tuple(given) if isinstance(given, list | tuple) else (given,)
    for entry in listed:
        if not isinstance(entry, CaptureSpec):
            raise InputError(f"capture={entry!r}: give wb.capture(site, ...), or a list of them.")
    names = [entry.name for entry in listed]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"Two captures are named {name!r}: give one of them another name=.")
    return listed


def with_captures(query: Query, given: object) -> Query:
    """The query, recording what is declared. Only `run_capturing` writes to a declaration's folder."""
    return replace(query, taps=(*query.taps, *declarations(given)))


def captured(run: Run) -> dict[str, Tensor]:
    """A finished run's declared tensors, by name. Those of a second sample end in "#1", and so on."""
    taps = _declared(run)
    tensors = _tensors(run, [tap for tap in taps if tap.file is None])
    for file in {tap.file for tap in taps if tap.file is not None}:
        if not file.is_file():
            raise InputError(
                f"The captures were written to {file}, which is gone: load them from its new place."
            )
        tensors |= load_file(file)
    return tensors


def without_captured(run: Run) -> Run:
    """The run without its tensors, for a caller that has stored them."""
    taps = tuple(tap for tap in run.taps if not isinstance(tap, _Declared))
    return replace(run, taps=taps).answered([replace(done, recordings={}) for done in run.completions])


def check_captures_fit(runs: Sequence[Run]) -> None:
    """Refuse prepared runs whose captures the host could not hold."""
    kept = sum(_nbytes(run, tap) for run in runs for tap in _declared(run) if tap.out is None)
    passing = max((sum(_nbytes(run, tap) for tap in _declared(run) if tap.out) for run in runs), default=0)
    remedy = "choose fewer layers or tokens, lower max_tokens, or give pool='mean'"
    check_fits("The captures of one request", passing, remedy)
    check_fits("The captures", kept + passing, f"{remedy}, or stream them to a folder with out=")


def run_capturing(runtime: Runtime, queries: Sequence[Query], capture: object, progress: bool) -> list[Run]:
    """Answer a batch, with only as many requests in flight as keeps their captures small."""
    runs = prepare_all(runtime, [with_captures(query, capture) for query in queries])
    check_captures_fit(runs)
    first_numbers = {d.out: _open_folder(d.out) for d in declarations(capture) if d.out is not None}
    sizes = [sum(_nbytes(run, tap) for tap in _declared(run)) for run in runs]
    flying: dict[int, list[Future[Completion]]] = {}
    started = 0
    try:
        with tqdm(desc="Generating", total=len(runs), delay=1, disable=not progress) as bar:
            while flying or started < len(runs):
                while started < len(runs) and len(flying) < 2 * runtime.config.max_num_seqs:
                    if flying and sum(sizes[index] for index in (*flying, started)) > _BYTES_IN_FLIGHT:
                        break
                    flying[started] = runtime.engine.submit(runs[started].requests())
                    started += 1
                # Each request's first unfinished sample, or its last if it has none.
                heads = [next((f for f in group if not f.done()), group[-1]) for group in flying.values()]
                wait(heads, return_when=FIRST_COMPLETED)
                for index in [i for i, group in flying.items() if all(future.done() for future in group)]:
                    runs[index] = runs[index].answered([future.result() for future in flying.pop(index)])
                    for folder, first in first_numbers.items():
                        runs[index] = _write(runs[index], folder, first + index)
                    bar.update()
    finally:
        for group in flying.values():
            for future in group:
                future.cancel()
    return runs


@cache
def _indices(count: int) -> np.ndarray:
    """An answer's length is not known beforehand. Every request's "all" or "answer" is a view of this."""
    return np.arange(count)


def _declared(run: Run) -> list[_Declared]:
    return [tap for tap in run.taps if isinstance(tap, _Declared)]


def _keys(run: Run, tap: _Declared, answer: int) -> int:
    if tap.in_vision:
        return rows_in_tower(run.runtime.family, tap.site, run.prompt.spans[tap.media].visual)
    return len(run.prompt) + answer


def _nbytes(run: Run, tap: _Declared) -> int:
    params = run.params
    answer = params.max_tokens or 0
    if run.query.params.max_tokens is None and not params.ignore_eos:
        answer = min(answer, max(params.min_tokens, _USUAL_ANSWER))
    keys = _keys(run, tap, answer)
    rows = 1 if tap.pool else len(tap.rows_among(np.arange(keys)))
    return 4 * params.n * len(tap.order) * rows * math.prod(row_shape(run.runtime.family, tap.site, keys))


def _tensors(run: Run, taps: Sequence[_Declared]) -> dict[str, Tensor]:
    tensors = {}
    for sample, done in enumerate(run.completions):
        for tap in taps:
            values = torch.stack([done.recordings[tap].values[layer] for layer in tap.order])
            if SITES[tap.site][-1] == "key":
                values = F.pad(values, (0, _keys(run, tap, len(done.tokens)) - values.shape[-1]))
            tensors[f"{tap.name}#{sample}" if sample else tap.name] = values if tap.stacked else values[0]
    return tensors


def _open_folder(folder: Path) -> int:
    """The number of the next file, so that a later batch adds to a folder and overwrites nothing."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write captures to {folder}: {error.strerror}. Give another out=.") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write captures to {folder}: it is read-only. Give another out=.")
    numbers = (file.name.partition("-")[0] for file in folder.glob("*.safetensors"))
    return max((int(number) + 1 for number in numbers if number.isdecimal()), default=0)


def _write(run: Run, folder: Path, number: int) -> Run:
    """Move the tensors meant for this folder into one file, which appears only once it is whole."""
    taps = [tap for tap in _declared(run) if tap.out == folder]
    file = folder / f"{number:06d}-{run.id}.safetensors"
    facts = {
        "model": run.runtime.family.checkpoint.name,
        "prompt": run.query.question,
        "text": run.completions[0].text,
    }
    unfinished = file.with_suffix(".partial")
    try:
        save_file(_tensors(run, taps), unfinished, facts)
        unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)
    completions = [
        replace(done, recordings={tap: seen for tap, seen in done.recordings.items() if tap not in taps})
        for done in run.completions
    ]
    moved = tuple(
        replace(tap, file=file) if isinstance(tap, _Declared) and tap in taps else tap for tap in run.taps
    )
    return replace(run, taps=moved).answered(completions)
