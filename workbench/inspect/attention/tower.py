"""Where a patch looked, inside the vision tower."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from workbench.checks import check_int
from workbench.errors import InputError
from workbench.grounding import Box, Point
from workbench.inspect.attention.decoder import Attention
from workbench.inspect.layout import cell_boxes, overlapping
from workbench.inspect.selection import Selection, plain, select, select_media
from workbench.inspect.sites import check_fits, check_site, rows_in_tower
from workbench.inspect.tensors.activations import patch_order, stitch
from workbench.runtime.run import Run
from workbench.taps import Capture

PointOrBox = Point | Box | Sequence[float]


def patch_attention(
    run: Run, where: PointOrBox, layers: Selection, heads: Selection, media: int, frame: int
) -> Attention:
    """The mean row of the patches at a point or in a box. Its keys are the patches, in the tower's order."""
    family, media = run.runtime.family, select_media(run.prompt, media)
    check_site(family, "vision.pattern")
    span, tower = run.prompt.spans[media], family.tower_spec
    blocks, chosen_heads = select("layers", layers, tower.depth), select("heads", heads, tower.heads)
    order = stitch(span.visual, patch_order(run, span.visual))
    steps = order.reshape(-1, *order.shape[-2:])
    step = steps[check_int("frame", frame, -len(steps), len(steps) - 1)]
    given = where.xy if isinstance(where, Point) else plain(where)
    box = (*given, *given) if isinstance(given, list | tuple) and len(given) == 2 else given
    queries = step.ravel()[overlapping(cell_boxes(step.shape, (0, 0, *span.visual.extent)), box)]
    if not len(queries):
        width, height = span.visual.source_size
        raise InputError(
            f"{where!r} is outside the {width}x{height} picture: give (x, y) or a box in its pixels."
        )
    keys = rows_in_tower(family, "vision.pattern", span.visual)
    check_fits("The attention map", 4 * len(blocks) * tower.heads * keys, "choose fewer layers")

    capture = Capture(
        site="vision.pattern", layers=frozenset(blocks), tokens=queries, media=media, pool="mean"
    )
    [replayed] = run.runtime.engine.run([run.replay([capture], read_until=span.start + 1)])
    rows = replayed.recordings[capture].values
    weights = torch.stack([F.pad(rows[b][chosen_heads], (0, keys - rows[b].shape[-1])) for b in blocks])
    grid = weights.mean((0, 1))[torch.from_numpy(np.ascontiguousarray(order))]
    text = "1 patch" if len(queries) == 1 else f"{len(queries)} patches"
    caption = f"Attention of {text} in the vision tower: raw mean"
    return Attention(text, weights, [grid], 1.0, "raw", [], run, [media], range(len(run.answer_ids)), caption)
