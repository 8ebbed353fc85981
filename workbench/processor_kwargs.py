"""Translate vLLM's `mm_processor_kwargs` and `media_io_kwargs` into our own media settings.

Names that need no translation pass through, and `MediaOptions` checks them. See docs/vllm.md.
"""

from collections.abc import Mapping
from typing import Any

from workbench.checks import check_bool, check_dict, check_int, check_names, check_number
from workbench.errors import InputError

_SIZE_NAMES = {
    "shortest_edge": "min_pixels",
    "longest_edge": "max_pixels",
    "min_pixels": "min_pixels",
    "max_pixels": "max_pixels",
}
# SmolVLM's processor reads a lone longest_edge as a side, and allows no more than this.
_LONGEST_SIDE = 4096
_SAMPLING_NAMES = ("fps", "num_frames", "min_frames", "max_frames", "do_sample_frames")
# Steps that always run, each with what to do in place of turning it off.
_FIXED_STEPS = {
    "do_resize": "leave it out. A picture keeps its size if that suits the model, min_pixels and max_pixels",
    "do_rescale": "leave it out. Arrays may hold 0..1 or 0..255",
    "do_normalize": "leave it out, and give pictures that are not normalised",
    "do_convert_rgb": "leave it out",
}


def from_processor_kwargs(given: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as transformers' processors and `process_vision_info` spell them, under our names."""
    settings = dict(check_dict("mm_processor_kwargs", given, "a dict, as in {'max_pixels': 200704}"))
    video = check_dict("videos_kwargs", settings.pop("videos_kwargs", None) or {}, "a dict")
    if settings.pop("images_kwargs", None) or video.keys() - set(_SAMPLING_NAMES):
        raise InputError(
            "images_kwargs and videos_kwargs cannot size one kind of media alone: put the setting on its "
            "message part, or directly in mm_processor_kwargs for all media."
        )
    settings |= video
    for name, remedy in _FIXED_STEPS.items():
        if settings.pop(name, None) not in (None, True):
            raise InputError(f"{name}={given[name]!r} is not supported: {remedy}.")
    # A file is always sampled, and frames that the caller chose are kept unless a setting asks for fewer.
    if (samples := settings.pop("do_sample_frames", None)) is not None:
        check_bool("do_sample_frames", samples)
    if (count := _shared_value("num_frames", settings.pop("num_frames", None))) is not None:
        if settings.get("nframes") not in (None, count):
            raise InputError(f"num_frames={count!r} and nframes={settings['nframes']!r} disagree: give one.")
        settings["nframes"] = check_int("num_frames", count, 1)
    if (rate := _shared_value("fps", settings.pop("fps", None))) is not None:
        settings["fps"] = rate
    if (size := settings.pop("size", None)) is not None:
        # As in transformers, min_pixels and max_pixels win over size.
        settings |= {name: area for name, area in _areas(size).items() if settings.get(name) is None}
    return settings


def from_media_io_kwargs(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """vLLM's settings for reading files, under our names."""
    if given is None:
        return {}
    check_dict("media_io_kwargs", given, "a dict, as in {'video': {'num_frames': 32}}")
    # Audio is refused where it is sent, so its settings cannot change an answer.
    check_names("media_io_kwargs key", given, ("image", "video", "audio"))
    image, video = (
        check_dict(f"media_io_kwargs[{kind!r}]", given.get(kind) or {}, "a dict")
        for kind in ("image", "video")
    )
    check_names("media_io_kwargs image setting", image, ("rgba_background_color",))
    if (colour := image.get("rgba_background_color")) not in (None, (255, 255, 255), [255, 255, 255]):
        raise InputError(
            f"rgba_background_color={colour!r} is not supported: transparent pictures are laid over white. "
            "Paste the picture onto that colour first."
        )
    names = ("num_frames", "fps", "min_frames", "max_frames", "backend")
    check_names("media_io_kwargs video setting", video, names)
    # In vLLM, -1 sets no limit.
    settings = {name: value for name, value in video.items() if value not in (None, -1)}
    if "num_frames" in settings:
        count = check_int("num_frames", settings.pop("num_frames"), 1)
        if "fps" in settings:  # vLLM takes whichever gives fewer frames
            settings["max_frames"] = min(count, check_int("max_frames", settings.get("max_frames", count), 1))
        else:
            settings["nframes"] = count
    return settings


def _shared_value(name: str, value: Any) -> Any:
    """A list has one value for each video, and is empty where there is no video."""
    if not isinstance(value, list | tuple):
        return value
    if len({check_number(name, entry, 0, above=True) for entry in value}) > 1:
        raise InputError(
            f"{name}={value!r} differs between videos: put each value on its video's message part."
        )
    return value[0] if value else None


def _areas(size: Any) -> dict[str, Any]:
    """In spite of their names, the Qwen processors' two edges are areas."""
    check_dict("size", size, "two areas, as in {'shortest_edge': 3136, 'longest_edge': 200704}")
    size = {name: value for name, value in size.items() if value is not None}
    if size.keys() & {"height", "width"}:
        raise InputError("size cannot hold a height or a width: give resized_height and resized_width.")
    check_names("key in size", size, _SIZE_NAMES)
    for name, value in size.items():
        check_number(f"size[{name!r}]", value, 0)
    if size.keys() == {"longest_edge"} and (edge := size["longest_edge"]) <= _LONGEST_SIDE:
        raise InputError(
            f"size={size!r} is an area for Qwen models, but a side for SmolVLM. "
            f"Give max_pixels, which is always an area: {edge}*{edge} for that side."
        )
    return {_SIZE_NAMES[name]: value for name, value in size.items()}
