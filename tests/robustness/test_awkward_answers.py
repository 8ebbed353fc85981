"""The awkward files and the reported faults, from the file to the answer."""

import base64
import io
import json
import random
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.agreement import GREEDY, stats
from tests.support.awkward.scene import SAMPLE_POINTS
from tests.support.cases import texture, user
from tests.support.scenes import find_task
from workbench import LLM, InputError, iou, samples
from workbench.samples import scenes


def manifest(folder, *expected):
    files = json.loads((folder / "manifest.json").read_text(encoding="utf-8"))["files"]
    return {folder / name: entry for name, entry in files.items() if entry["expect"] in expected}


def seen(result):
    return result._run.prompt.spans[0].visual


def total(result):
    return result.outputs[0].cumulative_logprob


def test_every_readable_file_is_answered_from_the_right_pixels(shapes, awkward):
    readable = manifest(awkward, "ok", "error_or_warning")
    assert len(readable) + len(manifest(awkward, "error")) == 74
    for path, entry in readable.items():
        with warnings.catch_warnings(record=True, action="always") as warned:
            result = shapes.ask(str(path), "What is it?", max_tokens=2)
        assert bool(warned) == (entry["expect"] == "error_or_warning"), path.name
        assert result.tokens, path.name
        visual = seen(result)
        assert visual.kind == entry["kind"], path.name
        assert result.draw().size == (entry["width"], entry["height"]), path.name
        _, rows, cols, _ = visual.pixels.shape
        for (x, y), colour in zip(SAMPLE_POINTS, entry["quadrants"]):
            row, col = y * entry["height"] / visual.extent[1], x * entry["width"] / visual.extent[0]
            shown = visual.pixels[:, int(row * rows), int(col * cols)].astype(int)
            if min(entry["width"], entry["height"]) < 8:
                # Enlarging so few pixels blends the quadrants, but the right one still dominates.
                assert min(entry["quadrants"], key=lambda c: np.abs(shown - c).sum()) == colour, path.name
            else:
                assert np.abs(shown - colour).max() <= entry["tolerance"], path.name


def test_an_unreadable_file_among_good_requests_is_named_before_any_compute(shapes, awkward):
    good = [user({"type": "image", "image": str(awkward / "plain.jpg")}, "What is it?")]
    before = stats(shapes).tokens_computed
    for path, entry in manifest(awkward, "error").items():
        bad = [user({"type": entry["kind"], entry["kind"]: str(path)}, "What is it?")]
        with pytest.raises(InputError, match=f"Request 2 of 3.*{path.name}"):
            shapes.chat([good, bad, good], GREEDY)
    assert stats(shapes).tokens_computed == before
    assert len(shapes.chat(good, GREEDY)[0].tokens) == GREEDY.max_tokens


# What a camera does to the upright picture when it writes each EXIF orientation.
STORED_AS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


@pytest.mark.parametrize("orientation", STORED_AS)
def test_boxes_refer_to_the_upright_picture_by_every_route(shapes, tmp_path, orientation):
    picture, prompt, shape = find_task(4)
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture.transpose(STORED_AS[orientation]).save(path := tmp_path / "turned.jpg", exif=exif, quality=95)
    data = path.read_bytes()
    routes = path, "data:image/jpeg;base64," + base64.b64encode(data).decode(), Image.open(io.BytesIO(data))
    [box] = {shapes.ask(source, prompt).boxes[0].xyxy for source in routes}
    assert iou(box, shape.xyxy(640, 480)) > 0.7


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("size", [{"max_pixels": 36 * 784}, {"resized_width": 168, "resized_height": 224}])
def test_boxes_are_in_original_pixels_after_any_resize_with_or_without_special_tokens(shapes, size, skip):
    picture, prompt, shape = find_task(4, 1200, 900)
    result = shapes.ask(picture, prompt, skip_special_tokens=skip, **size)
    assert ("<|box_start|>" in result.text) != skip
    assert iou(result.boxes[0], shape.xyxy(1200, 900)) > 0.7


def test_a_scroll_at_a_small_budget_keeps_one_cell_a_side(qwen):
    result = qwen.ask(Image.new("RGB", (690, 15420), "red"), "?", max_pixels=16 * 784, max_tokens=1)
    rows, cols = result.attention(0).grid.shape
    assert cols == 1 and 1 < rows <= 16


def test_the_same_indices_under_another_palette_are_another_picture(llm, awkward):
    settings = {"max_tokens": 4, "ignore_eos": True}
    first, warm = (llm.ask(awkward / n, "?", **settings) for n in ("palette.png", "palette_swapped.png"))
    llm.reset_prefix_cache()
    cold = llm.ask(awkward / "palette_swapped.png", "?", **settings)
    assert total(warm) == pytest.approx(total(cold), abs=1e-4)
    assert abs(total(warm) - total(first)) > 1e-2


def test_a_file_that_is_overwritten_is_read_again(shapes, tmp_path):
    for seed in 4, 1:
        picture, prompt, _ = find_task(seed)
        picture.save(path := tmp_path / "same name.png")
        assert shapes.ask(path, prompt).text == shapes.ask(picture, prompt).text


def test_a_short_1080p_clip_fits_by_default_or_is_refused_with_its_cost(qwen_folder, tmp_path):
    path, _ = scenes.random_clip(random.Random(0), 6)
    clip = samples.write_clip(tmp_path / "hd.mp4", [scenes.render([s], 1920, 1080) for s in path], 2)
    with LLM(qwen_folder, device="cpu", max_model_len=512) as small:
        result = small.ask(clip, "What moves?", max_tokens=2, ignore_eos=True)
        assert 256 < len(result.prompt_token_ids) < 512 and len(result.tokens) == 2
        with pytest.raises(InputError, match=r"hd\.mp4 takes [\d,]+ tokens.*Lower max_pixels"):
            small.ask(clip, "What moves?", max_pixels=768 * 784)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        made = function(*args, **kwargs or {})
        for tensor in made if isinstance(made, tuple) else [made]:
            if isinstance(tensor, torch.Tensor):
                self.elements = max(self.elements, tensor.numel())
        return made


def test_vision_memory_grows_linearly_up_to_a_scanned_page(qwen):
    def per_token(width, height):
        visual = qwen._runtime.family.fit_image(texture(width, height), qwen._runtime.prompts.defaults)

        def encode(runner):
            with LargestTensor() as largest:
                runner.model.visual.encode(visual, runner.ops, runner.dtype)
            return largest.elements

        return qwen._runtime.engine.call(encode) / visual.num_tokens

    # One head's full attention matrix would make the page cost 16 times as much per token.
    assert per_token(1700, 2200) < 1.1 * per_token(425, 550)
