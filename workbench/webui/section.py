"""A part of the page with its own controls, actions and Python: the tray, or one of the tabs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from markupsafe import Markup

from workbench.llm import LLM
from workbench.webui.controls import Controls
from workbench.webui.visits import Visit

Method = TypeVar("Method", bound=Callable[..., Any])


class Upload(NamedTuple):
    path: Path  # in the panel's folder
    name: str  # what the user calls it, with its relative path if a folder was chosen


class Download(NamedTuple):
    """An action returns this to have the browser save a file."""

    name: str
    content: bytes


@dataclass(frozen=True)
class Press:
    """What the page held when the user acted."""

    fields: Mapping[str, str]
    data: Mapping[str, Any] = field(default_factory=dict)  # the button's `data-` attributes
    uploads: Sequence[Upload] = ()


def action(method: Method) -> Method:
    """Let the page call a section's method, with a Visit and a Press, as "section.method".

    A visit's actions run one at a time and in order, so slow work goes to `visit.start`.
    """
    method.is_action = True  # type: ignore[attr-defined]
    return method


class Section:
    """One object serves every visitor. What belongs to a visitor is kept in their Visit."""

    name: str
    title: str
    assets: tuple[Path, ...] = ()  # .css and .js files

    def __init__(self, llm: LLM, folder: Path) -> None:
        """`folder` holds the uploads, and any files that a section writes."""
        self.llm, self.folder = llm, folder

    def lay_out(self, controls: Controls) -> None:
        raise NotImplementedError

    def draw(self, visit: Visit) -> dict[str, Markup]:
        """The HTML of each part. It is asked for ten times a second while a job runs, so cache figures."""
        raise NotImplementedError

    def python(self, visit: Visit) -> str:
        """A script that repeats what is shown, or nothing."""
        return ""

    def refused(self, visit: Visit, name: str, press: Press) -> None:
        """Called when the action of that name has failed, or its files never came."""
