"""What the page shows, as a script. Every value goes through repr, so a user's text stays a string."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from workbench.runtime.core import Runtime
from workbench.webui.attachments import Attachment
from workbench.webui.exchange import Answer, WordAttention
from workbench.webui.tab import Comparison, Tab

_WIDTH = 100


def chat_script(runtime: Runtime, tab: Tab) -> str:
    """For what the viewer shows. Empty if that is neither one file nor an answer."""
    focus, answer = tab.focus, tab.shown
    if isinstance(focus, Attachment):
        return f"import workbench as wb\n\nwb.load_{focus.kind}({str(focus.path)!r})"
    if answer is None:
        return ""
    lines = [*preamble(runtime), *chat_lines(answer, "[r] ="), "print(r.text)"]
    if isinstance(focus, WordAttention):
        lines += _map_lines(focus)
    elif answer.has_regions:
        lines.append("r.draw()")
    return "\n".join(lines)


def comparison_script(runtime: Runtime, comparison: Comparison) -> str:
    answers, shown = comparison.answers, comparison.map
    if comparison.running or not answers:
        return ""
    lines = [*preamble(runtime), *_comparison(answers)]
    if shown and shown.answer in answers:
        lines += [f"r = results[{answers.index(shown.answer)}]", *_map_lines(shown)]
    return "\n".join(lines)


def preamble(runtime: Runtime) -> list[str]:
    return ["import workbench as wb", "", f"{_loading(runtime)}  # skip this if it is loaded"]


def _map_lines(shown: WordAttention) -> list[str]:
    if not shown.figure:  # it is still being made, or was refused
        return []
    arguments = ", ".join(
        filter(None, [f"slice({shown.word.start}, {shown.word.stop})", _keywords(shown.options)])
    )
    if shown.is_saliency:
        return [f"a = r.saliency({arguments})", "a.draw()"]
    return [f"a = r.attention({arguments})", "print(a.image_share)", "a.draw()"]


def _loading(runtime: Runtime) -> str:
    """Every engine setting that is not the default, with what "auto" and a branch's name came to."""
    facts, checkpoint, config = runtime.describe(), runtime.family.checkpoint, runtime.config
    arguments = {
        entry.name: value
        for entry in fields(config)
        if (value := getattr(config, entry.name)) != entry.default
    }
    arguments |= {
        "revision": facts.get("adapter_revision") if "base_model" in facts else facts["revision"],
        "adapter": None if config.adapter is None else facts["adapter"],
        "tokenizer": None if config.tokenizer is None else facts.get("tokenizer"),
        "device": facts["device"],
        # Only "auto" stores weights in one type and computes in another.
        "dtype": facts["dtype"] if facts["dtype"] == facts["weights"] else None,
    }
    if facts["kernels"] == "reference":
        arguments["kernels"] = "reference"
    is_folder = Path(checkpoint.name).expanduser() == checkpoint.folder
    model = str(checkpoint.folder.resolve()) if is_folder else checkpoint.name
    given = {name: value for name, value in arguments.items() if value is not None}
    return f"llm = wb.LLM({model!r}, {_keywords(given)})"


def chat_lines(answer: Answer, target: str) -> list[str]:
    messages, keywords = answer.question.chat_arguments()
    arguments = ", ".join(filter(None, [_params(answer), _keywords(keywords)]))
    return [f"messages = {_literal(messages)}", f"{target} llm.chat(messages, {arguments})"]


def _comparison(answers: Sequence[Answer]) -> list[str]:
    if any(answer.question.start for answer in answers):  # these hold for a whole call of chat
        calls = [line for answer in answers for line in chat_lines(answer, "results +=")]
        return ["results = []", *calls, "for r in results:", "    print(r.text)"]
    return [
        f"conversations = {_literal([answer.question.messages for answer in answers])}",
        "params = [",
        *(f"    {_params(answer)}," for answer in answers),
        "]",
        "results = llm.chat(conversations, params)",
        "for r in results:",
        "    print(r.text)",
    ]


def _params(answer: Answer) -> str:
    return f"wb.SamplingParams({_keywords(answer.sampling)})"


def _keywords(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def _literal(value: Any, indent: str = "") -> str:
    """A repr in which long lists have an item to a line."""
    if len(indent + repr(value)) <= _WIDTH or not isinstance(value, list | dict):
        return repr(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_literal(item, indent)}" for key, item in value.items()) + "}"
    inner = indent + "    "
    return "[\n" + "".join(f"{inner}{_literal(item, inner)},\n" for item in value) + indent + "]"
