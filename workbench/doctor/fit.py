"""Which models fit this card, by the estimate that `LLM` makes before it loads one."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from workbench.bench.shapes import write_metadata
from workbench.engine.memory.capacity import free_memory
from workbench.engine.memory.estimate import LoadPlan
from workbench.engine.settings import EngineConfig
from workbench.errors import InputError
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.loading.quantization import read_scheme
from workbench.models.registry import family_of
from workbench.viz import html

_GIB = 2**30
_T4_BYTES = int(14.5 * _GIB)
# The benchmark's shapes have these releases' sizes, so their estimates need no network.
_RELEASES = {
    f"qwen2-vl-{size.lower()}{suffix.lower()}": f"Qwen/Qwen2-VL-{size}-Instruct{suffix}"
    for size in ("2B", "7B", "72B")
    for suffix in ("-AWQ", "")
}


@dataclass(frozen=True)
class Estimate:
    model: str
    shape: str | None  # its name in `workbench bench`
    weights: int  # bytes
    need: int  # bytes, with the weights
    fits: bool


@dataclass(frozen=True, repr=False)
class Fit:
    has_card: bool
    card: str  # a sentence about it
    room: int  # the bytes that an engine may take
    estimates: tuple[Estimate, ...]

    @property
    def suggested(self) -> str:
        """The best Qwen2-VL that fits, short of the 72B's long download. With no card, the bundled model."""
        if not self.has_card:
            return "shapes"
        fitting = [e.model for e in self.estimates if e.fits and e.shape and "72b" not in e.shape]
        if not fitting:
            raise InputError(
                f"No Qwen2-VL fits. {self.card} Free the card's memory, or name a smaller model."
            )
        return fitting[-1]

    def __repr__(self) -> str:
        lines = ["{}: {} GiB of weights, needs {} GiB. Fits: {}".format(*row) for row in self._rows()]
        return "\n".join([self.card, *lines])

    def _repr_html_(self) -> str:
        header = ["Model", "Weights, GiB", "Needs, GiB", "Fits"]
        return html.fragment(self.card, html.table(header, self._rows()))

    def _rows(self) -> list[list[str]]:
        return [
            [e.model, f"{e.weights / _GIB:.1f}", f"{e.need / _GIB:.1f}", "yes" if e.fits else "no"]
            for e in self.estimates
        ]


def which_models_fit(*models: str | os.PathLike[str]) -> Fit:
    """Qwen2-VL's sizes and any further `models`, on the first card, or on a T4 if there is none.

    For a further hub name, its config and tokenizer are downloaded, but no weights.
    """
    device, config, has_card = torch.device("cuda", 0), EngineConfig(), torch.cuda.is_available()
    free, total = free_memory(device) if has_card else (_T4_BYTES, _T4_BYTES)
    room = min(free, int(total * config.gpu_memory_utilization))
    name = torch.cuda.get_device_name(device) if has_card else "There is no CUDA card here. Colab's T4"
    card = f"{name} has {total / _GIB:.1f} GiB, of which a model may take {room / _GIB:.1f}."
    if not has_card or torch.cuda.get_device_capability(device) < (8, 0):
        card += " It lacks bfloat16, so models run in float16."

    def estimate(model: str, shape: str | None, checkpoint: Checkpoint) -> Estimate:
        # bfloat16 takes the same room.
        load = LoadPlan(family_of(checkpoint), config, read_scheme(checkpoint), torch.float16, device)
        return Estimate(model, shape, load.need.weights, load.need.total, load.fits(free, total))

    estimates = []
    for shape, release in _RELEASES.items():
        with tempfile.TemporaryDirectory() as folder:
            write_metadata(shape, Path(folder))
            estimates.append(estimate(release, shape, Checkpoint.find(folder)))
    estimates += [estimate(str(model), None, Checkpoint.find(model)) for model in models]
    return Fit(has_card, card, room, tuple(estimates))
