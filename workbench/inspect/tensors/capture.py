"""Captures declared before a batch runs, kept on the results or streamed to files."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from workbench.cautions import caution
from workbench.checks import check_int, check_names
from workbench.errors import InputError
from workbench.grounding import Box
from workbench.inspect.layout import Layout
from workbench.inspect.selection import (
    Selection,
    as_list,
    is_several,
    layer_or_layers,
    media_of,
    select_media,
    snapshot,
)
from workbench.inspect.selector import TokenContext, Tokens, TokenSelector
from workbench.inspect.sites import check_fits, in_tower, layers_at, row_shape, rows_in_tower, stack_layers
from workbench.models.family import Family
from workbench.prompt import Prompt
from workbench.runtime.query import Query
from workbench.runtime.run import Run
from workbench.taps import LAYERLESS_SITES, SITES, Capture

# What an answer with no max_tokens counts as in a size estimate.
_USUAL_ANSWER = 256


@dataclass(frozen=True, eq=False, kw_only=True)
class CaptureTap(Capture):
    """A CaptureSpec resolved for one prompt."""

    name: str
    order: tuple[int, ...]  # of the layers
    stacked: bool  # whether the tensor has an axis of layers
    out: Path | None
    file: Path | None = None  # where its tensor went, once written
    # Set if the tokens depend on the answer. The tap then keeps all that may be needed, without pooling.
    deferred: CaptureSpec | None = None


@dataclass(frozen=True)
class CaptureSpec:
    """What `capture` returns: plain data, which makes its tap once the prompt is known."""

    site: str
    layers: int | tuple[int, ...] | slice | None
    selector: TokenSelector
    pool: Literal["mean", "max"] | None
    name: str
    out: Path | None

    @property
    def tokens(self) -> object:
        """As a saved sweep records them."""
        chosen = self.selector
        given = {"box": chosen.box} if chosen.box else chosen.name or chosen.indices or "all"
        return {chosen.of: given} if chosen.of else given

    @property
    def media(self) -> int | None:
        return self.selector.media

    def __call__(self, family: Family, prompt: Prompt) -> list[Capture]:
        layers, selector = layers_at(family, self.site, self.layers), self.selector
        media = select_media(prompt, self.media or 0) if in_tower(self.site) else 0
        if selector.of == "answer" and not in_tower(self.site):
            selector = TokenSelector(name="answer")
        elif selector.box and family.build_tower().has_token_map:  # only the tower knows where its tokens lie
            selector = replace(selector, box=None, name="picture")
        tokens = selector.rows(TokenContext(family, prompt, Layout(prompt), family.spec.context), self.site)
        past_prompt = selector.indices is not None and not in_tower(self.site) and tokens.max() >= len(prompt)
        if past_prompt and isinstance(selector.indices, slice) and (selector.indices.step or 1) < 0:
            tokens = np.arange(tokens.max() + 1)  # its steps count back from an end that is not known yet
        deferred = past_prompt or selector is not self.selector
        tap = CaptureTap(
            site=self.site,
            layers=frozenset(layers),
            tokens=tokens,
            media=media,
            pool=None if deferred else self.pool,
            name=self.name,
            order=tuple(layers),
            stacked=is_several(self.layers) and self.site not in LAYERLESS_SITES,
            out=self.out,
            deferred=self if deferred else None,
        )
        return [tap]


@layer_or_layers
def capture(
    site: str,
    layers: Selection = None,
    tokens: Tokens = "all",
    *,
    of: str | None = None,
    pool: Literal["mean", "max"] | None = None,
    media: int | None = None,
    name: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> CaptureSpec:
    """Declare a tensor to keep, for `capture=` of `ask`, `chat` or `generate`. See docs/tensors.md.

    Args:
        tokens: "all", "prompt", "picture", "answer", "last" (of the prompt), a word, a Box or indices.
        of: "prompt" or "answer": the part that holds the word, or that the indices count in.
        pool: "mean" or "max" over those tokens.
        media: Which picture. By default, all of them for "picture", and the first at a vision site.
        name: The tensor's key in `result.captured`; by default, the site.
        out: A folder. Each request's tensors are written there as it finishes, and not kept in memory.
    """
    check_names("site", [site], SITES)
    check_names("pool", [] if pool is None else [pool], ("mean", "max"))
    if media is not None or isinstance(tokens, Box):
        media = check_int("media", media_of(tokens, media))
    selector = TokenSelector.parse(tokens, of, media)
    if media is not None and not (in_tower(site) or selector.box or selector.name == "picture"):
        raise InputError(f"media={media} has no effect with tokens={tokens!r}: add tokens='picture'.")
    if not isinstance(selector.indices, slice | None):
        selector = replace(selector, indices=tuple(check_int("tokens", n) for n in as_list(selector.indices)))
    if name is not None and (not isinstance(name, str) or not name or "#" in name or name == "__metadata__"):
        raise InputError(f"name={name!r}: give some text without '#', which marks further samples.")
    if not isinstance(out, str | os.PathLike | None):
        raise InputError(f"out={out!r}: give the path of a folder.")
    given = snapshot(layers)
    given = tuple(given) if isinstance(given, list | range) else given
    folder = None if out is None else Path(out).expanduser().absolute()
    return CaptureSpec(site, given, selector, pool, name or site, folder)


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
    taps = capture_taps(run)
    tensors = capture_tensors(run, [tap for tap in taps if tap.file is None])
    for file in {tap.file for tap in taps if tap.file is not None}:
        if not file.is_file():
            raise InputError(
                f"The captures were written to {file}, which is gone: load them from its new place."
            )
        tensors |= load_file(file)
    return tensors


def check_captures_fit(runs: Sequence[Run]) -> None:
    """Refuse prepared runs whose captures the host could not hold, or that name a token past the end."""
    for run in runs:
        most = len(run.prompt) + (run.params.max_tokens or 0)
        longest = TokenContext(run.runtime.family, run.prompt, Layout(run.prompt), most)
        for tap in capture_taps(run):
            if tap.deferred and tap.deferred.selector.indices is not None and not tap.deferred.selector.of:
                tap.deferred.selector.rows(longest, tap.site)
    kept = sum(capture_nbytes(run, tap) for run in runs for tap in capture_taps(run) if tap.out is None)
    passing = max(
        (sum(capture_nbytes(run, tap) for tap in capture_taps(run) if tap.out) for run in runs), default=0
    )
    remedy = "choose fewer layers or tokens, lower max_tokens, or give pool='mean'"
    check_fits("The captures of one request", passing, remedy)
    check_fits("The captures", kept + passing, f"{remedy}, or stream them to a folder with out=")


def capture_taps(run: Run) -> list[CaptureTap]:
    return [tap for tap in run.taps if isinstance(tap, CaptureTap)]


def _keys(run: Run, tap: CaptureTap, answer: int) -> int:
    if tap.in_vision:
        return rows_in_tower(run.runtime.family, tap.site, run.prompt.spans[tap.media].visual)
    return len(run.prompt) + answer


def capture_nbytes(run: Run, tap: CaptureTap) -> int:
    params = run.params
    answer = params.max_tokens or 0
    if run.query.params.max_tokens is None and not params.ignore_eos:
        answer = min(answer, max(params.min_tokens, _USUAL_ANSWER))
    keys = _keys(run, tap, answer)
    rows = 1 if tap.pool else len(tap.rows_among(np.arange(keys)))
    return (
        4
        * params.n
        * len(tap.order)
        * rows
        * math.prod(row_shape(run.runtime.family, tap.site, keys, tap.order))
    )


def capture_tensors(run: Run, taps: Sequence[CaptureTap]) -> dict[str, Tensor]:
    tensors = {}
    for sample, done in enumerate(run.completions):
        for tap in taps:
            name = f"{tap.name}#{sample}" if sample else tap.name
            try:
                values = _recorded(run, sample, tap)
            except InputError as error:
                # One answer that lacks a word must not cost a batch its other results.
                caution(f"The capture {name!r} is left out of this result. {error}")
                continue
            if SITES[tap.site][-1] == "key":
                values = F.pad(values, (0, _keys(run, tap, len(done.tokens)) - values.shape[-1]))
            tensors[name] = values if tap.stacked else values[0]
    return tensors


def _recorded(run: Run, sample: int, tap: CaptureTap) -> Tensor:
    """[layers, ...], after any selecting and pooling that had to wait for the answer."""
    recording, spec = run.completions[sample].recordings[tap], tap.deferred
    if spec is None:
        return stack_layers([recording.values[layer] for layer in tap.order])
    rows = np.unique(spec.selector.rows(TokenContext.after(run, sample, finished=False), tap.site))
    kept = torch.from_numpy(np.searchsorted(recording.tokens, rows))
    values = stack_layers([recording.values[layer][kept] for layer in tap.order])
    return values if spec.pool is None else values.mean(1) if spec.pool == "mean" else values.amax(1)
