"""What differs between transformers' models: how to call the processor, and where the modules are."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from workbench.prompt import Visual


@dataclass(frozen=True)
class ProcessedMedia:
    """A picture or video as the processor left it. A step is a tile, a frame or a pair of frames."""

    pixels: Tensor  # float32 [steps, ...], normalised
    grid: tuple[int, int]  # patches down and across in a step


class QwenAdapter:
    decoder = "language_model"
    blocks = "visual.blocks"
    marker = r"<\|(?:image|video)_pad\|>(?:<\|vision_end\|>)?"
    multi_axis = True
    has_video = True
    ends_in_text = False  # whether a placeholder's expansion can merge with the text after it

    def __init__(self, *, windowed: bool = False, video_since: str | None = None) -> None:
        self.windowed = windowed
        self.video_since = video_since  # older releases of transformers give a video wrong positions

    def backend(self) -> str:
        """qwen-vl-utils resizes with Pillow, and so do we. torchvision differs from it by a few levels."""
        return "pil"

    def is_thin(self, visual: Visual) -> bool:
        """Whether a side is under half a cell, or was padded. There qwen-vl-utils and transformers part."""
        cell = visual.pixels.shape[1] // visual.views[0].rows
        return min(visual.source_size) <= cell / 2 or visual.extent != visual.source_size

    def process(self, processor: Any, text: str, visual: Visual, resized: bool) -> Any:
        """The processor's batch. `resized` says that the caller set a size, so its own limits do not hold."""
        options: dict[str, Any] = {"text": [text], "add_special_tokens": False, "return_tensors": "pt"}
        if visual.picture is None:
            assert visual.timestamps is not None and visual.fps is not None
            # At one frame a second, a frame's index is its time.
            seconds = len(visual.pixels) / visual.fps
            metadata = {"fps": 1.0, "frames_indices": list(visual.timestamps), "total_num_frames": seconds}
            options |= {"video_metadata": [metadata], "do_resize": False, "do_sample_frames": False}
            if hasattr(processor.video_processor, "cap_pixels_per_frame"):
                options["cap_pixels_per_frame"] = False  # or it warns of a resize that it does not do
            return processor(videos=[torch.tensor(visual.pixels).permute(0, 3, 1, 2)], **options)
        picture, settings = visual.original, visual.settings
        assert picture is not None
        if visual.extent != picture.size:
            canvas = Image.new("RGB", (int(visual.extent[0]), int(visual.extent[1])), "white")
            canvas.paste(picture)
            picture = canvas
        if "resized_width" in settings or self.is_thin(visual):
            size = visual.pixels.shape[2], visual.pixels.shape[1]
            return processor(
                images=[picture.resize(size, Image.Resampling.BICUBIC)], do_resize=False, **options
            )
        if resized:
            low, high = max(settings["min_pixels"], 1), settings["max_pixels"]
            options["size"] = {"shortest_edge": low, "longest_edge": high}
        return processor(images=[picture], **options)

    def seen(self, batch: Any, config: Any) -> ProcessedMedia:
        video = "video_grid_thw" in batch
        steps, rows, cols = batch["video_grid_thw" if video else "image_grid_thw"][0].tolist()
        pixels = batch["pixel_values_videos" if video else "pixel_values"]
        return ProcessedMedia(pixels.unflatten(0, (steps, -1)), (rows, cols))

    def frames(self, seen: ProcessedMedia, config: Any) -> Tensor:
        """[frames, height, width, 3]. A still picture fills every time slot."""
        vision, (rows, cols) = config.vision_config, seen.grid
        merge, patch, slots = vision.spatial_merge_size, vision.patch_size, vision.temporal_patch_size
        x = seen.pixels.reshape(-1, rows // merge, cols // merge, merge, merge, 3, slots, patch, patch)
        return x.permute(0, 6, 1, 3, 7, 2, 4, 8, 5).reshape(-1, rows * patch, cols * patch, 3)

    def block_order(self, model: Any, seen: ProcessedMedia) -> Tensor | slice:
        """For each row of the reference's blocks, which of ours it is."""
        if not self.windowed:
            return slice(None)
        from transformers.vision_utils import get_vision_window_index

        tower, merge = model.visual, model.visual.spatial_merge_size
        tokens, _ = get_vision_window_index(_grid_thw(seen), merge, tower.window_size, tower.patch_size)
        return (tokens[:, None] * merge**2 + torch.arange(merge**2)).flatten()

    def encode(self, model: Any, seen: ProcessedMedia) -> Tensor:
        """[tokens, (1 + DeepStack levels) * width], as at our `vision.out`."""
        output = model.visual(seen.pixels.flatten(0, 1), grid_thw=_grid_thw(seen))
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], -1)

    def merged_blocks(self, model: Any) -> list[int]:
        """The blocks whose output `merge` takes."""
        return [len(model.visual.blocks) - 1, *getattr(model.visual, "deepstack_visual_indexes", ())]

    def merge(self, model: Any, outputs: list[Tensor], seen: ProcessedMedia) -> Tensor:
        mergers = [model.visual.merger, *getattr(model.visual, "deepstack_merger_list", ())]
        return torch.cat([merger(rows) for merger, rows in zip(mergers, outputs)], -1)


