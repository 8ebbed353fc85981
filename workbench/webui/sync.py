"""The page's one exchange with the server: at most one action in, and the parts that have changed out.

The browser owns the fields and its queue of actions (static/outbox.js), and the server owns the Visit.
Neither depends on a connection, so an exchange that fails is simply made again.
"""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup
from pydantic import BaseModel

from workbench.errors import InputError
from workbench.webui import views
from workbench.webui.section import Press, Section, Upload
from workbench.webui.visits import Visit, Visits

_FORGOTTEN = (
    "The panel no longer has this tab's files and answers: it was restarted, or it needed the memory. "
    "What you typed is still here."
)


class StoredFile(BaseModel):
    stored: str  # relative to the panel's folder
    name: str


class Action(BaseModel):
    id: str
    name: str
    fields: dict[str, str]
    data: dict[str, Any] = {}
    files: list[StoredFile] = []
    missing: list[str] = []  # names of files that were not uploaded
    blocked: bool = False  # it waited behind an upload that failed


class Message(BaseModel):
    visit: str
    has_acted: bool = False  # so the server should know this visit
    digests: dict[str, str] = {}  # of the parts that the page has
    filled: int = 0  # the number of the last Fill that it had
    action: Action | None = None


class Sync:
    def __init__(self, sections: Sequence[Section], folder: Path) -> None:
        self.visits = Visits()
        self._sections, self._folder = {section.name: section for section in sections}, folder

    def reply(self, message: Message) -> dict[str, Any]:
        is_new = message.visit not in self.visits
        visit, action = self.visits.open(message.visit), message.action
        with visit.lock:
            if is_new:
                visit.fill_count = message.filled
            if action and action.id != visit.last_action[0]:
                # The page has changed under the user, who should see that before anything is asked.
                action.blocked |= is_new and message.has_acted and not action.files
                visit.last_action = action.id, self._perform(visit, action)
            if is_new and message.has_acted:
                visit.warn(_FORGOTTEN)
            busy = bool(visit.jobs)  # before drawing, so that the end of a job is always drawn
            parts = {name: (_digest(html), html) for name, html in self._draw(visit).items()}
            while visit.fills and visit.fills[0].number <= message.filled:
                del visit.fills[0]
            reply = {
                "parts": {name: part for name, part in parts.items() if part[0] != message.digests.get(name)},
                "fills": [fill._asdict() for fill in visit.fills],
                "busy": busy,
                "forgotten": is_new and message.has_acted,
                **(visit.last_action[1] if action else {}),
            }
        if is_new or not busy:
            self.visits.trim(keep=visit)
        return reply

    def _perform(self, visit: Visit, action: Action) -> dict[str, Any]:
        owner, _, name = action.name.partition(".")
        section = self._sections.get(owner)
        method = getattr(section, name, None)
        if section is None or not hasattr(method, "is_action"):
            visit.fail(f"The panel has no action {action.name!r}: reload the page.")
            return {"failed": True}
        press = Press(action.fields, action.data)
        if action.blocked:
            visit.fail("What you asked for was not done, because its files are missing.")
            section.refused(visit, name, press)
            return {"failed": True}
        visit.errors.clear()
        visit.warnings.clear()
        with visit.reporting():
            if action.missing:
                visit.fail(f"Not uploaded: {', '.join(action.missing)}. Choose again.")
                if not action.files:
                    return {"failed": True}
            uploads = [self._upload(file) for file in action.files]
            download = getattr(section, name)(visit, Press(action.fields, action.data, uploads))
            saved = download and {
                "name": download.name,
                "content": base64.b64encode(download.content).decode(),
            }
            return {"failed": bool(action.missing), "download": saved}
        section.refused(visit, name, press)
        return {"failed": True}

    def _upload(self, file: StoredFile) -> Upload:
        path = (self._folder / file.stored).resolve()
        if not path.is_relative_to(self._folder):
            raise InputError("The panel reads only files that were uploaded to it.")
        return Upload(path, file.name)

    def _draw(self, visit: Visit) -> dict[str, Markup]:
        parts: dict[str, Markup] = {}
        for name, section in self._sections.items():
            with visit.reporting():
                parts |= section.draw(visit)
                parts[f"{name}-python"] = views.python(section.python(visit))
        statuses = [job.status for job in visit.jobs if job.status]
        return parts | {
            "notice": views.notice(visit.errors, visit.warnings),
            "status": views.status(statuses),
        }


def _digest(html: str) -> str:
    return hashlib.sha1(html.encode(errors="replace"), usedforsecurity=False).hexdigest()
