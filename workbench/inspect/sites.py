"""The shapes of the tensors at each site, and whether a capture of them fits in memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.engine.memory.capacity import free_memory
from workbench.errors import InputError
from workbench.inspect.selection import Selection, plain, select
from workbench.models.family import Family
from workbench.prompt import Visual
from workbench.taps import LAYERLESS_SITES, SITES

# Of the host's free memory. Gathering the rows into one tensor may hold them twice.
_SHARE = 0.45


def check_site(family: Family, site: str) -> None:
    offered = {"embed", "logits", *family.tower_sites}.union(
        *(layer.sites for layer in family.layer_outlines())
    )
    if site not in offered:
        names = ", ".join(name for name in SITES if name in offered)
        raise InputError(f"{family.title} has no site {site!r} here. Its sites are {names}.")


def layers_at(family: Family, site: str, chosen: Selection) -> list[int]:
    check_site(family, site)
    if site in LAYERLESS_SITES:
        if plain(chosen) not in (None, 0):
            raise InputError(f"{site!r} occurs once, so it has no layer {chosen!r}: leave the layer out.")
        return [0]
    if in_tower(site):
        return select("layer", chosen, family.tower_spec.depth)
    having = [index for index, layer in enumerate(family.layer_outlines()) if site in layer.sites]
    layers = select("layer", having if chosen is None and having else chosen, family.spec.layers)
    for layer in set(layers).difference(having):
        raise InputError(f"Layer {layer} has no site {site!r}. The layers that have it are {having}.")
    return layers


def in_tower(site: str) -> bool:
    return site.startswith("vision.")


def rows_in_tower(family: Family, site: str, visual: Visual) -> int:
    if SITES[site][0] == "token":
        return visual.num_tokens
    tower = family.tower_spec
    return -(-len(visual.pixels) // tower.frames) * tower.patches_per_step(visual)


def row_shape(family: Family, site: str, keys: int, layers: Sequence[int] | None = None) -> tuple[int, ...]:
    """The axes after the first, padded to fit all `layers`. `keys` is the length of an attention row."""
    spec, tower = family.spec, family.tower_spec
    outside_layers = {
        "vision.block": (tower.width,),
        "vision.pattern": (tower.heads,),
        "vision.out": (spec.width * (1 + spec.deepstack),),
        "embed": (spec.width,),
        "logits": (spec.vocab_size,),
    }
    if not (shape := outside_layers.get(site, ())):
        sites = [layer.sites for layer in family.layer_outlines()]
        shapes = [sites[layer][site] for layer in layers or range(len(sites)) if site in sites[layer]]
        shape = tuple(map(max, zip(*shapes)))
    return (*shape, keys) if SITES[site][-1] == "key" else shape


def stack_layers(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Where layers differ in the number or size of their heads, the smaller are padded with zeros."""
    whole = tensors[0].new_zeros(len(tensors), *map(max, zip(*(tensor.shape for tensor in tensors))))
    for target, tensor in zip(whole, tensors):
        target[corner(tensor.shape)] = tensor
    return whole.movedim(0, dim)


def corner(shape: Sequence[int]) -> tuple[slice, ...]:
    """Where a tensor of this shape lies in a padded one."""
    return tuple(map(slice, shape))


def heads_by_layer(family: Family, layers: Selection, heads: Selection) -> dict[int, list[int]]:
    """The chosen heads that each chosen layer has. They count among the most that any of those layers has."""
    chosen = select("layers", layers, family.spec.layers)
    outlines = family.layer_outlines()
    counts = {layer: outlines[layer].sites["pattern"][0] for layer in chosen}
    named = select("heads", heads, max(counts.values()))
    found = {layer: [head for head in named if head < count] for layer, count in counts.items()}
    return {layer: own for layer, own in found.items() if own}


def room() -> int:
    """The most bytes that one capture may take."""
    return int(free_memory(torch.device("cpu"))[0] * _SHARE)


def check_fits(what: str, nbytes: int, remedy: str) -> None:
    if nbytes > (limit := room()):
        raise InputError(
            f"{what} would take {format_size(nbytes)}, and there is room for {format_size(limit)}: {remedy}."
        )


def format_size(nbytes: int) -> str:
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"
