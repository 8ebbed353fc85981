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
    "ablate": "inspect.edits.interventions",
    "capture": "inspect.tensors.capture",
    "compare": "notebook",
    "diff": "inspect.compare.diff",
    "explore": "notebook",
    "hook": "inspect.edits.interventions",
    "iou": "grounding",
    "knockout": "inspect.edits.interventions",
    "load_image": "media",
    "load_ipython_extension": "notebook",
    "load_run": "sweep",
    "load_video": "media",
    "occlude": "inspect.edits.interventions",
    "panel": "webui",
    "patch": "inspect.edits.patch",
    "process_vision_info": "media",
    "prune": "inspect.edits.prune",
    "serve": "server",
    "steer": "inspect.edits.interventions",
}
__all__ = [*_EXPORTS, "samples"]

if TYPE_CHECKING:
    from workbench import samples as samples
    from workbench.errors import EngineError as EngineError
    from workbench.errors import InputError as InputError
    from workbench.grounding import Box as Box
    from workbench.grounding import Point as Point
    from workbench.grounding import iou as iou
    from workbench.inspect.compare.diff import diff as diff
    from workbench.inspect.edits.interventions import ablate as ablate
    from workbench.inspect.edits.interventions import hook as hook
    from workbench.inspect.edits.interventions import knockout as knockout
    from workbench.inspect.edits.interventions import occlude as occlude
    from workbench.inspect.edits.interventions import steer as steer
    from workbench.inspect.edits.patch import patch as patch
    from workbench.inspect.edits.prune import prune as prune
    from workbench.inspect.tensors.capture import capture as capture
    from workbench.llm import LLM as LLM
    from workbench.media import Video as Video
    from workbench.media import load_image as load_image
    from workbench.media import load_video as load_video
    from workbench.media import process_vision_info as process_vision_info
    from workbench.notebook import compare as compare
    from workbench.notebook import explore as explore
    from workbench.params import SamplingParams as SamplingParams
    from workbench.result import Result as Result
    from workbench.server import serve as serve
    from workbench.sweep import load_run as load_run
    from workbench.webui import panel as panel


def __getattr__(name: str) -> Any:
    if name == "samples":
        return import_module("workbench.samples")
    if name not in _EXPORTS:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(import_module(f"workbench.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
