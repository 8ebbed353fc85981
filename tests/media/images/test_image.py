"""Pictures from memory: colour profiles, bit depths, arrays."""

import io
import struct
import warnings

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from PIL.ExifTags import Base as Tag

from workbench.errors import InputError
from workbench.media import load_image, load_video, media_kind

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8)
# The red, green and blue primaries in XYZ, adapted to D50, from each space's ICC profile.
SRGB = np.array([[0.43607, 0.22249, 0.01392], [0.38515, 0.71687, 0.09708], [0.14307, 0.06061, 0.71410]])
ADOBE = np.array([[0.60974, 0.31111, 0.01947], [0.20528, 0.62567, 0.06087], [0.14919, 0.06322, 0.74457]])


def saved(image, file_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def profile(gamma, primaries=None):
    """A minimal ICC profile: RGB with primaries, or grey without."""

    def xyz(values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))

    curve = b"curv\0\0\0\0" + struct.pack(">IHxx", 1, round(gamma * 256))
    white = xyz([0.9642, 1, 0.8249])
    tags = {b"wtpt": white}
    if primaries is None:
        tags[b"kTRC"] = curve
    else:
        for letter, primary in zip((b"r", b"g", b"b"), primaries):
            tags |= {letter + b"XYZ": xyz(primary), letter + b"TRC": curve}
    table, data, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, value in tags.items():
        table += name + struct.pack(">II", start + len(data), len(value))
        data += value
    space = b"GRAY" if primaries is None else b"RGB "
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x12s48x",
        start + len(data),
        0x02100000,
        b"mntr",
        space,
        b"XYZ ",
        b"acsp",
        white[8:],
    )
    return header + table + data


def encode_srgb(linear):
    linear = linear.clip(0, 1)
    return 255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize("with_alpha", [False, True])
def test_adobe_rgb_is_converted_once(with_alpha):
    pixels = PIXELS // 4 + 96
    image = Image.fromarray(pixels).convert("RGBA" if with_alpha else "RGB")
    loaded = load_image(saved(image, icc_profile=profile(563 / 256, ADOBE)), colour_profile="convert")
    expected = encode_srgb((pixels / 255) ** (563 / 256) @ ADOBE @ np.linalg.inv(SRGB))
    assert np.abs(pixels - expected).max() > 10
    assert np.abs(np.asarray(loaded) - expected).max() < 1.5
    assert np.array_equal(load_image(loaded, "convert"), loaded)


def test_a_linear_grey_profile_is_applied():
    grey = PIXELS[..., 0] // 2 + 64
    loaded = load_image(saved(Image.fromarray(grey), icc_profile=profile(1)), "convert")
    assert np.abs(np.asarray(loaded) - encode_srgb(grey / 255)[..., None]).max() < 1.5


def test_an_srgb_profile_changes_no_bit():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert np.array_equal(load_image(saved(Image.fromarray(PIXELS), icc_profile=srgb), "convert"), PIXELS)


def test_a_broken_profile_warns():
    with pytest.warns(UserWarning, match="unreadable colour profile"):
        assert np.array_equal(
            load_image(saved(Image.fromarray(PIXELS), icc_profile=b"junk"), "convert"), PIXELS
        )


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "WEBP", "AVIF"])
def test_orientation_in_other_formats(file_format):
    upright = np.zeros((32, 64, 3), np.uint8)
    upright[:16, :32] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(
        Image.fromarray(np.rot90(upright)),
        file_format,
        exif=exif,
        quality=100 if file_format != "TIFF" else None,
    )
    for source in (data, Image.open(io.BytesIO(data)), load_image(data)):
        assert np.abs(np.asarray(load_image(source), int) - upright).mean() < 2


def test_sixteen_bit_grey_with_a_transparent_level():
    deep = Image.fromarray(np.array([[0, 257 * 100]], np.uint16))
    assert np.asarray(load_image(saved(deep, transparency=0)))[0, :, 0].tolist() == [255, 100]


def test_a_dark_sixteen_bit_pgm_stays_dark():
    with pytest.warns(UserWarning, match="nearly blank"):
        assert np.asarray(load_image(b"P5 1 1 65535\n\0\xc8")).tolist() == [[[1, 1, 1]]]


def test_the_result_shares_nothing_with_the_source():
    array, image = PIXELS.copy(), Image.fromarray(PIXELS)
    loaded = load_image(array), load_image(image)
    array[:] = 0
    image.paste(0, (0, 0, 30, 20))
    assert all(np.array_equal(picture, PIXELS) for picture in loaded)


