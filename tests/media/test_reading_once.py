"""A call reads each picture once, and a result or a saved run notices when its pixels have changed."""

import json
import pickle
import warnings

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from workbench.media.digest import content_digest
from workbench.sweep.datasets.inputs import Input
from workbench.sweep.storage.folder import Scratch

ROCKET = wb.samples.photo("rocket")  # it has an Adobe RGB profile
SMALL = {"max_tokens": 1, "max_pixels": 4 * 28 * 28}
FRAMES = np.random.default_rng(0).integers(0, 256, (8, 56, 56, 3), dtype=np.uint8)


def pixels(result):
    return result._run.prompt.spans[0].visual.pixels


def chat(llm, pictures, **options):
    talks = [[{"role": "user", "content": [{"type": "image", "image": one}, "Hi"]}] for one in pictures]
    return llm.chat(talks, wb.SamplingParams(max_tokens=1), **options)


def test_one_object_or_path_is_loaded_and_resized_once_in_a_call(shapes, monkeypatch, tmp_path):
    picture, decode, decoded = Image.new("RGB", (56, 56), "red"), wb.load_image, []
    monkeypatch.setattr("workbench.media.load_image", lambda source: decoded.append(source) or decode(source))
    Image.new("RGB", (56, 56), "lime").save(tmp_path / "a.png")
    results = chat(shapes, [one for _ in range(5) for one in (picture, tmp_path / "a.png")])
    assert len(decoded) == len({id(pixels(result)) for result in results}) == 2
    picture.paste("blue", (0, 0, 56, 56))
    results = [*results[:2], *chat(shapes, [picture])]
    assert [pixels(result)[0, 0, 0].tolist() for result in results] == [[255, 0, 0], [0, 255, 0], [0, 0, 255]]


@pytest.mark.parametrize("opener", [str, Image.open])
def test_conversion_by_each_route(shapes, opener):
    expected = pixels(shapes.ask(wb.load_image(ROCKET, "convert"), "Hi", **SMALL))
    plain = shapes.ask(opener(ROCKET), "Hi", **SMALL)
    assert not np.array_equal(pixels(plain), expected) and plain.settings["colour_profile"] == "ignore"
    [chatted] = chat(shapes, [opener(ROCKET)], mm_processor_kwargs={"colour_profile": "convert"})
    cells = shapes.sweep(opener(ROCKET), "Hi", colour_profile=["ignore", "convert"], **SMALL)
    assert np.array_equal(pixels(cells[0]), pixels(plain))
    for result in plain.but(colour_profile="convert"), chatted.but(**SMALL), cells[1]:
        assert np.array_equal(pixels(result), expected) and result.settings["colour_profile"] == "convert"


def test_a_pil_images_profile_reaches_a_worker_and_is_part_of_its_digest():
    sent = pickle.loads(pickle.dumps(Input.of(Image.open(ROCKET), "a", Scratch()).portable()))
    assert np.array_equal(sent.open().source.picture("convert"), wb.load_image(ROCKET, "convert"))
    assert sent.sha256 not in {content_digest(wb.load_image(ROCKET, way)) for way in ("ignore", "convert")}


@pytest.mark.parametrize("route", ["ask", "sweep"])
def test_a_video_that_has_changed_is_not_read_again(shapes, tmp_path, route):
    wb.samples.write_clip(path := tmp_path / "clip.mp4", list(map(Image.fromarray, FRAMES)), fps=2)
    result = shapes.ask(path, "Hi", **SMALL) if route == "ask" else shapes.sweep(path, "Hi", **SMALL)[0]
    assert len(pixels(result.but(nframes=2))) == 2
    wb.samples.write_clip(path, list(map(Image.fromarray, FRAMES[::-1])), fps=2)
    for settings in {"nframes": 4}, {"max_pixels": 28 * 28}:
        with pytest.raises(wb.InputError, match=r"clip\.mp4 has changed since"):
            result.but(**settings)
    assert np.array_equal(pixels(result.but()), pixels(result))


def test_an_array_of_frames_that_has_changed_is_not_read_again(shapes):
    result = shapes.ask(frames := FRAMES.copy(), "Hi", **SMALL)
    frames[3] = 0
    with pytest.raises(wb.InputError, match="The video has changed since"):
        result.but(nframes=4)


@pytest.mark.parametrize("opener", [str, Image.open])
def test_a_resumed_run_says_that_its_pixels_have_changed(shapes, tmp_path, opener):
    def sweep(picture):
        return shapes.sweep([picture, FRAMES[0]], "Hi", out=tmp_path, **SMALL)

    # Release 0.1.0 knew a PIL image by its converted pixels, and saved no colour_profile.
    first = str(ROCKET) if opener is str else wb.load_image(ROCKET, "convert")
    if opener is not str:
        first.filename = str(ROCKET)
    timings = sweep(first)[0].timings
    with warnings.catch_warnings(action="error"):
        sweep(first)
    records = list(map(json.loads, (tmp_path / "cells.jsonl").read_text().splitlines()))
    for record in records:
        del record["answer"]["settings"]["media"][0]["colour_profile"]
    (tmp_path / "cells.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"The pixels of \S*rocket\.jpg have changed"):
            assert sweep(opener(ROCKET))[0].timings == timings
