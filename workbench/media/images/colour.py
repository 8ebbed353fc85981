"""Bring any Pillow image to 8-bit RGB over white."""

import functools
import io
from typing import Any

import numpy as np
from PIL import Image

from workbench.cautions import caution
from workbench.media.images import arrays

WHITE = (255, 255, 255)
_TIFF_BITS_PER_SAMPLE, _TIFF_PHOTOMETRIC, _TIFF_WHITE_IS_ZERO = 258, 262, 0
# The many sRGB profiles in circulation differ by rounding. Applying them would only add noise.
_SRGB_TOLERANCE = 2


def is_deep(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def to_plain_mode(image: Image.Image, name: str) -> Image.Image:
    """In the 8-bit mode that its profile describes: L, RGB or CMYK, or LA or RGBA. It may be `image`."""
    if is_deep(image):
        image = _to_eight_bits(image, name)
    grey = image.mode in ("1", "L", "LA", "La")
    if image.has_transparency_data:
        return _in_mode(image, "LA" if grey else "RGBA")
    return _in_mode(image, "L" if grey else "CMYK" if image.mode == "CMYK" else "RGB")


def to_rgb(image: Image.Image, profile: bytes | None, name: str) -> Image.Image:
    """A picture in a plain mode over white, converted to sRGB if a profile is given. It may be `image`."""
    alpha = image.getchannel("A") if image.mode.endswith("A") else None
    image = _in_mode(image, image.mode.removesuffix("A"))
    transform = _profile_transform(profile, image.mode, name) if profile else None
    image = transform.apply(image) if transform else _in_mode(image, "RGB")
    if alpha is not None:
        canvas = Image.new("RGB", image.size, WHITE)
        canvas.paste(image, mask=alpha)
        return canvas
    image.info.clear()  # a transform attaches the profile of its result
    return image


def changes_colours(profile: bytes | None, mode: str) -> bool:
    """Whether converting by this profile changes a picture of this plain mode."""
    from PIL import ImageCms

    try:
        return bool(profile and _cached_transform(profile, mode.removesuffix("A")))
    except (ImageCms.PyCMSError, OSError, TypeError):
        return False


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _to_eight_bits(image: Image.Image, name: str) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if tags.get(_TIFF_BITS_PER_SAMPLE) == (12,):
        white = arrays.TWELVE_BITS
    elif image.mode == "I" and (image.format == "PPM" or (values.min() >= 0 and 255 < values.max() < 65536)):
        white = arrays.sixteen_bit_white(values, name)
    else:
        white = arrays.white_level(values, name)
    levels = arrays.to_uint8(values, white)
    # Pillow inverts these only up to 8 bits.
    grey = Image.fromarray(255 - levels if tags.get(_TIFF_PHOTOMETRIC) == _TIFF_WHITE_IS_ZERO else levels)
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _profile_transform(profile: bytes, mode: str, name: str) -> Any:
    from PIL import ImageCms

    try:
        return _cached_transform(profile, mode)
    except (ImageCms.PyCMSError, OSError, TypeError):
        caution(f"{name} has an unreadable colour profile, and is read as sRGB.")
        return None


@functools.lru_cache(maxsize=8)
def _cached_transform(profile: bytes, mode: str) -> Any:
    """The transform to sRGB, or None if the profile is sRGB or does not describe this mode."""
    from PIL import ImageCms

    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    # Image.convert keeps the profile of the mode that it left.
    if source.profile.xcolor_space.strip() != {"L": "GRAY"}.get(mode, mode):
        return None
    # Without its one-pixel cache, a transform can be shared between threads.
    transform = ImageCms.buildTransform(
        source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
    )
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    cube = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    probe = Image.fromarray(cube).convert(mode)
    change = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > _SRGB_TOLERANCE else None
