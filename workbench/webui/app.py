"""The page and its route, as an ASGI application."""

import asyncio
import json
from pathlib import Path

import gradio as gr
from fastapi import FastAPI, Response
from markupsafe import Markup

from workbench.llm import LLM
from workbench.webui import views
from workbench.webui.chat.compare import Compare
from workbench.webui.chat.conversation import Conversation
from workbench.webui.chat.files import Files
from workbench.webui.controls import Controls, theme
from workbench.webui.probe.section import Probe
from workbench.webui.section import Section
from workbench.webui.study.section import Study
from workbench.webui.sync import Message, Sync

# The tabs, in order.
SECTIONS: list[type[Section]] = [
    Conversation,
    Compare,
    Probe,
    Study,
]
_ASSETS = [
    Path(__file__).with_name("static") / name
    for name in ("style.css", "store.js", "fields.js", "parts.js", "uploads.js", "outbox.js", "events.js")
]
_FRAME_SECONDS = 0.1


class App:
    def __init__(self, llm: LLM, folder: Path) -> None:
        """Uploads and drawn examples go in `folder`."""
        files, tabs = Files(llm, folder), [section(llm, folder) for section in SECTIONS]
        self._sync = Sync([files, *tabs], folder)
        assets = [*_ASSETS, *(path for section in (files, *tabs) for path in section.assets)]
        # With analytics off, Gradio also skips its check for a newer version.
        with gr.Blocks(title="vlm-workbench", analytics_enabled=False, fill_width=True) as self._blocks:
            controls = Controls()
            controls.html("header", views.header(llm._runtime.describe()))
            files.lay_out(controls)
            controls.html("notice", Markup('<div data-part="outbox"></div><div data-part="notice"></div>'))
            with gr.Tabs():
                for tab in tabs:
                    with gr.Tab(tab.title):
                        tab.lay_out(controls)
                        controls.part(f"{tab.name}-python")
            scripts = [f"const wb = {{ fields: {json.dumps(controls.fields)} }};", *_texts(assets, ".js")]
            # Each file is a block of its own, and shares only what it puts on `wb`.
            script = scripts[0] + "".join(f"\n{{\n{text}}}" for text in scripts[1:])
            controls.html("status", Markup('<div data-part="status"></div>'), js_on_load=script)
        routes = FastAPI(openapi_url=None)
        routes.post("/sync")(self._reply)
        host = gr.mount_gradio_app(
            routes,
            self._blocks,
            "/",
            server_name="127.0.0.1",
            root_path="",
            theme=theme(),
            css="\n".join(_texts(assets, ".css")),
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
        self._sync.visits.stop()

    def end_event_streams(self) -> None:
        """End the connections that pages hold open. Call it on the server's thread."""
        self._blocks.is_running = False
        self._gradio.stop_event.set()

    async def _reply(self, message: Message) -> Response:
        if message.action is None and message.digests:
            # The pause between polls is here, because a browser slows the timers of a hidden tab.
            await asyncio.sleep(_FRAME_SECONDS)
        reply = await asyncio.to_thread(self._sync.reply, message)
        return Response(json.dumps(reply), media_type="application/json")


def _texts(paths: list[Path], suffix: str) -> list[str]:
    return [path.read_text(encoding="utf-8") for path in paths if path.suffix == suffix]
