"""Where gradients are wanted, and the taps that collect them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from workbench.errors import InputError
from workbench.inspect.gradients.autograd import Watch
from workbench.inspect.sites import in_tower, row_shape, rows_in_tower
from workbench.layers.tapping import Tapper
from workbench.runtime.run import Run
from workbench.taps import Capture, Edit, Tap

PIXELS = "pixels"


@dataclass(frozen=True, eq=False)
class Probe:
    """Some rows of a site, in some layers. At PIXELS, the rows are all of a visual's frames or tiles."""

    site: str
    layers: Sequence[int]  # [0] at a site that occurs once
    rows: np.ndarray  # in any order: indices into prompt + answer, or at a vision site into one visual's rows
    media: int = 0

    @property
    def in_tower(self) -> bool:
        return self.site == PIXELS or in_tower(self.site)

    def shape(self, run: Run) -> tuple[int, ...]:
        family, keys = run.runtime.family, len(run.prompt) + len(run.answer_ids)
        if self.in_tower:
            visual = run.prompt.spans[self.media].visual
            if self.site == PIXELS:
                return 1, *visual.pixels.shape
            keys = rows_in_tower(family, self.site, visual)
        return len(self.layers), len(self.rows), *row_shape(family, self.site, keys, self.layers)


@dataclass(frozen=True, eq=False)
class Probed:
    """What a probe found, as float32 [layers, rows, ...] on the host, after the edits at its site."""

    probe: Probe
    gradients: Tensor
    activations: Tensor | None

    def add(self, into: Tensor, layer: int, indices: np.ndarray, values: Tensor) -> None:
        """`values` has a row for each of the ascending `indices`."""
        own = np.flatnonzero(np.isin(self.probe.rows, indices))
        values = values.cpu()[torch.from_numpy(np.searchsorted(indices, self.probe.rows[own]))]
        # Layers may differ in their numbers of heads, and passes in their numbers of keys.
        common = [slice(min(sizes)) for sizes in zip(into.shape[2:], values.shape[1:])]
        for position in np.flatnonzero(np.array(self.probe.layers) == layer):
            into[position][:, *common].index_add_(0, torch.from_numpy(own), values[:, *common])


class ProbingTapper(Tapper):
    """Carries out a run's edits in one pass over one whole sequence, and watches the probes after them."""

    def __init__(self, edits: Sequence[Tap], found: Sequence[Probed], anchor: Tensor, record: bool) -> None:
        self._anchor = anchor
        self._frames_seen: Counter[int] = Counter()
        self._found = found
        self._reached: set[tuple[Probe, int]] = set()
        self._captures: dict[Capture, Probed] = {}
        watches: list[Tap] = []
        for one in found:
            probe = one.probe
            if probe.site == PIXELS:
                continue
            layers, rows = frozenset(probe.layers), np.unique(probe.rows)
            place = partial(Capture, site=probe.site, layers=layers, media=probe.media)
            if record and one.activations is not None:
                self._captures[place(tokens=rows)] = one
            if probe.site.endswith("pattern"):
                watches.append(place(tokens=rows[:0]))  # records nothing, but has the layer call `mixed`
            else:
                watch = partial(self._watch, one)
                watches.append(
                    Edit(site=probe.site, layers=layers, tokens=rows, media=probe.media, function=watch)
                )
        super().__init__([*edits, *watches, *self._captures])

    def record(self, capture: Capture, layer: int, values: Tensor, indices: np.ndarray) -> None:
        super().record(capture, layer, values.detach(), indices)

    def mixed(
        self,
        site: str,
        layer: int,
        out: Tensor,
        values: Tensor,
        indices: np.ndarray,
        lengths: Sequence[int],
        media: int = 0,
    ) -> Tensor:
        for one in self._at(site, media):
            if layer in one.probe.layers:
                self._reached.add((one.probe, layer))
                receive = partial(_add_pattern, one, layer, values.detach(), indices, lengths)
                out = Watch.apply(out, self._anchor, receive)
        return out

    def pixels(self, clip: Tensor, media: int) -> Tensor:
        """The visual's next frames or tiles, on their way into the tower."""
        frames = np.arange(len(clip)) + self._frames_seen[media]
        self._frames_seen[media] += len(clip)
        for one in self._at(PIXELS, media):
            clip = self._watch(one, clip.float(), 0, frames)
        return clip

    def finish(self) -> None:
        """After the forward pass: raise what an edit raised, and store the activations."""
        if self.error is not None:
            raise InputError(
                f"An edit failed in the pass for gradients ({type(self.error).__name__}: {self.error}). "
                "Its tensor is float32 and tracked by autograd there, so write the hook in torch alone."
            ) from self.error
        recordings = self.recordings()
        for capture, one in self._captures.items():
            assert one.activations is not None
            for layer, values in recordings[capture].values.items():
                one.add(one.activations, layer, recordings[capture].tokens, values)

    def check_reached(self, length: int) -> None:
        """A layer that never offered a site must not pass for one whose gradient there is zero."""
        for probe in (one.probe for one in self._found):
            for layer in probe.layers:
                if (probe, layer) not in self._reached and (probe.in_tower or probe.rows.min() < length):
                    raise InputError(
                        f"Layer {layer} does not compute its output from {probe.site!r}, so there is no "
                        "gradient at that site: choose other layers, or another site."
                    )

    def _at(self, site: str, media: int) -> list[Probed]:
        at_site = (one for one in self._found if one.probe.site == site)
        return [one for one in at_site if one.probe.media == media or not one.probe.in_tower]

    def _watch(self, one: Probed, x: Tensor, layer: int, indices: np.ndarray) -> Tensor:
        self._reached.add((one.probe, layer))
        return Watch.apply(x, self._anchor, partial(one.add, one.gradients, layer, indices))


def _add_pattern(
    one: Probed, layer: int, values: Tensor, indices: np.ndarray, lengths: Sequence[int], gradient: Tensor
) -> None:
    """The output is probabilities @ values, so a probability's gradient is the output's times its value."""
    for segment in np.split(np.arange(len(indices)), np.cumsum(lengths)[:-1]):
        segment = segment[indices[segment].argsort()]
        rows = segment[np.isin(indices[segment], one.probe.rows)]
        grouped = gradient[torch.from_numpy(rows)].unflatten(1, (values.shape[1], -1))
        products = torch.einsum("rkgd,nkd->rkgn", grouped, values[torch.from_numpy(segment)]).flatten(1, 2)
        whole = products.new_zeros(*products.shape[:2], int(indices.max()) + 1)
        whole[..., torch.from_numpy(indices[segment])] = products
        one.add(one.gradients, layer, indices[rows], whole)
