"""Several pictures, or the frames of a video, as one."""

import math
from collections.abc import Sequence
from itertools import accumulate

from PIL import Image, ImageDraw

from workbench.errors import InputError
from workbench.viz.canvas import INK, WHITE, font, one_line, rgb_copy

_SHEET_WIDTH = 1600
_MIN_CELL = 160


def contact_sheet(images: Sequence[Image.Image], captions: Sequence[str] = ()) -> Image.Image:
    """The pictures in reading order, each scaled to its column, with its caption below."""
    if not len(images):
        raise InputError("A contact sheet needs pictures, and there are none: give at least one.")
    if isinstance(captions, str) or len(captions) not in (0, len(images)):
        raise InputError(f"captions={captions!r} for {len(images)} pictures: give one for each, or none.")
    pictures = [rgb_copy(image) for image in images]
    columns = len(pictures) if len(pictures) <= 4 else math.ceil(math.sqrt(1.6 * len(pictures)))
    rows = math.ceil(len(pictures) / columns)
    columns = math.ceil(len(pictures) / rows)  # fills the last row as far as it can

    longest = max(max(picture.size) for picture in pictures)
    cell_width = max(_MIN_CELL, min(longest, _SHEET_WIDTH // columns))
    text_size = max(12, min(columns * cell_width // 48, cell_width // 9))
    gap, caption_height = text_size // 2, round(1.5 * text_size) if len(captions) else 0
    pictures = [_fit(picture, cell_width, 1.5 * cell_width) for picture in pictures]
    heights = [max(p.height for p in pictures[row * columns : (row + 1) * columns]) for row in range(rows)]
    ends = list(accumulate(gap + height + caption_height for height in heights))

    sheet = Image.new("RGB", (columns * (cell_width + gap) + gap, ends[-1] + gap), WHITE)
    pen = ImageDraw.Draw(sheet)
    for index, picture in enumerate(pictures):
        row, column = divmod(index, columns)
        middle, bottom = gap + column * (cell_width + gap) + cell_width / 2, ends[row] - caption_height
        sheet.paste(picture, (int(middle - picture.width / 2), bottom - picture.height))
        if caption_height:
            caption = one_line(str(captions[index]), text_size, cell_width)
            pen.text((middle, bottom + 0.9 * text_size), caption, INK, font(text_size), "mm")
    return sheet


def _fit(picture: Image.Image, width: float, height: float) -> Image.Image:
    zoom = min(width / picture.width, height / picture.height)
    size = max(1, round(picture.width * zoom)), max(1, round(picture.height * zoom))
    return picture.resize(size, Image.Resampling.LANCZOS)
