"""A request's pictures as transformers opens them, and where we differ from it on purpose."""

from dataclasses import dataclass, replace

from PIL import Image, ImageOps

from workbench.inspect.edits.pixels import Painted
from workbench.media.images.loading import Adjustment, decode_picture, open_picture
from workbench.media.sources.files import MediaFile
from workbench.prompt import Visual
from workbench.runtime.run import Run

_DELIBERATE: dict[Adjustment, str] = {
    "orientation": "has an EXIF orientation, so both sides have it upright. qwen-vl-utils would not turn it.",
    "transparency": "has transparency, so both sides have it over white. Left to itself, transformers' "
    "load_image would show the colours under it.",
    "depth": "has 16 bits or more, which we scale to 8. Left to itself, transformers would clip it at 255.",
    "crop": "has a crop, which we apply. Left to itself, transformers would read the whole picture.",
}
_CONVERTED = "was converted by its colour profile, which transformers ignores: omit colour_profile='convert'."


@dataclass(frozen=True)
class Opened:
    visual: Visual  # ours, but with the reference's reading as its original
    shared: bool  # whether the reference had to start from our decoding
    notes: list[str]


def open_visual(run: Run, index: int) -> Opened:
    visual = run.prompt.spans[index].visual
    if visual.kind == "video":
        return Opened(visual, False, [])
    source = next(item.source for item in run.query.media if item.source.has_fitted(visual))
    clean = source.clean if isinstance(source, Painted) else source
    kept = clean.kept()
    decoded = decode_picture(kept)
    notes = [note for adjustment, note in _DELIBERATE.items() if adjustment in decoded.adjustments]
    if visual.settings["colour_profile"] == "convert" and decoded.profile_matters:
        notes.append(_CONVERTED)
    if isinstance(kept, MediaFile) and not decoded.adjustments & {"depth", "crop"}:
        with open_picture(kept) as image:
            picture, shared = _as_reference(image), False
    else:
        picture, shared = _as_reference(decoded.pixels), True
    if isinstance(source, Painted):
        picture = source.paint(picture)
    return Opened(replace(visual, picture=picture), shared, [f"Media {index} {note}" for note in notes])


def _as_reference(image: Image.Image) -> Image.Image:
    from transformers.image_utils import load_image

    try:
        image.getexif()
    except (SyntaxError, ValueError, OSError):  # the request has warned of it, and transformers would raise
        image = image.copy()
        image.info.pop("exif", None)
    if not image.has_transparency_data:
        return load_image(image)
    layer = ImageOps.exif_transpose(image).convert("RGBA")
    return Image.composite(layer.convert("RGB"), Image.new("RGB", layer.size, "white"), layer)
