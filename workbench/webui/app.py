"""Join the page's events to a tab's actions, as an ASGI application."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from time import monotonic
from typing import Any

import gradio as gr
from fastapi import FastAPI

from workbench.errors import EngineError, InputError
from workbench.llm import LLM
from workbench.webui import views
from workbench.webui.examples import examples_for
from workbench.webui.exchange import WordAttention
from workbench.webui.page import Page, asset, theme
from workbench.webui.python import script
from workbench.webui.settings import LAYERS, read_field
from workbench.webui.tab import Tab

# By component: its value on the way in, its new value or update on the way out.
Values = dict[Any, Any]
_FRAME_SECONDS = 0.08
_MAP_STATUS = "Finding where the model looked"


class App:
    def __init__(self, llm: LLM, folder: Path) -> None:
        """Uploads and drawn examples go in `folder`."""
        self._llm, self._folder = llm, folder
        self._examples = examples_for(llm._runtime.family, folder)
        self._answering_tabs: dict[str | None, Tab] = {}  # by Gradio's session
        # With analytics off, Gradio also skips its check for a newer version.
        with gr.Blocks(title="vlm-workbench", analytics_enabled=False, fill_width=True) as self._blocks:
            self._page = Page(llm._runtime.describe(), self._examples)
            self._connect()
        host = gr.mount_gradio_app(
            FastAPI(openapi_url=None),
            self._blocks.queue(default_concurrency_limit=None),
            "/",
            server_name="127.0.0.1",
            root_path="",
            theme=theme(),
            css=asset("style.css"),
            footer_links=[],
            run_history=False,
            enable_monitoring=False,
            ssr_mode=False,
            mcp_server=False,
            pwa=False,
        )
        self._gradio = host.routes[-1].app
        # By default, every Gradio program on the machine shares one folder that others can read.
        self._gradio.uploaded_file_dir = str(folder)
        self.asgi = host

    def stop_answers(self) -> None:
        for tab in list(self._answering_tabs.values()):
            tab.stop()

    def end_event_streams(self) -> None:
        """End the connections that pages hold open. Call it on the server's thread."""
        self._blocks.is_running = False
        self._gradio.stop_event.set()

    def _connect(self) -> None:
        page = self._page
        boxes = [box for column in page.column_boxes for box in column]
        shown = [page.tray, page.notice, page.viewer, page.transcript, page.comparison, page.python]
        typed = [page.prompt, page.system, *page.settings, *boxes, page.count, page.method, page.layers]
        outputs = [*shown, page.prompt, *page.settings, *boxes]

        def on(triggers: list[Any], handler: Callable[..., Any], mode: str = "multiple") -> None:
            options = {"show_progress": "hidden", "api_visibility": "private", "trigger_mode": mode}
            gr.on(triggers, handler, {page.tab, *typed}, outputs, **options)

        pressed = [page.tray, page.examples, page.transcript, page.comparison]
        on([page.upload.upload], self._attach)
        on([part.select for part in pressed], self._on_button)
        on([page.ask.click, page.prompt.submit], self._ask, "once")
        on([page.new_chat.click], self._new_chat)
        on([page.compare.click], self._compare, "once")
        on([page.method.change, page.layers.submit], self._redraw, "always_last")
        quiet = {"show_progress": "hidden", "api_visibility": "private"}
        page.stop.click(Tab.stop, page.tab, **quiet)
        page.count.change(self._show_columns, page.count, page.columns, **quiet)
        self._blocks.unload(self._on_tab_closed)

    def _attach(self, values: Values, event: gr.EventData) -> Iterator[Values]:
        def attach(tab: Tab) -> None:
            uploads = [((self._folder / file["stored"]).resolve(), file["name"]) for file in event.files]
            if not all(path.is_relative_to(self._folder) for path, _ in uploads):
                raise InputError("The panel reads only files that were uploaded to it.")
            tab.attach(uploads)
            if event.failed:
                raise InputError(f"Could not upload {', '.join(event.failed)}: choose a file, and try again.")

        yield from self._perform(values, attach, "Reading the files")

    def _on_button(self, values: Values, event: gr.EventData) -> Iterator[Values]:
        """One of the buttons that views.py draws."""
        if event.action == "example":
            yield self._load_example(values, int(event.index))
            return

        def press(tab: Tab) -> None:
            if event.action == "look":
                tab.show_attention(event.key, int(event.start), self._map_options(values))
            elif event.action == "answer":
                tab.focus = next((answer for answer in tab.chat if answer.key == event.key), None)
            elif file := next((file for file in tab.files if file.key == event.key), None):
                if event.action == "remove":
                    tab.remove(file)
                else:
                    tab.focus = file

        yield from self._perform(values, press, _MAP_STATUS if event.action == "look" else "")

    def _load_example(self, values: Values, index: int) -> Values:
        page, example = self._page, self._examples[index]
        tab = values[page.tab]
        tab.new_chat()
        tab.files, tab.compared, tab.focus = [example.file], [], example.file
        filled = {page.prompt: example.prompt, page.settings[0]: example.budget}
        for (prompt, budget, *_), text in zip(page.column_boxes, example.budgets):
            filled |= {prompt: "", budget: text}
        return self._view(tab) | filled | {page.column_boxes[0][0]: example.prompt}

    def _ask(self, values: Values, request: gr.Request) -> Iterator[Values]:
        page = self._page
        tab, text, boxes = values[page.tab], values[page.prompt], [values[box] for box in page.settings]
        self._answering_tabs[request.session_hash] = tab
        cleared, next_frame, problem = False, 0.0, ""
        try:
            for draft in tab.ask(self._llm, text, values[page.system], boxes):
                if draft.stream is None:
                    yield {page.transcript: views.transcript(tab), page.notice: ""}
                elif not cleared:  # only now is it sure that the request will not be refused
                    cleared = True
                    yield {page.prompt: ""}
                elif monotonic() >= next_frame:
                    yield {page.transcript: views.transcript(tab)}
                    next_frame = monotonic() + _FRAME_SECONDS
        except Exception as error:
            problem = _error_line(error)
        finally:
            self._answering_tabs.pop(request.session_hash, None)
        lost = cleared and (problem or not draft.text)
        yield self._view(tab, problem) | ({page.prompt: text} if lost else {})

    def _compare(self, values: Values) -> Iterator[Values]:
        page = self._page
        columns = [[values[box] for box in column] for column in page.column_boxes[: values[page.count]]]
        yield from self._perform(values, lambda tab: tab.compare(self._llm, columns), "Running the columns")

    def _new_chat(self, values: Values) -> Iterator[Values]:
        yield from self._perform(values, Tab.new_chat)

    def _redraw(self, values: Values) -> Iterator[Values]:
        def redraw(tab: Tab) -> None:
            options = self._map_options(values)
            if isinstance(tab.focus, WordAttention):
                tab.focus = WordAttention.at(tab.focus.answer, tab.focus.word, options)

        yield from self._perform(values, redraw, _MAP_STATUS)

    def _show_columns(self, count: int) -> list[Any]:
        return [gr.update(visible=index < count) for index in range(len(self._page.columns))]

    def _on_tab_closed(self, request: gr.Request) -> None:
        if tab := self._answering_tabs.get(request.session_hash):
            tab.stop()

    def _map_options(self, values: Values) -> dict[str, Any]:
        method, layers = values[self._page.method], read_field(LAYERS, values[self._page.layers])
        options = {"method": None if method == "default" else method, "layers": layers}
        return {name: value for name, value in options.items() if value is not None}

    def _perform(self, values: Values, action: Callable[[Tab], object], status: str = "") -> Iterator[Values]:
        """Run an action and draw the page again. `status` is shown meanwhile."""
        tab, problem = values[self._page.tab], ""
        if status:
            yield {self._page.notice: views.status(status)}
        try:
            action(tab)
        except Exception as error:
            problem = _error_line(error)
        yield self._view(tab, problem)

    def _view(self, tab: Tab, problem: str = "") -> Values:
        page = self._page
        return {
            page.tray: views.tray(tab),
            page.notice: views.notice(problem),
            page.viewer: views.viewer(tab),
            page.transcript: views.transcript(tab),
            page.comparison: views.comparison(tab),
            page.python: views.python(script(self._llm._runtime, tab)),
        }


def _error_line(error: Exception) -> str:
    """One line for the page. Gradio's own error messages are rendered as HTML, so none is left to it."""
    if isinstance(error, InputError | EngineError):
        return str(error)
    logging.getLogger("workbench.webui").error("The panel failed", exc_info=error)
    return f"{type(error).__name__}: {error}"
