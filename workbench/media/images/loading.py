"""Load one picture."""

import contextlib
import importlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from PIL import ExifTags, Image

from workbench.cautions import caution
from workbench.errors import InputError
from workbench.media.images import arrays, avif, colour
from workbench.media.sources import formats, limits
from workbench.media.sources.files import MediaFile, resolve
from workbench.params import MediaOptions

Adjustment = Literal["orientation", "transparency", "depth", "crop"]

# Pillow has a module PIL.{name}ImagePlugin with a class {name}ImageFile for each format.
_PLUGIN_NAMES = {"WEBP": "WebP", "JPEG2000": "Jpeg2K"}
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow's decoders have no common exception.
_DECODE_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    RuntimeError,
    LookupError,
    TypeError,
    struct.error,
)


@dataclass(frozen=True, eq=False)
class DecodedPicture:
    """An upright 8-bit picture, before the choice of what to do with its colour profile."""

    name: str
    pixels: Image.Image  # L, LA, RGB, RGBA or CMYK, with no metadata that could be applied a second time
    profile: bytes | None = field(repr=False)
    adjustments: frozenset[Adjustment]  # what other loaders may not do to it

    @property
    def profile_matters(self) -> bool:
        return colour.changes_colours(self.profile, self.pixels.mode)

    def rgb(self, colour_profile: str | None = None) -> Image.Image:
        """It may be `pixels` itself."""
        return colour.to_rgb(self.pixels, self.profile if colour_profile == "convert" else None, self.name)


def load_image(source: Any, colour_profile: str | None = "ignore") -> Image.Image:
    """An upright 8-bit RGB picture, fully decoded and not resized, that shares nothing with `source`.

    `source` is a path, an http(s), file or data URL, bytes, a binary file, a PIL image, or a numpy
    or torch array. The format is decided by content. An animation gives its first frame.
    A colour profile is ignored, as in transformers. `colour_profile="convert"` converts by it to sRGB.
    """
    return decode_picture(source).rgb(MediaOptions(colour_profile=colour_profile).colour_profile)


def decode_picture(source: Any) -> DecodedPicture:
    source = resolve(source)
    if isinstance(source, DecodedPicture):
        return source
    if isinstance(source, MediaFile):
        with open_picture(source) as image:
            return decode_frame(image, source.name, stated_crop(source, image))
    if isinstance(source, Image.Image):
        name = str(getattr(source, "filename", "") or f"<PIL image of {source.width}x{source.height}>")
        with _decoding(name):
            return decode_frame(source, name)
    if arrays.is_array(source):
        name = arrays.array_name(source)
        return decode_frame(_from_array(source, name), name)
    raise InputError(
        f"Cannot read a {type(source).__name__} as a picture. "
        "Give a path, a URL, bytes, a binary file, a PIL image or an array."
    )


@contextlib.contextmanager
def open_picture(file: MediaFile) -> Iterator[Image.Image]:
    """The file with only its header read. Decoding errors inside the block become InputErrors."""
    kind, file_format = formats.identify(file.name, file.head())
    if kind == "video":
        raise InputError(f"{file.name} is a video, not a picture. Pass it as a video.")
    with file.open() as stream, _decoding(file.name):
        # Image.open would apply Pillow's process-wide size limit, which is below a phone's 200 megapixels.
        yield _decoder_for(file_format, file.name)(stream, "")


def stated_crop(file: MediaFile, image: Image.Image) -> avif.Crop | None:
    """The crop that is left to apply to the opened file. HEIC's decoder applies its own."""
    if image.format != "AVIF":
        return None
    with file.open() as stream:
        return avif.find_crop(stream.read(), image.size, file.name)


def decode_frame(image: Image.Image, name: str, crop: avif.Crop | None = None) -> DecodedPicture:
    """A copy of the current frame."""
    limits.check_pixels(name, image.size)
    if _is_preview(image):
        raise InputError(
            f"{name} looks like a camera's raw file, of which only a preview can be read. Export it as JPEG."
        )
    image.load()
    turn = _EXIF_TRANSPOSES.get(_orientation(image, name))
    pixels = colour.to_plain_mode(image, name)
    if crop is not None:
        pixels = pixels.crop(crop)
    if turn is not None:
        pixels = pixels.transpose(turn)
    if pixels is image:
        pixels = image.copy()
    pixels.info = {}
    met: dict[Adjustment, bool] = {
        "orientation": turn is not None,
        "transparency": pixels.mode.endswith("A") and pixels.getchannel("A").getextrema() != (255, 255),
        "depth": colour.is_deep(image),
        "crop": crop is not None,
    }
    return DecodedPicture(name, pixels, image.info.get("icc_profile"), frozenset(filter(met.get, met)))


def _is_preview(image: Image.Image) -> bool:
    """DNG, NEF and others are TIFFs that open on a reduced copy, and keep the sensor's data below it."""
    tags = getattr(image, "tag_v2", {})
    return bool(tags.get(ExifTags.Base.NewSubfileType, 0) & 1) and ExifTags.Base.SubIFDs in tags


def _orientation(image: Image.Image, name: str) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except _DECODE_ERRORS:
        caution(f"{name} has unreadable EXIF data, and is taken to be upright.")
        return 1


def _decoder_for(file_format: str, name: str) -> Any:
    if file_format == "HEIF":
        try:
            from pillow_heif import HeifImageFile
        except ImportError:
            raise InputError(f"{name} is a HEIC picture. Run `pip install pillow-heif` to read it.") from None
        return HeifImageFile
    plugin = _PLUGIN_NAMES.get(file_format, file_format.title())
    return getattr(importlib.import_module(f"PIL.{plugin}ImagePlugin"), f"{plugin}ImageFile")


@contextlib.contextmanager
def _decoding(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{name}: {error} Scale it down, or raise PIL.Image.MAX_IMAGE_PIXELS.") from error
    except (*_DECODE_ERRORS, AssertionError, AttributeError) as error:  # those two, for a closed picture
        raise InputError(
            f"{name} cannot be decoded ({error}). If it is damaged, cut short or closed, get it again. "
            "If it opens elsewhere, save it as PNG."
        ) from error


def _from_array(source: Any, name: str) -> Image.Image:
    array = arrays.to_numpy(source)
    if array.ndim not in (2, 3):
        raise InputError(f"{name} is not one picture. Give 2 or 3 axes, or pass it as a video.")
    array = array[..., None] if array.ndim == 2 else arrays.channels_last(array, name)
    limits.check_pixels(name, (array.shape[1], array.shape[0]))
    pixels = arrays.to_uint8(array, arrays.white_level(array, name))
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
