"""A workbench for vision-language models. Names are imported on first use, so this import is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_EXPORTS = {
    "Box": "grounding",
    "EngineError": "errors",
    "InputError": "errors",
    "LLM": "llm",
    "Point": "grounding",
    "Result": "result",
    "SamplingParams": "params",
    "Video": "media",
    "explore": "notebook",
    "compare": "notebook",
    "iou": "grounding",
    "occlude": "inspect.edits",
    "knockout": "inspect.edits",
    "ablate": "inspect.edits",
    "patch": "inspect.edits",
    "steer": "inspect.edits",
    "hook": "inspect.edits",
    "diff": "inspect.diff",
    "capture": "inspect.capture",
    "load_run": "sweep",
    "panel": "webui",
    "serve": "server",
    "load_ipython_extension": "notebook",
    "load_image": "media",
    "load_video": "media",
    "process_vision_info": "media",
}
__all__ = [*_EXPORTS, "samples"]

if TYPE_CHECKING:
    from workbench import samples as samples
    from workbench.errors import EngineError as EngineError
    from workbench.errors import InputError as InputError
    from workbench.grounding import Box as Box
    from workbench.grounding import Point as Point
    from workbench.grounding import iou as iou
    from workbench.llm import LLM as LLM
    from workbench.media import Video as Video
    from workbench.media import load_image as load_image
    from workbench.media import load_video as load_video
    from workbench.media import process_vision_info as process_vision_info
    from workbench.params import SamplingParams as SamplingParams
    from workbench.result import Result as Result


def __getattr__(name: str) -> Any:
    if name == "samples":
        return import_module("workbench.samples")
    if name not in _EXPORTS:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(import_module(f"workbench.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
