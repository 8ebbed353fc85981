import json
import random

import av
import numpy as np
import pytest
from PIL import Image

from workbench import samples
from workbench.errors import InputError
from workbench.samples import scenes


def test_a_photo_is_found_with_or_without_its_extension():
    assert samples.photo("rocket") == samples.photo("rocket.jpg")
    with Image.open(samples.photo("chelsea")) as image:
        assert image.size == (451, 300)


@pytest.mark.parametrize("name", ["chelsey", "chelsea.jpg", "../README.md", "", None])
def test_an_unknown_photo_is_refused_with_the_valid_names(name):
    with pytest.raises(InputError, match="Valid: astronaut, chelsea"):
        samples.photo(name)


def test_every_photo_has_its_credit():
    credits = (samples.data_dir() / "README.md").read_text()
    assert [file.name for file in (samples.data_dir() / "photos").iterdir() if file.name not in credits] == []


def test_the_shapes_model_is_a_qwen2_vl_folder():
    folder = samples.shapes_model()
    assert json.loads((folder / "config.json").read_text())["model_type"] == "qwen2_vl"
    assert (folder / "model.safetensors").is_file()


@pytest.mark.parametrize("seed", range(5))
def test_a_shape_fills_the_box_that_it_claims(seed):
    shapes = scenes.random_scene(random.Random(seed))
    pixels = np.asarray(scenes.render(shapes, 400, 300))
    for shape in shapes:
        ys, xs = np.nonzero((pixels == scenes.COLORS[shape.color]).all(-1))
        assert (xs.min(), ys.min(), xs.max(), ys.max()) == pytest.approx(shape.xyxy(400, 300), abs=1)


@pytest.mark.parametrize("seed", range(8))
def test_a_clip_moves_the_way_it_says_and_stays_in_view(seed):
    path, move = scenes.random_clip(random.Random(seed), 6)
    boxes = np.array([shape.box for shape in path])
    assert tuple(np.sign(boxes[-1, :2] - boxes[0, :2])) == scenes.MOVES[move]
    assert ((boxes > 0) & (boxes < 1)).all()


def test_an_unknown_kind_of_shape_is_refused():
    with pytest.raises(InputError, match="hexagon"):
        scenes.Shape("red", "hexagon", (0, 0, 1, 1))


@pytest.mark.parametrize(("size", "fps"), [((96, 64), 2), ((75, 41), 29.97)])
def test_a_written_clip_reads_back(tmp_path, size, fps):
    path, _ = scenes.random_clip(random.Random(0), 5)
    frames = [scenes.render([shape], *size) for shape in path]
    with av.open(samples.write_clip(tmp_path / "clip.mp4", frames, fps)) as container:
        assert container.streams.video[0].codec_context.name == "h264"
        decoded = list(container.decode(video=0))
    assert [frame.time for frame in decoded] == pytest.approx(np.arange(5) / fps)
    written = np.stack(frames).astype(float)
    for index, frame in enumerate(decoded):
        errors = np.abs(written - frame.to_ndarray(format="rgb24")).mean((1, 2, 3))
        assert errors.argmin() == index
        assert errors[index] < 4


@pytest.mark.parametrize(
    ("frames", "fps", "message"),
    [
        ([], 2, "at least one"),
        ([np.zeros((8, 8, 3))], 2, "float64"),
        ([Image.new("RGB", (8, 8)), Image.new("RGB", (8, 10))], 2, "Frame 1"),
        ([Image.new("RGB", (8, 8))], 0, "fps=0"),
    ],
)
def test_a_refused_clip_leaves_the_old_file(tmp_path, frames, fps, message):
    target = tmp_path / "clip.mp4"
    target.write_bytes(b"old")
    with pytest.raises(InputError, match=message):
        samples.write_clip(target, frames, fps)
    assert target.read_bytes() == b"old"
