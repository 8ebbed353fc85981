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
from workbench.inspect.edits.donors import DonorReader
from workbench.inspect.edits.heads import RowFunction, heads_at, on_heads, vector_on_heads
from workbench.inspect.edits.pixels import Fill, read_fill
from workbench.inspect.edits.targets import EditTarget, Where
from workbench.inspect.layout import Layout, token_map
from workbench.inspect.selection import Selection, is_several, layer_or_layers, select_media, snapshot
from workbench.inspect.selector import TokenContext, Tokens
from workbench.inspect.sites import corner, heads_by_layer, in_tower, layers_at, row_shape
from workbench.prompt import Prompt
from workbench.runtime.core import Runtime
from workbench.runtime.run import Run
from workbench.taps import SITES, Edit, Knockout, Tap


class Answered(Protocol):
    """A Result, which lies above this layer."""

    _run: Run


def run_of(result: Answered, name: str) -> Run:
    if not isinstance(run := getattr(result, "_run", None), Run):
        raise InputError(f"{name} is a {type(result).__name__}: give a Result, as llm.ask returns.")
    return run


@dataclass(frozen=True, kw_only=True)
class EditContext(TokenContext):
    """What an edit is turned into taps against."""

    runtime: Runtime
    earlier: Sequence[Tap]  # of the edits before this one
    donors: DonorReader


@dataclass(frozen=True, eq=False, repr=False)
class Intervention:
    call: tuple[str, ...]  # its name, then its arguments apart from the target
    target: EditTarget
    make_taps: Callable[[EditTarget, EditContext], Iterable[Tap]] | None  # None for an occlusion
    fill: Fill = None
    function: Callable[..., Any] | None = None  # a hook's, which its name alone does not identify
    answer_ids: tuple[int, ...] | None = None  # where of="answer" finds a word, or counts back from
    donor: Run | None = None
    arguments: tuple[Any, ...] = ()  # in full, where `call` abbreviates them

    def taps(
        self, runtime: Runtime, prompt: Prompt, earlier: Sequence[Tap] = (), donors: DonorReader | None = None
    ) -> list[Tap]:
        if self.make_taps is None:
            self.target.visual(prompt)
            return []
        tokens = vars(token_context(runtime, prompt, self.answer_ids or ()))
        context = EditContext(**tokens, runtime=runtime, earlier=earlier, donors=donors or DonorReader())
        return list(self.make_taps(self.target, context))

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
    return Intervention(written_call("occlude", fill=colour), target, None, colour)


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

    call = written_call("knockout", layers=layers, heads=heads, queries=queries)
    return Intervention(call, target, taps, arguments=(layers, heads, readers))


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

                yield edit_tap("head_out", alike, target, context, zero)

    return Intervention(
        written_call("ablate", heads=chosen, layers=layers),
        EditTarget.read(where, tokens, of, media, frames),
        taps,
    )


@layer_or_layers
def steer(
    site: str,
    vector: Any,
    layer: Selection = None,
    where: Where = None,
    *,
    heads: Selection = None,
    scale: float = 1.0,
    tokens: Tokens = None,
    of: str | None = None,
    media: int | None = None,
    frames: Selection = None,
) -> Intervention:
    """Add `scale * vector` to each token's activations, or with `heads` to those heads alone."""
    site, layer, scale = editable(site, heads), snapshot(layer), check_number("scale", scale)
    heads = snapshot(heads)
    try:
        direction = torch.as_tensor(vector).detach().to("cpu", torch.float32)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"The vector is a {type(vector).__name__}: give a tensor of numbers.") from None
    if not (step := direction * scale).isfinite().all():
        raise InputError("The vector holds NaN or infinity: give finite numbers.")

    def taps(target: EditTarget, context: TokenContext) -> Iterable[Tap]:
        shape = row_shape(context.family, site, 0, layers_at(context.family, site, layer))
        added = step
        if heads is not None:
            added = vector_on_heads(step, shape, heads_at(context.family, site, layer, heads))
        elif step.shape not in (shape, (1, *shape)):
            raise InputError(
                f"The vector is {list(step.shape)}, but a token at {site!r} is {list(shape)}: "
                "take one token's row, or the mean over tokens."
            )
        yield edit_tap(
            site,
            layer,
            target,
            context,
            lambda x, *_: x + added.reshape(shape)[corner(x.shape[1:])].to(x.device),
        )

    # The checksum lets a diff tell two vectors of one length apart.
    name = f"<vector {zlib.crc32(direction.numpy().tobytes()):08x} of length {float(direction.norm()):.3g}>"
    call = written_call(
        "steer", repr(site), name, layer=layer, heads=heads, scale=None if scale == 1 else scale
    )
    target = EditTarget.read(where, tokens, of, media, frames)
    return Intervention(call, target, taps, arguments=(site, layer, heads, step))


@layer_or_layers
def hook(
    site: str,
    fn: Callable[..., Tensor | None],
    layer: Selection = None,
    where: Where = None,
    *,
    heads: Selection = None,
    tokens: Tokens = None,
    of: str | None = None,
    media: int | None = None,
    frames: Selection = None,
) -> Intervention:
    """Replace activations by `fn(tensor)`, or let it change them in place and return None.

    If `fn` has a parameter named `layer` or `tokens`, it is told the layer or the rows' indices.
    With `heads`, it gets only those: [tokens, chosen heads, channels].
    """
    site, layer, heads = editable(site, heads), snapshot(layer), snapshot(heads)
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
        function = call if heads is None else on_heads(call, heads_at(context.family, site, layer, heads))
        yield edit_tap(site, layer, target, context, function)

    name = getattr(fn, "__name__", type(fn).__name__)
    return Intervention(
        written_call("hook", repr(site), name, layer=layer, heads=heads),
        EditTarget.read(where, tokens, of, media, frames),
        taps,
        function=fn,
    )


def edit_tap(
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


def token_context(runtime: Runtime, prompt: Prompt, answer_ids: Sequence[int]) -> TokenContext:
    layout = Layout(prompt, partial(token_map, runtime))
    return TokenContext(runtime.family, prompt, layout, runtime.capacity.context, answer_ids)


def editable(site: str, heads: Selection = None) -> str:
    if not isinstance(site, str):
        raise InputError(f"The site is a {type(site).__name__}: give its name, such as 'resid_post'.")
    check_names("site", [site], SITES)
    if site.endswith("pattern"):
        raise InputError(f"{site!r} is never stored, so it cannot be edited: use wb.knockout.")
    if heads is not None and not SITES[site][1].endswith("head"):
        raise InputError(f"heads={heads!r}, but {site!r} has no heads: use 'head_out', 'q', 'k' or 'v'.")
    return site


def written_call(name: str, *given: str, **options: object) -> tuple[str, ...]:
    return name, *given, *(f"{key}={value!r}" for key, value in options.items() if value is not None)
