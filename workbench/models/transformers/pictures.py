"""Pictures through the checkpoint's own processor, and back into the inputs of its class."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from workbench.models.transformers import cells
from workbench.models.transformers.traits import Traits
from workbench.prompt import Cells, View, Visual

# What processors call the switch that we call do_image_splitting.
_SPLITTING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_SIZES_KEPT = 64


class PictureReader:
    """A visual's pixels are its tiles where the processor makes tiles, and otherwise the original."""

    def __init__(self, processor: Any, outline: Any, traits: Traits, feature_token: int) -> None:
        """`outline` is the class on the meta device. `feature_token` is the id whose rows the tower fills."""
        self._processor, self._outline, self._traits, self._token = processor, outline, traits, feature_token
        own = processor.image_processor
        self._switch = next((name for name in _SPLITTING if hasattr(own, name)), None)
        self.can_split = self._switch is not None or traits.splits_only_alone
        mean, std = getattr(own, "image_mean", None), getattr(own, "image_std", None)
        normalises = getattr(own, "do_normalize", False) and mean is not None and std is not None
        self._mean, self._std = (
            255 * torch.tensor(values).view(-1, 1, 1)
            for values in ((mean, std) if normalises else (0.0, 1.0))
        )
        self._cells = lru_cache(_SIZES_KEPT)(self._find_cells)

    def options(self, split: bool | None) -> dict[str, Any]:
        """The processor's keywords for a value of do_image_splitting."""
        return {} if split is None or self._switch is None else {self._switch: split}

    def fit(self, image: Image.Image, split: bool | None) -> Visual:
        inputs = self._process(image, split)
        count = int((inputs["input_ids"] == self._token).sum())
        tiles = self._as_tiles(inputs.get("pixel_values"))
        if tiles is None:
            pixels, inputs = np.array(image)[None], {k: v for k, v in inputs.items() if "pixel" not in k}
        else:
            pixels, inputs["pixel_values"] = tiles, inputs["pixel_values"].to("meta")
        found = cells.without_grid(count, image.size)
        if self._traits.grid == "thw":
            merge = self._processor.image_processor.merge_size
            found = cells.on_picture((inputs["image_grid_thw"][0, 1:] // merge).tolist(), image.size)
        elif tiles is not None:
            found = self._cells(image.size, split, count)
        view = View(1, *cells.shape_over(found, image.size), (0, 0, *image.size))
        settings = {} if split is None else {"do_image_splitting": split}
        return Visual("image", pixels, (view,), image.size, settings, image, cells=found, inputs=inputs)

    def inputs_of(self, visual: Visual) -> dict[str, Any]:
        """Made from `visual.pixels`, which an edit may have painted over."""
        assert visual.inputs is not None
        if (layout := visual.inputs.get("pixel_values")) is None:
            return self._process(Image.fromarray(visual.pixels[0]), visual.settings.get("do_image_splitting"))
        levels = torch.tensor(visual.pixels).permute(0, 3, 1, 2).contiguous().float()
        return {**visual.inputs, "pixel_values": ((levels - self._mean) / self._std).view(layout.shape)}

    def _process(self, image: Image.Image, split: bool | None) -> dict[str, Any]:
        """The class's inputs for a prompt of this picture alone."""
        copies = 2 if self._traits.splits_only_alone and split is False else 1
        batch: Mapping[str, Any] = self._processor(
            text=[str(self._processor.image_token) * copies],
            images=[[image] * copies],
            add_special_tokens=False,
            return_tensors="pt",
            **self.options(split),
        )
        inputs = {name: value for name, value in batch.items() if name not in ("labels", "attention_mask")}
        if copies == 2:
            inputs["input_ids"] = inputs["input_ids"].chunk(2, 1)[0]
            inputs |= {name: inputs[name][:1] for name in ("pixel_values", "image_sizes")}
        return inputs

    def _as_tiles(self, values: Tensor | None) -> np.ndarray | None:
        """uint8 [tiles, height, width, 3], if the normalised values are exactly that."""
        if not isinstance(values, Tensor) or values.ndim < 4 or values.shape[-3] != 3:
            return None
        levels = values.flatten(0, -4) * self._std + self._mean
        whole = levels.round().clamp(0, 255)
        if (levels - whole).abs().max() > 1e-3:
            return None
        return whole.to(torch.uint8).permute(0, 2, 3, 1).contiguous().numpy()

    def _find_cells(self, size: tuple[int, int], split: bool | None, count: int) -> Cells:
        tiles = self._as_tiles(self._process(cells.coordinate_picture(size), split)["pixel_values"])
        rects = None if tiles is None else cells.read_rects(tiles, size)
        if rects is None or self._traits.grid is None:
            return cells.without_grid(count, size, rects)
        if self._traits.grid == "packed":
            return cells.packed(rects, count, size, self._outline.base_model)
        return cells.on_tiles(rects, count, size)
