"""The class's own way from pixels to embeddings, as the engine's vision tower."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from workbench.layers.tapping import Tapper
from workbench.models.tower import TowerSpec, VisionTower
from workbench.models.transformers.pictures import PictureReader
from workbench.prompt import Visual
from workbench_kernels import Ops


class _ReachedDecoder(Exception):  # it is no error
    pass


def on_device(inputs: Mapping[str, Any], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    return {
        name: value.to(device, dtype if value.is_floating_point() else None)
        if torch.is_tensor(value)
        else value
        for name, value in inputs.items()
    }


class ClassTower(VisionTower):
    """Runs the whole class on one picture's tokens, and stops it where its decoder would begin.

    So whatever the class does between its tower and its decoder is done, and by its own code.
    """

    def __init__(self, spec: TowerSpec, whole: Any, pictures: PictureReader, feature_token: int) -> None:
        super().__init__(spec)
        self.whole, self._pictures, self._token = whole, pictures, feature_token

    def _encode(
        self, visuals: Sequence[Visual], ops: Ops, dtype: torch.dtype, tapper: Tapper | None, media: int
    ) -> list[Tensor]:
        return [
            self._features(on_device(self._pictures.inputs_of(v), self.whole.device, dtype)) for v in visuals
        ]

    def _features(self, inputs: Mapping[str, Any]) -> Tensor:
        embeddings = []

        def stop(decoder: nn.Module, args: Any, options: dict[str, Any]) -> None:
            embeddings.append(options["inputs_embeds"])
            raise _ReachedDecoder

        with (
            self.whole.get_decoder().register_forward_pre_hook(stop, with_kwargs=True),
            suppress(_ReachedDecoder),
        ):
            self.whole(**inputs, use_cache=False)
        return embeddings[0][inputs["input_ids"] == self._token]
