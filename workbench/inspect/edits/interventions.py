"""The edits that `Result.but` takes. See docs/interventions.md."""

import inspect
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from workbench.checks import check_names, check_number
from workbench.errors import InputError
from workbench.grounding import Box
from workbench.inspect.edits.pixels import Fill, read_fill
from workbench.inspect.edits.targets import EditTarget, Where
from workbench.inspect.layout import Layout, token_map
from workbench.inspect.selection import Selection, is_several, layer_or_layers, select_media, snapshot
from workbench.inspect.selector import TokenContext, Tokens
from workbench.inspect.sites import corner, heads_by_layer, in_tower, layers_at, row_shape
from workbench.inspect.tensors.activations import read
from workbench.prompt import Prompt
from workbench.runtime.core import Runtime
from workbench.runtime.run import Run
from workbench.taps import SITES, Edit, Knockout, Tap

RowFunction = Callable[[Tensor, int, np.ndarray], Tensor | None]


class Answered(Protocol):
    """A Result, which lies above this layer."""

    _run: Run


def run_of(result: Answered, name: str) -> Run:
    if not isinstance(run := getattr(result, "_run", None), Run):
        raise InputError(f"{name} is a {type(result).__name__}: give a Result, as llm.ask returns.")
    return run


@dataclass(frozen=True, eq=False, repr=False)
class Intervention:
    call: tuple[str, ...]  # its name, then its arguments apart from the target
    target: EditTarget
    make_taps: Callable[[EditTarget, TokenContext], Iterable[Tap]] | None  # None for an occlusion
    fill: Fill = None
    function: Callable[..., Any] | None = None  # a hook's, which its name alone does not identify
    answer_ids: tuple[int, ...] | None = None  # where of="answer" finds a word, or counts back from

    def taps(self, runtime: Runtime, prompt: Prompt) -> Iterable[Tap]:
        if self.make_taps is not None:
            return self.make_taps(self.target, _context(runtime, prompt, self.answer_ids or ()))
        self.target.visual(prompt)
        return ()

    def __repr__(self) -> str:
        return f"{self.call[0]}({', '.join(filter(None, [*self.call[1:], str(self.target)]))})"


def occlude(
    box: Box | Sequence[float],
    fill: str | Sequence[int] = "mean",
    *,
    media: int | None = None,
    frames: Selection = None,
) -> Intervention:
    """Paint over a box, in pixels of the original. `frames` picks a video's time steps."""
    target = EditTarget.read(box, None, None, media, frames)
    if target.box is None:
        raise InputError(f"occlude({box!r}): give a Box, or (x1, y1, x2, y2) in pixels of the original.")
    colour = read_fill(fill)
    return Intervention(_call("occlude", fill=colour), target, None, colour)


@layer_or_layers
def knockout(
    where: Where = None,
    layers: Selection = None,
    heads: Selection = None,
    *,
    queries: Where = None,
    tokens: Tokens = None,
    of: str | None = None,
    media: int | None = None,
    frames: Selection = None,
) -> Intervention:
    """Hide a region's tokens from attention: from every later token, or only from `queries`."""
    target, readers = (
        EditTarget.read(where, tokens, of, media, frames),
        EditTarget.read(queries, None, None, media),
    )
    if target.is_everything:
        raise InputError("knockout needs something to hide: give a box, 'picture', a word or tokens=.")
    layers, heads = snapshot(layers), snapshot(heads)

    def taps(target: EditTarget, context: TokenContext) -> Iterable[Tap]:
        keys, rows = target.rows(context), readers.rows(context)
        if not len(rows := rows[rows > keys.min()]):
            raise InputError(f"queries={queries!r} come before what is hidden, so they never see it.")
        for own, alike in _alike(heads_by_layer(context.family, layers, heads)).items():
            yield Knockout(layers=frozenset(alike), heads=own, tokens=rows, keys=np.unique(keys))

    return Intervention(_call("knockout", layers=layers, heads=heads, queries=queries), target, taps)