@pytest.mark.parametrize(
    "array",
    [
        PIXELS,
        PIXELS.transpose(2, 0, 1),
        PIXELS / 255,
        PIXELS.astype(np.float32),
        PIXELS.astype(np.int64),
        PIXELS.astype(np.uint16) * 257,
        np.dstack([PIXELS, np.full((20, 30), 255, np.uint8)]),
        torch.tensor(PIXELS).permute(2, 0, 1).div(255).requires_grad_(),
        torch.tensor(PIXELS).bfloat16(),
    ],
)
def test_arrays(array):
    assert np.array_equal(load_image(array), PIXELS)


def test_a_mask_is_black_and_white():
    mask = PIXELS[..., 0] > 127
    assert np.array_equal(np.asarray(load_image(mask))[..., 1], 255 * mask)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros((3, 300, 3), np.uint8), "first or last"),
        (np.zeros((5, 6, 7), np.uint8), "no axis"),
        (PIXELS / 127.5 - 1, "normalisation"),
        (PIXELS / 200, "ambiguous"),
        (np.full((8, 8), np.nan), "ambiguous"),
        (np.zeros((0, 8), np.uint8), "no pixels"),
        (np.zeros((2, 8, 8, 3), np.uint8), "as a video"),
        (Image.new("RGB", (0, 5)), "no pixels"),
        (None, "NoneType"),
        (b"%PDF-1.7", "a PDF"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not a picture or video"),
    ],
)
def test_refusals(source, message):
    with pytest.raises(InputError, match=message):
        load_image(source)


def test_a_closed_pil_image_is_refused():
    with Image.open(io.BytesIO(saved(Image.fromarray(PIXELS)))) as image:
        pass
    with pytest.raises(InputError, match="closed"):
        load_image(image)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "AVIF"])
def test_a_file_cut_anywhere_is_whole_or_refused(file_format):
    data = saved(Image.fromarray(PIXELS), file_format)
    whole = load_image(data)
    for length in range(0, len(data), 37):
        try:
            loaded = load_image(data[:length])
        except InputError:
            continue
        assert np.array_equal(loaded, whole)


def tiff(image, tags):
    """Pillow would write its own values for some tags."""
    data = bytearray(saved(image, "TIFF", tiffinfo=dict.fromkeys(tags, 1)))
    [start] = struct.unpack_from("<I", data, 4)
    for entry in range(start + 2, start + 2 + 12 * data[start], 12):
        if (tag := struct.unpack_from("<H", data, entry)[0]) in tags:
            struct.pack_into("<I", data, entry + 8, tags[tag])
    return bytes(data)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 255), (np.uint16, 65535), (np.float32, 1)])
def test_a_tiff_in_which_zero_is_white(dtype, white):
    stored = (np.array([[0, 51, 255]]) * white / 255).astype(dtype)
    data = tiff(Image.fromarray(stored), {Tag.PhotometricInterpretation: 0})
    for source in data, Image.open(io.BytesIO(data)):
        assert np.asarray(load_image(source))[0, :, 0].tolist() == [255, 204, 0]


@pytest.mark.parametrize("route", ["TIFF", "PNG", "array", "video"])
def test_twelve_bits_stored_in_sixteen_are_scaled_as_sixteen_with_a_warning(route):
    def load(peak):
        levels = np.full((5, 6), peak, np.uint16)
        if route == "video":
            return load_video(np.stack([levels, levels])[..., None]).frames
        return np.asarray(load_image(levels if route == "array" else saved(Image.fromarray(levels), route)))

    with pytest.warns(UserWarning, match="reaches only 4,095 of its 65,535 levels") as warned:
        assert (load(4095) == 16).all()
    assert len(warned) == 1
    with warnings.catch_warnings(action="error"):
        assert (load(0) == 0).all() and (load(257 * 20) == 20).all()


@pytest.mark.parametrize(
    "head", [b"\0\0\0\x18ftypcrx \0\0\0\1", b"FUJIFILMCCD-RAW 0201", b"IIRO\x08\0\0\0", b"IIU\0\x18\0\0\0"]
)
def test_a_cameras_raw_file_is_called_one(head):
    for load in load_image, load_video, media_kind:
        with pytest.raises(InputError, match="camera's raw file"):
            load(head + bytes(2000))


def test_a_raw_files_preview_is_refused_but_a_pyramids_base_is_read():
    preview, base = (tiff(Image.fromarray(PIXELS), {Tag.NewSubfileType: n, Tag.SubIFDs: 8}) for n in (1, 0))
    for source in preview, Image.open(io.BytesIO(preview)):
        with pytest.raises(InputError, match="only a preview"):
            load_image(source)
    assert np.array_equal(load_image(base), PIXELS)
