"""What every drawing starts from: an RGB copy of the picture, smooth strokes and a font that has Chinese."""

import math
from collections.abc import Sequence
from functools import lru_cache

from PIL import Image, ImageDraw, ImageFont

from workbench.errors import InputError
from workbench.grounding.regions import XY
from workbench.samples import data_dir

Color = tuple[int, int, int]
Segment = tuple[XY, XY]
WHITE: Color = (255, 255, 255)
INK: Color = (28, 32, 38)


def rgb_copy(image: Image.Image) -> Image.Image:
    """A copy to draw on, with any transparency laid over white."""
    if not isinstance(image, Image.Image):
        raise InputError(f"Cannot draw on a {type(image).__name__}: give a PIL image, as load_image returns.")
    if not image.width or not image.height:
        raise InputError(f"Cannot draw on a picture of {image.width}x{image.height}: give one with pixels.")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def stroke(canvas: Image.Image, segments: Sequence[Segment], width: float, color: Color) -> None:
    """Draw lines with round ends. PIL does not antialias them, so they are drawn large and shrunk."""
    xs, ys = zip(*(end for segment in segments for end in segment))
    left, top = max(math.floor(min(xs) - width), 0), max(math.floor(min(ys) - width), 0)
    right = min(math.ceil(max(xs) + width), canvas.width)
    bottom = min(math.ceil(max(ys) + width), canvas.height)
    if left >= right or top >= bottom:
        return
    zoom = math.ceil(8 / width)
    mask = Image.new("L", (zoom * (right - left), zoom * (bottom - top)))
    pen = ImageDraw.Draw(mask)
    for segment in segments:
        ends = [(zoom * (x - left) - 0.5, zoom * (y - top) - 0.5) for x, y in segment]
        pen.line(ends, 255, round(zoom * width))
        for end in ends:
            pen.circle(end, (zoom * width - 1) / 2, 255)
    canvas.paste(color, (left, top), mask.reduce(zoom))


@lru_cache(maxsize=16)
def font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(data_dir() / "fonts" / "wqy-microhei.ttc", size)


def one_line(text: str, size: int, width: float) -> str:
    """The text on one line, cut with an ellipsis to fit `width` pixels in the font of this size."""
    whole = "".join(char for char in " ".join(text.split()) if char.isprintable())
    line = whole[:200]  # Measuring is slow, and a model may ramble.
    while line and font(size).getlength(line if line == whole else line + "…") > width:
        line = line[:-1]
    return line if line == whole else line + "…"
