"""Pieces of the page, as HTML. Markup.format escapes every value that is not Markup itself.

An element with `data-action` is a button: static/events.js sends that action with its `data-` attributes.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from markupsafe import Markup

from workbench.grounding.reasoning import split_reasoning
from workbench.grounding.regions import position_text
from workbench.webui.attachments import Attachment
from workbench.webui.exchange import Answer, Word, WordAttention
from workbench.webui.tab import Draft

# A long conversation is drawn ten times a second while the next answer is written.
_PLAIN_WORDS: WeakKeyDictionary[Answer, Markup] = WeakKeyDictionary()


def header(facts: Mapping[str, Any]) -> Markup:
    return Markup(
        "<header><h1>vlm-workbench</h1><b>{model}</b><span>{device} · {dtype}</span></header>"
    ).format(**facts)


def notice(errors: Sequence[str], warnings: Sequence[str]) -> Markup:
    if not errors and not warnings:
        return Markup()
    lines = [Markup('<p role="alert">{}</p>').format(" ".join(errors))] if errors else []
    lines += map(Markup('<p class="warning">{}</p>').format, warnings)
    return join(lines) + Markup('<button data-action="files.dismiss" aria-label="Dismiss">×</button>')


def status(messages: Sequence[str]) -> Markup:
    return Markup('<p role="status">{}…</p>').format(messages[-1]) if messages else Markup()


def python(script: str) -> Markup:
    if not script:
        return Markup()
    return Markup(
        "<details class='python' open><summary>This in Python<button data-copy>Copy</button></summary>"
        "<pre>{}</pre></details>"
    ).format(script)


def previews(files: Sequence[Attachment]) -> Markup:
    return _grid([file.preview for file in files])


def pictures(answer: Answer) -> Markup:
    return _grid(answer.pictures)


def _grid(figures: Sequence[Markup]) -> Markup:
    if not figures:
        return Markup()
    across = min(6, math.ceil(math.sqrt(len(figures))))
    return Markup('<div class="pictures" style="--across: {}">{}</div>').format(across, join(figures))


def file_caption(files: Sequence[Attachment]) -> Markup:
    lines = [Markup("<p><b>{0.name}</b> {0.description}</p>").format(file) for file in files]
    if any(file.kind == "video" for file in files):
        lines.append(Markup('<p class="how">A preview. Each answer shows the frames that the model saw.</p>'))
    return join(lines) + notes([message for file in files for message in file.warnings])


def seen_caption(answer: Answer) -> Markup:
    line, lines = Markup("<p><b>{}</b> {}</p>"), []
    for file, item in zip(answer.question.seen, answer.settings["media"]):
        frames = f"{count(item['nframes'], 'frame')} of " if "nframes" in item else ""
        lines.append(line.format(file.name, "seen as {}{}×{} px".format(frames, *item["size"])))
    lines += (line.format(region.label, position_text(region)) for region in answer.result._reading.regions)
    return join(lines)


def map_caption(attention: WordAttention) -> Markup:
    if attention.is_saliency:
        caption = Markup('<p>Saliency for <b>{}</b></p><p class="how">{}</p>')
        return caption.format(attention.word.text.strip(), attention.legend)
    return Markup(
        '<p>Attention for <b>{0}</b></p><p class="share"><meter value="{1:.4f}"></meter>'
        "<b>{1:.1%}</b> on the picture</p>"
        '<p class="how">{2}</p>'
    ).format(attention.word.text.strip(), attention.image_share, attention.legend)


def writing(draft: Draft) -> Markup:
    reasoning, final = split_reasoning(draft.text)
    # Reasoning stays in view until it is over.
    text = Markup('<em class="thought">{}</em>').format(reasoning) if final is None else final.lstrip()
    return Markup('<p class="answer writing" dir="auto">{}</p>').format(text)


def words(answer: Answer, focus: object, action: str) -> Markup:
    """The answer, in which a click on a word sends `action`. The word of a map in `focus` is marked."""
    if isinstance(focus, WordAttention) and focus.answer is answer:
        return _words(answer, focus.word, action)
    if answer not in _PLAIN_WORDS:
        _PLAIN_WORDS[answer] = _words(answer, None, action)
    return _PLAIN_WORDS[answer]


def _words(answer: Answer, chosen: Word | None, action: str) -> Markup:
    button = Markup(
        '<span role="button" tabindex="0" aria-pressed="{}" data-action="{}" data-key="{}" data-start="{}">'
        "{}</span>"
    )

    given = answer.question.start.get("prefill", "")

    def show(word: Word) -> Markup:
        text = word.text.lstrip() if word.start in (0, answer.final_start) and not given else word.text
        if word.is_markup:
            return Markup("<i></i><wbr>")  # a small gap
        before, core, after = text.partition(text.strip()) if text.strip() else (text, "", "")
        pressed = "true" if word == chosen else "false"
        return join([before, core and button.format(pressed, action, answer.key, word.start, core), after])

    paragraph = Markup('<p class="answer" dir="auto">{}{}</p>')
    thought = [word for word in answer.words if word.start < answer.final_start]
    start = Markup('<em class="thought">{}</em>').format(given) if given else ""
    final = paragraph.format(start, join(map(show, answer.words[len(thought) :])))
    if not thought:
        return final
    return Markup('<details class="reasoning"{}><summary>Reasoning, {}</summary>{}</details>{}').format(
        " open" * (chosen in thought),
        count(answer.final_start, "token"),
        paragraph.format("", join(map(show, thought))),
        final,
    )


def facts(answer: Answer) -> list[str]:
    result = answer.result
    listed = [count(len(result.outputs[0].token_ids), "token"), f"{result.timings['total']:.2f} s"]
    if seen := answer.settings["media"]:
        listed.insert(0, count(sum(item["tokens"] for item in seen), "picture token"))
    if answer.question.sampling["temperature"]:
        listed.append(f"seed {answer.sampling['seed']}")
    return [*listed, answer.ending] if answer.ending else listed


def notes(messages: Iterable[str]) -> Markup:
    return join(map(Markup('<p class="note">{}</p>').format, messages))


def attributes(**data: object) -> Markup:
    return join(Markup(' data-{}="{}"').format(name, value) for name, value in data.items())


def hint(text: str) -> Markup:
    return Markup('<p class="hint">{}</p>').format(text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def join(parts: Iterable[str]) -> Markup:
    return Markup().join(parts)
