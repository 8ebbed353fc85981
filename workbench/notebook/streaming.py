"""`llm.ask`, as a stream."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from workbench.llm import LLM
from workbench.result import Stream
from workbench.runtime.parsing import from_question
from workbench.runtime.run import Run


def ask(llm: LLM, media: Any, prompt: str, settings: Mapping[str, Any]) -> Stream:
    others = {name: value for name, value in settings.items() if name != "system"}
    query = from_question(media, prompt, settings.get("system")).with_settings(others)
    return Stream(Run.prepare(llm._runtime, query))
