"""A grid of signed effects laid over its picture, with its scale."""

import numpy as np
from PIL import Image, ImageDraw

from workbench.viz.canvas import INK, WHITE, font, rgb_copy
from workbench.viz.heat import checked_grid

# No scale of log-probabilities spans less, or an effect of no consequence would look like a finding.
LEAST_NATS = 1.0
_LOWERS, _RAISES = (226, 62, 0), (0, 102, 221)
_OPACITY = 0.8  # at the ends of the scale, so that the picture still shows
_KEY_WIDTH = 11  # in multiples of its text size


def draw_effects(image: Image.Image, effects: np.ndarray) -> Image.Image:
    """The picture in grey, with a cell red where `effects` ([rows, cols], in nats) is below 0 and blue above.

    Cells are flat, since nothing was measured between them.
    """
    values = checked_grid(effects)
    top = max(float(np.abs(values).max()), LEAST_NATS)
    # Grey, so that a red or blue object is not taken for an effect.
    canvas = rgb_copy(image).convert("L").point(lambda level: 64 + level * 3 // 4).convert("RGB")
    _tint(canvas, values / top)

    key = _key(top, max(11, round(min(max(canvas.size), 3 * min(canvas.size)) / 44)))
    key.thumbnail(canvas.size)
    right, bottom = canvas.width - key.width, canvas.height - key.height
    rows, cols = -(-key.height * len(values) // canvas.height), -(-key.width * len(values.T) // canvas.width)
    hidden = {
        (right, bottom): values[-rows:, -cols:],
        (0, bottom): values[-rows:, :cols],
        (right, 0): values[:rows, -cols:],
        (0, 0): values[:rows, :cols],
    }
    canvas.paste(key, min(hidden, key=lambda corner: np.abs(hidden[corner] / top).max().round(1)))
    return canvas


def _tint(canvas: Image.Image, shares: np.ndarray) -> None:
    """`shares` is [rows, cols], from -1 to 1."""
    for color, part in (_LOWERS, -shares), (_RAISES, shares):
        mask = Image.fromarray((255 * _OPACITY * part.clip(0, 1)).round().astype(np.uint8))
        canvas.paste(color, mask=mask.resize(canvas.size, Image.Resampling.NEAREST))


def _key(top: float, size: int) -> Image.Image:
    """A colour bar from -top to top, with text of this size."""
    pad = size // 2
    bar = Image.new("RGB", (_KEY_WIDTH * size - 2 * pad, pad + 2), WHITE)
    _tint(bar, np.linspace(-1, 1, bar.width)[None])
    key = Image.new("RGB", (_KEY_WIDTH * size, bar.height + 2 * pad + size + 2), WHITE)
    key.paste(bar, (pad, pad))
    pen = ImageDraw.Draw(key)
    pen.rectangle((0, 0, key.width - 1, key.height - 1), outline=(190, 194, 200))
    end = f"{top:.3g}" if top < 100 else f"{top:.0f}"
    labels = (pad, f"-{end}", "ls"), (key.width / 2, "0", "ms"), (key.width - pad, f"+{end} nat", "rs")
    for x, text, anchor in labels:
        pen.text((x, key.height - pad), text, INK, font(size), anchor)
    return key