@layer_or_layers
def ablate(
    heads: Selection | Iterable[tuple[int, int]] = None,
    layers: Selection = None,
    *,
    where: Where = None,
    tokens: Tokens = None,
    of: str | None = None,
    media: int | None = None,
    frames: Selection = None,
) -> Intervention:
    """Zero the output of some heads in some layers, or of a list of (layer, head) pairs."""
    chosen, layers = snapshot(heads), snapshot(layers)
    groups = [(layers, chosen)]
    if isinstance(chosen, list) and any(map(is_several, chosen)):
        if layers is not None or not all(
            isinstance(pair, list | tuple) and len(pair) == 2 for pair in chosen
        ):
            raise InputError(f"heads={chosen!r}: give (layer, head) pairs alone, or heads with layers=.")
        groups = [(layer, head) for layer, head in chosen]

    def taps(target: EditTarget, context: TokenContext) -> Iterable[Tap]:
        for layer, head in groups:
            for own, alike in _alike(heads_by_layer(context.family, layer, head)).items():

                def zero(x: Tensor, *_: Any, own: tuple[int, ...] = own) -> Tensor:
                    return x.index_fill(1, torch.tensor(own, device=x.device), 0)

                yield _edit("head_out", alike, target, context, zero)

    return Intervention(
        _call("ablate", heads=chosen, layers=layers), EditTarget.read(where, tokens, of, media, frames), taps
    )


@layer_or_layers
def patch(
    donor: Answered,
    site: str,
    layer: Selection = None,
    where: Where = None,
    *,
    tokens: Tokens = None,
    of: str | None = None,
    media: int | None = None,
    frames: Selection = None,
) -> Intervention:
    """Replace activations by those of another result, at the same tokens. The default is the whole prompt."""
    source, layer = run_of(donor, "The donor"), snapshot(layer)
    target = EditTarget.read(where, tokens, of, media, frames)
    if not in_tower(_editable(site)) and target.is_everything:
        target = EditTarget(name="prompt")

    def taps(target: EditTarget, context: TokenContext) -> Iterable[Tap]:
        mine = target.rows(context, site)
        theirs = target.rows(_context(source.runtime, source.prompt, source.answer_ids), site)
        written = len(source.prompt) + len(source.answer_ids)
        if not in_tower(site) and theirs.max() >= written:
            if target.name is None and not isinstance(target.indices, slice):
                raise InputError(
                    f"The donor has {written} tokens, so no token {theirs.max()}: choose others."
                )
            # An open end stops where the donor's answer does.
            mine, theirs = mine[: (theirs < written).sum()], theirs[theirs < written]
        shapes = [
            [len(rows), *row_shape(family, site, 0)]
            for rows, family in ((theirs, source.runtime.family), (mine, context.family))
        ]
        if shapes[0] != shapes[1] or not len(mine):
            raise InputError(
                f"At {site!r} the donor has {shapes[0]} where this run has {shapes[1]}: use the same model, "
                "and pictures and prompts of one size, or choose tokens that both have."
            )
        layers = layers_at(context.family, site, layer)
        if layers != layers_at(source.runtime.family, site, layer):
            raise InputError("The donor's model has another number of layers: count the layer from 0.")
        patched, order = np.unique(mine, return_index=True)
        values = dict(zip(layers, read(source, site, layers, theirs[order], target.media)))

        def swap(x: Tensor, at: int, indices: np.ndarray) -> Tensor:
            return values[at][torch.from_numpy(np.searchsorted(patched, indices)), *corner(x.shape[1:])]

        yield _edit(site, layer, EditTarget(indices=patched.tolist(), media=target.media), context, swap)

    return Intervention(_call("patch", f"<result {source.id[:6]}>", repr(site), layer=layer), target, taps)


