"""The tray, the examples, and Undo."""

from collections import deque
from collections.abc import Mapping
from pathlib import Path

import gradio as gr
from markupsafe import Markup

from workbench.llm import LLM
from workbench.webui import views
from workbench.webui.controls import Controls
from workbench.webui.examples import examples_for
from workbench.webui.section import Press, Section, action
from workbench.webui.tab import COLUMNS, Tab
from workbench.webui.visits import Visit

UNDO_STEPS = 5
# It is drawn as a part, so that it appears only once the page can take a file.
_UPLOAD = Markup(
    '<label data-ready data-drop="files.add">'
    '<input type="file" multiple data-upload="files.add" aria-label="Add pictures or video">'
    "<b>+</b><span>Add pictures or video</span></label>"
)
_UNDO = Markup(
    '<button class="undo" data-action="files.undo" title="Bring back your earlier work">Undo</button>'
)


class Shelf:
    """Work that an example or New chat has replaced, with the text of the fields that were overwritten."""

    def __init__(self) -> None:
        self.steps: deque[tuple[Tab, dict[str, str]]] = deque(maxlen=UNDO_STEPS)
        self.example_texts: Mapping[str, str] = {}

    @property
    def nbytes(self) -> int:
        return sum(tab.nbytes for tab, _ in list(self.steps))


class Files(Section):
    name = "files"

    def __init__(self, llm: LLM, folder: Path) -> None:
        super().__init__(llm, folder)
        self._examples = examples_for(llm._runtime.family, folder)

    def lay_out(self, controls: Controls) -> None:
        with gr.Row(elem_id="wb-files"):
            controls.part("upload")
            controls.part("tray")
            controls.html("examples", Markup('<div data-part="undo"></div>') + self._example_buttons())

    def draw(self, visit: Visit) -> dict[str, Markup]:
        chip = Markup(
            '<div class="chip"><button data-action="files.show" data-key="{0.key}">{0.thumbnail}'
            "<span><b>{0.name}</b><small>{0.description}{1}</small></span></button>"
            '<button class="remove" data-action="files.remove" data-key="{0.key}" '
            'aria-label="Remove {0.name}">×</button></div>'
        )
        mark = Markup(' <i class="mark" title="{}">!</i>')
        chips = (
            chip.format(file, mark.format(" ".join(file.warnings)) if file.warnings else "")
            for file in visit.tab.files
        )
        undo = _UNDO if visit.state(Shelf).steps else Markup()
        return {"upload": _UPLOAD, "tray": views.join(chips), "undo": undo}

    @action
    def add(self, visit: Visit, press: Press) -> None:
        visit.tab.attach(press.uploads)

    @action
    def show(self, visit: Visit, press: Press) -> None:
        visit.tab.focus = visit.tab.file(press.data["key"])

    @action
    def remove(self, visit: Visit, press: Press) -> None:
        if file := visit.tab.file(press.data["key"]):
            visit.tab.remove(file)

    @action
    def example(self, visit: Visit, press: Press) -> None:
        example, shelf = self._examples[int(press.data["index"])], visit.state(Shelf)
        texts = {"chat.prompt": example.prompt, "chat.max_pixels": example.budget}
        for column, budget in zip(COLUMNS, example.budgets):
            texts[f"{column}.prompt"] = example.prompt if column == COLUMNS[0] else ""
            texts[f"{column}.max_pixels"] = budget
        visit.tab.stop_all()
        if self._has_work(visit, press, texts):
            shelf.steps.append((visit.tab, {name: press.fields[name] for name in texts}))
        visit.tab, shelf.example_texts = Tab([example.file], focus=example.file), texts
        visit.fill(texts, press.fields)

    @action
    def undo(self, visit: Visit, press: Press) -> None:
        """Any work done since then goes to the far end of the shelf, so that Undo loses nothing either."""
        shelf = visit.state(Shelf)
        if not shelf.steps:
            return
        tab, texts = shelf.steps.pop()
        visit.tab.stop_all()
        if self._has_work(visit, press, texts):
            shelf.steps.appendleft((visit.tab, {name: press.fields[name] for name in texts}))
        visit.tab = tab
        visit.fill(texts, press.fields)

    @action
    def dismiss(self, visit: Visit, press: Press) -> None:
        """Every action clears the errors and warnings, and this one does no more."""

    def _has_work(self, visit: Visit, press: Press, replaced: Mapping[str, str]) -> bool:
        tab, offered = visit.tab, [example.file for example in self._examples]
        untyped = visit.state(Shelf).example_texts
        return (
            bool(tab.chat or tab.draft or tab.unanswered or tab.comparison.columns)
            or any(file not in offered for file in tab.files)
            or any(press.fields[name] not in ("", untyped.get(name)) for name in replaced)
        )

    def _example_buttons(self) -> Markup:
        button = Markup(
            '<button data-action="files.example" data-index="{0}" title="{1.prompt}" aria-label="{1.prompt}">'
            "{1.file.thumbnail}{2}</button>"
        )
        play = Markup('<i class="play"></i>')
        return Markup("<span>Examples</span>") + views.join(
            button.format(index, example, play if example.file.kind == "video" else "")
            for index, example in enumerate(self._examples)
        )
