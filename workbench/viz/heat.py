"""A grid of weights laid over its picture."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from workbench.checks import check_int, check_number
from workbench.errors import InputError
from workbench.viz.canvas import INK, WHITE, rgb_copy, stroke

# Level, then red, green, blue and opacity.
# The cold end only tints the picture, and the hot end still lets a quarter of it through.
_RAMP = np.array(
    [
        (0.00, 16, 28, 104, 72),
        (0.25, 104, 30, 150, 104),
        (0.50, 222, 62, 80, 148),
        (0.75, 252, 150, 20, 172),
        (1.00, 255, 240, 70, 184),
    ]
)
_COLORS = np.stack([np.interp(np.linspace(0, 1, 256), _RAMP[:, 0], c) for c in _RAMP[:, 1:].T], -1)
# Rows drawn at a time, so that a large picture is held once and not once per layer of the drawing.
_STRIP = 512


def draw_heat(
    image: Image.Image,
    grid: np.ndarray,
    extent: tuple[float, float] | None = None,
    marks: Sequence[tuple[int, int]] = (),
    limits: tuple[float, float] | None = None,
) -> Image.Image:
    """A copy of the picture under a heat map that runs from the lowest cell (dark) to the highest (yellow).

    Args:
        grid: Weights, [rows, cols].
        extent: The width and height, in the picture's pixels from its top left, that the grid covers.
            Give it when the picture was padded.
        marks: The (row, col) of attention sinks. They get a cross, and are left out of the map so that
            they cannot drown the other cells.
        limits: The weights at the two ends of the scale, for maps that share one. Marked cells then keep
            their colour.
    """
    canvas = rgb_copy(image)
    values = checked_grid(grid)
    rows, cols = values.shape
    width, height = canvas.size if extent is None else extent
    cell_width = check_number("the extent's width", width, canvas.width - 0.5) / cols
    cell_height = check_number("the extent's height", height, canvas.height - 0.5) / rows
    sinks = np.zeros(values.shape, bool)
    for row, col in marks:
        sinks[check_int("a mark's row", row, 0, rows - 1), check_int("a mark's column", col, 0, cols - 1)] = (
            True
        )

    levels = Image.fromarray(_levels(values, sinks) if limits is None else _scaled(values, *limits))
    across, down = min(canvas.width / cell_width, cols), min(canvas.height / cell_height, rows)
    for top in range(0, canvas.height, _STRIP):
        bottom = min(top + _STRIP, canvas.height)
        strip = canvas.crop((0, top, canvas.width, bottom))
        visible = (0, down * top / canvas.height, across, down * (bottom / canvas.height))
        overlay = levels.resize(strip.size, Image.Resampling.BICUBIC, visible).convert("L")
        overlay.putpalette(_COLORS.round().astype(np.uint8).tobytes(), "RGBA")
        overlay = overlay.convert("RGBA")
        # Muted, so that a red or yellow object is not taken for heat.
        strip = Image.blend(strip, strip.convert("L").convert("RGB"), 0.4)
        strip.paste(overlay, mask=overlay)
        canvas.paste(strip, (0, top))

    arm = max(2.0, min(0.25 * cell_width, 0.25 * cell_height, max(canvas.size) / 60))
    for row, col in np.argwhere(sinks):
        x, y = (col + 0.5) * cell_width, (row + 0.5) * cell_height
        cross = [((x - arm, y - arm), (x + arm, y + arm)), ((x - arm, y + arm), (x + arm, y - arm))]
        stroke(canvas, cross, arm * 0.8, INK)
        stroke(canvas, cross, arm * 0.4, WHITE)
    return canvas


def checked_grid(grid: np.ndarray) -> np.ndarray:
    values = np.asarray(grid)
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise InputError(
            f"The grid is {values.dtype} {list(values.shape)}: give numbers of shape [rows, cols]. "
            "For a video, pick one frame pair."
        )
    if not np.isfinite(values).all():
        raise InputError("The grid holds NaN or infinity, which have no colour: replace them first.")
    return values.astype(np.float64)


def _scaled(values: np.ndarray, low: float, high: float) -> np.ndarray:
    span = check_number("the upper limit", high, check_number("the lower limit", low)) - low
    return (255 * (values - low) / (span or 1)).clip(0, 255).astype(np.float32)


def _levels(values: np.ndarray, sinks: np.ndarray) -> np.ndarray:
    """float32 in 0..255. Sinks, and a grid with no differences, are 0."""
    rest = values[~sinks]
    levels = np.zeros(values.shape, np.float32)
    if rest.size and np.ptp(rest):
        levels[~sinks] = 255 * (rest - rest.min()) / np.ptp(rest)
    return levels