@layer_or_layers
def steer(
    site: str,
    vector: Any,
    layer: Selection = None,
    where: Where = None,
    *,
    scale: float = 1.0,
    tokens: Tokens = None,
    of: str | None = None,
    media: int | None = None,
    frames: Selection = None,
) -> Intervention:
    """Add `scale * vector` to each token's activations."""
    site, layer, scale = _editable(site), snapshot(layer), check_number("scale", scale)
    try:
        direction = torch.as_tensor(vector).detach().to("cpu", torch.float32)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"The vector is a {type(vector).__name__}: give a tensor of numbers.") from None
    if not (step := direction * scale).isfinite().all():
        raise InputError("The vector holds NaN or infinity: give finite numbers.")

    def taps(target: EditTarget, context: TokenContext) -> Iterable[Tap]:
        shape = row_shape(context.family, site, 0, layers_at(context.family, site, layer))
        if step.shape not in (shape, (1, *shape)):
            raise InputError(
                f"The vector is {list(step.shape)}, but a token at {site!r} is {list(shape)}: "
                "take one token's row, or the mean over tokens."
            )
        yield _edit(
            site, layer, target, context, lambda x, *_: x + step.view(shape)[corner(x.shape[1:])].to(x.device)
        )

    # The checksum lets a diff tell two vectors of one length apart.
    name = f"<vector {zlib.crc32(direction.numpy().tobytes()):08x} of length {float(direction.norm()):.3g}>"
    call = _call("steer", repr(site), name, layer=layer, scale=None if scale == 1 else scale)
    return Intervention(call, EditTarget.read(where, tokens, of, media, frames), taps)


@layer_or_layers
def hook(
    site: str,
    fn: Callable[..., Tensor | None],
    layer: Selection = None,
    where: Where = None,
    *,
    tokens: Tokens = None,
    of: str | None = None,
    media: int | None = None,
    frames: Selection = None,
) -> Intervention:
    """Replace activations by `fn(tensor)`, or let it change them in place and return None.

    If `fn` has a parameter named `layer` or `tokens`, it is told the layer or the rows' indices.
    """
    site, layer = _editable(site), snapshot(layer)
    if not callable(fn):
        raise InputError(
            f"fn is a {type(fn).__name__}: give a function, as in wb.hook(site, lambda x: 2 * x)."
        )
    try:
        named = list(inspect.signature(fn).parameters.values())[1:]
    except (TypeError, ValueError):  # torch's own functions have no signature
        named = []
    # A default is the caller's own value, as in `lambda x, layer=layer: ...`.
    wanted = {
        p.name for p in named if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    check_names("parameter of a hook", wanted, ("layer", "tokens"))

    def call(x: Tensor, at: int, indices: np.ndarray) -> Tensor | None:
        known = {"layer": at, "tokens": torch.tensor(indices)}
        return fn(x, **{name: known[name] for name in wanted})

    def taps(target: EditTarget, context: TokenContext) -> Iterable[Tap]:
        yield _edit(site, layer, target, context, call)

    name = getattr(fn, "__name__", type(fn).__name__)
    return Intervention(
        _call("hook", repr(site), name, layer=layer),
        EditTarget.read(where, tokens, of, media, frames),
        taps,
        function=fn,
    )


def _edit(
    site: str, layer: Selection, target: EditTarget, context: TokenContext, function: RowFunction
) -> Edit:
    return Edit(
        site=site,
        layers=frozenset(layers_at(context.family, site, layer)),
        tokens=None if target.is_everything else target.rows(context, site),
        media=select_media(context.prompt, target.media) if in_tower(site) else 0,
        function=function,
    )


def _alike(heads: Mapping[int, list[int]]) -> dict[tuple[int, ...], list[int]]:
    """The layers that have each choice of heads."""
    layers: dict[tuple[int, ...], list[int]] = {}
    for layer, own in heads.items():
        layers.setdefault(tuple(own), []).append(layer)
    return layers


def _context(runtime: Runtime, prompt: Prompt, answer_ids: Sequence[int]) -> TokenContext:
    layout = Layout(prompt, partial(token_map, runtime))
    return TokenContext(runtime.family, prompt, layout, runtime.capacity.context, answer_ids)


def _editable(site: str) -> str:
    if not isinstance(site, str):
        raise InputError(f"The site is a {type(site).__name__}: give its name, such as 'resid_post'.")
    check_names("site", [site], SITES)
    if site.endswith("pattern"):
        raise InputError(f"{site!r} is never stored, so it cannot be edited: use wb.knockout.")
    return site


def _call(name: str, *given: str, **options: object) -> tuple[str, ...]:
    return name, *given, *(f"{key}={value!r}" for key, value in options.items() if value is not None)