class Idefics3Adapter:
    decoder = "text_model"
    blocks = "vision_model.encoder.layers"
    marker = "<image>"
    multi_axis = False
    has_video = False
    ends_in_text = False
    video_since = None

    def backend(self) -> str:
        from workbench.models.idefics3.tiles import resampler

        return "torchvision" if resampler() == "torch" else "pil"

    def is_thin(self, visual: Visual) -> bool:
        return False

    def process(self, processor: Any, text: str, visual: Visual, resized: bool) -> Any:
        options: dict[str, Any] = {"add_special_tokens": False, "return_tensors": "pt"}
        if visual.picture is None:  # the model knows no video, so each frame is a picture
            frames = [Image.fromarray(frame) for frame in visual.pixels]
            text += self.marker * (len(frames) - 1)
            return processor(
                text=[text], images=[frames], do_image_splitting=False, do_resize=False, **options
            )
        if resized:
            tile, edge = visual.pixels.shape[1], processor.image_processor.size["longest_edge"]
            options["do_image_splitting"] = split = len(visual.views) > 1
            if split:  # a budget moves the long edge by whole tiles
                options["size"] = {
                    "longest_edge": edge + (max(visual.tiling) - math.ceil(edge / tile)) * tile
                }
        return processor(text=[text], images=[[visual.original]], **options)

    def seen(self, batch: Any, config: Any) -> ProcessedMedia:
        pixels, patch = batch["pixel_values"][0], config.vision_config.patch_size
        return ProcessedMedia(pixels, (pixels.shape[2] // patch, pixels.shape[3] // patch))

    def frames(self, seen: ProcessedMedia, config: Any) -> Tensor:
        return seen.pixels.permute(0, 2, 3, 1)

    def block_order(self, model: Any, seen: ProcessedMedia) -> Tensor | slice:
        return slice(None)

    def encode(self, model: Any, seen: ProcessedMedia) -> Tensor:
        return model.connector(model.vision_model(seen.pixels).last_hidden_state).flatten(0, 1)

    def merged_blocks(self, model: Any) -> list[int]:
        return [len(model.vision_model.encoder.layers) - 1]

    def merge(self, model: Any, outputs: list[Tensor], seen: ProcessedMedia) -> Tensor:
        tiles = outputs[0].unflatten(0, (len(seen.pixels), -1))
        return model.connector(model.vision_model.post_layernorm(tiles)).flatten(0, 1)


class SmolVLM2Adapter(Idefics3Adapter):
    marker = "<image>|<video>"
    has_video = True
    ends_in_text = True

    def process(self, processor: Any, text: str, visual: Visual, resized: bool) -> Any:
        if visual.timestamps is None:
            return super().process(processor, text, visual, resized)
        # At one frame a second, a frame's index is its time.
        seconds = visual.settings["duration"]
        metadata = {"fps": 1.0, "frames_indices": list(visual.timestamps), "duration": seconds}
        return processor(
            text=[text.replace("<image>", "<video>")],
            videos=[torch.tensor(visual.pixels).permute(0, 3, 1, 2)],
            video_metadata=[metadata | {"total_num_frames": seconds}],
            do_resize=False,
            do_sample_frames=False,
            add_special_tokens=False,
            return_tensors="pt",
        )


Adapter = QwenAdapter | Idefics3Adapter

ADAPTERS: dict[str, Adapter] = {
    "qwen2_vl": QwenAdapter(video_since="5.27"),
    "qwen2_5_vl": QwenAdapter(windowed=True, video_since="5.27"),
    "qwen3_vl": QwenAdapter(),
    "qwen3_vl_moe": QwenAdapter(),
    "qwen3_5": QwenAdapter(),
    "qwen3_5_moe": QwenAdapter(),
    "idefics3": Idefics3Adapter(),
    "smolvlm": SmolVLM2Adapter(),
}


def _grid_thw(seen: ProcessedMedia) -> Tensor:
    return torch.tensor([[len(seen.pixels), *seen.grid]])
