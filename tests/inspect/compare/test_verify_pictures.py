"""`verify` has the reference open the file, and names each deliberate difference."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.media.images.test_profiles_and_crops import cropped_avif
from tests.support.awkward.pictures import oriented, saved
from workbench.media.images import loading

ROCKET = wb.samples.photo("rocket")  # it has an Adobe RGB profile
COCO = Path(__file__).parents[4] / "shared/coco/images"
SMALL = {"max_tokens": 1, "max_pixels": 4 * 28 * 28}
NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 4), dtype=np.uint8)


@pytest.mark.parametrize("opener", [str, Image.open])
def test_a_wide_profile_passes_unless_it_is_converted(shapes, opener):
    result = shapes.ask(opener(ROCKET), "Hi", **SMALL)
    report = result.verify()
    assert report.ok and ("the decoded upright picture" in report.shared) == (opener is not str)
    converted = result.but(colour_profile="convert").verify()
    assert converted.first_divergence == "pixels" and "colour_profile='convert'" in str(converted)


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (oriented(6, "JPEG"), "EXIF orientation"),
        (saved(Image.fromarray(NOISE), "PNG"), "transparency"),
        (saved(Image.fromarray(NOISE[..., 0].astype(np.uint16) * 257), "PNG"), "16 bits"),
        (cropped_avif(NOISE[..., :3], (32, 1, 24, 1, 0, 1, 0, 1)), "a crop"),
    ],
    ids=["orientation", "transparency", "depth", "crop"],
)
def test_a_deliberate_difference_is_named(shapes, data, named):
    report = shapes.ask(data, "Hi", **SMALL).verify()
    assert report.ok and len(report.notes) == 1 and named in report.notes[0]


def test_a_fault_in_our_loader_is_found(shapes, monkeypatch):
    monkeypatch.setitem(loading._EXIF_TRANSPOSES, 3, Image.Transpose.FLIP_LEFT_RIGHT)
    assert shapes.ask(oriented(3, "JPEG"), "Hi", **SMALL).verify().first_divergence == "pixels"


def test_an_occluded_picture_whose_file_has_gone(shapes, tmp_path):
    Image.fromarray(NOISE[..., :3]).save(path := tmp_path / "a.png")
    result = shapes.ask(path, "Hi", max_tokens=1)
    path.unlink()
    report = result.but(wb.occlude((0, 0, 20, 20))).verify()
    assert report.ok and not report.shared


@pytest.mark.skipif(not COCO.is_dir(), reason="the COCO photos are not in ../shared")
def test_real_photos(shapes):
    report = shapes.ask(sorted(COCO.glob("*.jpg")), "Hi", **SMALL).verify()
    assert report.ok and "the decoded upright picture" not in report.shared
