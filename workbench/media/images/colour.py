"""Bring any Pillow image to 8-bit sRGB over white."""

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


def to_srgb(image: Image.Image, name: str) -> Image.Image:
    """Returns `image` itself if there is nothing to do."""
    profile = image.info.get("icc_profile")
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _to_eight_bits(image, name)
    grey = image.mode in ("1", "L", "LA", "La")
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode == "La" else "RGBA")
        alpha = image.getchannel("A")
    mode = "L" if grey else "CMYK" if image.mode == "CMYK" else "RGB"
    image = _in_mode(image, mode)
    transform = _profile_transform(profile, mode, name) if profile else None
    image = transform.apply(image) if transform else _in_mode(image, "RGB")
    if alpha is None:
        return image
    canvas = Image.new("RGB", image.size, WHITE)
    canvas.paste(image, mask=alpha)
    return canvas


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
