"""Colour profiles are ignored unless conversion is asked for, and an AVIF's crop is applied."""

import io
import struct

import numpy as np
import pytest
from PIL import Image
from transformers.image_utils import load_image as reference_load

import workbench as wb
from tests.media.images.test_image import ADOBE, PIXELS, profile, saved

WIDE = profile(563 / 256, ADOBE)
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"]


@pytest.mark.parametrize(("mode", "file_format"), [*(("RGB", name) for name in FORMATS), ("L", "JPEG")])
def test_a_profile_is_ignored_as_in_transformers_until_it_is_asked_for(mode, file_format):
    pytest.importorskip("pillow_heif").register_heif_opener()
    data = saved(
        Image.fromarray(PIXELS).convert(mode), file_format, icc_profile=WIDE if mode == "RGB" else profile(1)
    )
    expected = np.asarray(reference_load(Image.open(io.BytesIO(data))), int)
    for source in data, Image.open(io.BytesIO(data)):
        assert np.array_equal(wb.load_image(source), expected)
        assert np.abs(wb.load_image(source, colour_profile="convert") - expected).max() > 10


@pytest.mark.filterwarnings("error")
def test_a_cmyk_profile_is_not_even_read():
    data = saved(Image.fromarray(PIXELS).convert("CMYK"), "JPEG", icc_profile=b"junk")
    assert np.array_equal(wb.load_image(data), reference_load(Image.open(io.BytesIO(data))))


def test_listed_frames_and_animations():
    first, second = Image.fromarray(PIXELS), Image.fromarray(PIXELS[::-1])
    frames = [saved(frame, icc_profile=WIDE) for frame in (first, second)]
    for source in frames, saved(first, icc_profile=WIDE, save_all=True, append_images=[second]):
        assert np.array_equal(wb.load_video(source).frames[0], PIXELS)
        converted = wb.load_video(source, colour_profile="convert").frames[0]
        assert np.array_equal(converted, wb.load_image(frames[0], "convert"))


def test_another_value_is_refused():
    with pytest.raises(wb.InputError, match="colour_profile"):
        wb.load_image(PIXELS, colour_profile="srgb")


def cropped_avif(pixels, clap, orientation=1):
    """Pillow writes no crop. It writes a colour profile as a property, and a crop can take its place."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(
        Image.fromarray(pixels), "AVIF", quality=100, subsampling="4:4:4", icc_profile=bytes(28), exif=exif
    )
    data = bytearray(data.replace(b"colrprof" + bytes(28), b"clap" + struct.pack(">IIIIiIiI", *clap)))
    # A crop has to be marked as essential. The only item's property numbers follow their count.
    properties, table = data[data.index(b"ipco") + 4 :], data.index(b"ipma") + 15
    number = 1
    while properties[4:8] != b"clap":
        properties, number = properties[int.from_bytes(properties[:4]) :], number + 1
    data[data.index(number, table)] |= 0x80
    return bytes(data)


@pytest.mark.parametrize(
    ("orientation", "turn"), [(1, np.asarray), (6, lambda a: np.rot90(a, -1)), (2, np.fliplr)]
)
def test_an_avif_is_cropped_before_it_is_turned(orientation, turn):
    pixels = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)
    loaded = wb.load_image(cropped_avif(pixels, (32, 1, 48, 2, -10, 1, 8, 2), orientation))
    assert np.abs(np.asarray(loaded, int) - turn(pixels[16:40, 6:38])).max() <= 3


@pytest.mark.parametrize("clap", [(32, 1, 24, 1, 17, 1, 0, 1), (32, 0, 24, 1, 0, 1, 0, 1)])
def test_an_impossible_crop_warns(clap):
    with pytest.warns(UserWarning, match="is read whole"):
        assert wb.load_image(cropped_avif(np.zeros((48, 64, 3), np.uint8), clap)).size == (64, 48)
