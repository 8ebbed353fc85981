"""What memory a backward pass needs, and keeping it to that."""

import ctypes
import math
import platform
from collections.abc import Sequence

from workbench.engine.memory.capacity import free_memory
from workbench.errors import InputError
from workbench.inspect.gradients.autograd import PANEL_WEIGHTS
from workbench.inspect.gradients.probes import Probe
from workbench.inspect.sites import format_size, rows_in_tower
from workbench.models.transformers.family import TransformersFamily
from workbench.runtime.run import Run
from workbench.taps import Knockout

# Logits are made, and differentiated, this many rows at a time.
LOGIT_ROWS = 32
# A recomputed layer holds about this many tensors for each of its sites: inputs, results and gradients.
_COPIES = 6


def pass_bytes(run: Run, probes: Sequence[Probe], tokens: int) -> int:
    """The inputs of every layer, which are kept, and all of the one layer that is being recomputed."""
    family = run.runtime.family
    spec, tower = family.spec, family.tower_spec
    kept = tokens * spec.width * (2 * spec.layers + 3 * (1 + spec.deepstack))
    widest = max(sum(map(math.prod, layer.sites.values())) for layer in family.layer_outlines())
    if experts := spec.experts:  # whose neurons are no site
        widest += experts.per_token * (experts.width + spec.width) + experts.shared * spec.mlp_width
    # A CPU's fused attention keeps only the mask. A knockout or a class's window keeps the probabilities.
    redone = isinstance(family, TransformersFamily) or any(isinstance(tap, Knockout) for tap in run.taps)
    fused = run.runtime.device.type == "cpu" and not redone
    attention = tokens**2 * (1 if fused else 3 * spec.heads)
    peaks = [_COPIES * tokens * widest + attention, _COPIES * LOGIT_ROWS * spec.vocab_size]
    for media in {probe.media for probe in probes if probe.in_tower and probe.site != "vision.out"}:
        visual = run.prompt.spans[media].visual
        patches = rows_in_tower(family, "vision.block", visual)
        kept += patches * tower.width * (tower.depth + _COPIES) + 2 * visual.pixels.size
        peaks.append(_COPIES * tower.peak_values(visual))
    return 4 * (kept + max(peaks) + _COPIES * PANEL_WEIGHTS)


def release_freed_memory() -> None:
    """The inputs that are kept leave holes in glibc's heap, which over a tower would add up to a gigabyte."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def check_pass_fits(run: Run, probes: Sequence[Probe], tokens: int) -> None:
    device = run.runtime.device
    if (needed := pass_bytes(run, probes, tokens)) > (free := free_memory(device)[0]):
        raise InputError(
            f"A backward pass over {tokens:,} tokens would take about {format_size(needed)}, and {device} "
            f"has {format_size(free)} free: lower max_pixels or nframes, or score an earlier token=."
        )
