"""The parts of the page, as HTML. Markup.format escapes every value that is not Markup itself.

An element with `data-action` is a button: events.js reports its `data-` attributes when it is pressed.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from markupsafe import Markup

from workbench.grounding.reasoning import split_reasoning
from workbench.grounding.regions import position_text
from workbench.webui.attachments import Attachment
from workbench.webui.examples import Example
from workbench.webui.exchange import Answer, Question, Word, WordAttention
from workbench.webui.tab import COLUMNS, Tab

_ENDINGS = {"abort": "stopped", "length": "cut off at the token limit"}


def header(facts: Mapping[str, Any]) -> Markup:
    return Markup(
        "<header><h1>vlm-workbench</h1><b>{model}</b><span>{device} · {dtype}</span></header>"
    ).format(**facts)


def notice(message: str) -> Markup:
    return Markup('<p role="alert">{}</p>').format(" ".join(message.split())) if message else Markup()


def status(message: str) -> Markup:
    return Markup('<p role="status">{}…</p>').format(message)


def tray(tab: Tab) -> Markup:
    chip = Markup(
        '<div class="chip"><button data-action="show" data-key="{0.key}">{0.thumbnail}'
        "<span><b>{0.name}</b><small>{1}</small></span></button>"
        '<button class="remove" data-action="remove" data-key="{0.key}" aria-label="Remove {0.name}">'
        "×</button></div>"
    )
    return _join(chip.format(file, _describe(file)) for file in tab.files)


def examples(offered: Sequence[Example]) -> Markup:
    button = Markup(
        '<button data-action="example" data-index="{0}" title="{1.prompt}" aria-label="{1.prompt}">'
        "{1.file.thumbnail}{2}</button>"
    )
    play = Markup('<i class="play"></i>')
    return Markup("<span>Examples</span>") + _join(
        button.format(index, example, play if example.file.kind == "video" else "")
        for index, example in enumerate(offered)
    )


def transcript(tab: Tab) -> Markup:
    turn = Markup('<div class="turn">{}<div class="reply">{}</div></div>')
    turns = [turn.format(_question(answer.question), _answer(tab, answer)) for answer in tab.chat]
    if (draft := tab.draft) is not None:
        start = draft.stream._run.given_start if draft.stream else ""
        reasoning, final = split_reasoning(start + draft.text)
        # The page is drawn again with each piece, so reasoning stays in view until it is over.
        text = Markup('<em class="thought">{}</em>').format(reasoning) if final is None else final.lstrip()
        writing = Markup('<p class="answer writing" dir="auto">{}</p>').format(text)
        turns.append(turn.format(_question(draft.question), writing))
    if not turns:
        return _hint("Ask a question, then click any word of the answer to see where the model looked.")
    return Markup('<div class="scroll"><div class="turns">{}</div></div>').format(_join(turns))


def viewer(tab: Tab) -> Markup:
    frame = Markup('<div class="stage">{}</div><div class="caption">{}</div>')
    focus = tab.focus
    if isinstance(focus, WordAttention) and focus.answer in tab.chat:
        return frame.format(focus.figure, _map_caption(focus))
    if isinstance(focus, Answer) and focus in tab.chat and focus.has_regions:
        return frame.format(focus.drawing, _region_list(focus))
    if file := focus if isinstance(focus, Attachment) else next(reversed(tab.files), None):
        return frame.format(file.preview, Markup("<p><b>{}</b> {}</p>").format(file.name, _describe(file)))
    return _hint("Drop pictures or a video anywhere on the page, or pick an example.")


def comparison(tab: Tab) -> Markup:
    card = Markup(
        '<section class="card"><h2><i>{}</i><span dir="auto">{}</span></h2><div class="stage">{}</div>'
        '{}<div class="caption">{}</div><dl>{}</dl></section>'
    )
    cards = []
    for name, answer in zip(COLUMNS, tab.compared):
        attention = tab.focus if isinstance(tab.focus, WordAttention) and tab.focus.answer is answer else None
        rows = _join(
            Markup("<dt>{}</dt><dd>{}</dd>").format(*row) for row in _card_rows(answer, tab.compared[0])
        )
        figure, caption = (attention.figure, _map_caption(attention)) if attention else (answer.drawing, "")
        cards.append(card.format(name, answer.question.text, figure, _words(tab, answer), caption, rows))
    return _join(cards)


def python(script: str) -> Markup:
    if not script:
        return Markup()
    return Markup(
        "<details open><summary>The last action in Python<button data-copy>Copy</button></summary>"
        "<pre>{}</pre></details>"
    ).format(script)


def _question(question: Question) -> Markup:
    return Markup('<div class="asked">{}<p dir="auto">{}</p></div>').format(
        _join(file.thumbnail for file in question.files), question.text
    )


def _answer(tab: Tab, answer: Answer) -> Markup:
    result = answer.result
    facts = [_count(len(result.tokens), "token"), f"{result.timings['total']:.2f} s"]
    if seen := result.settings["media"]:
        facts.insert(0, _count(sum(item["tokens"] for item in seen), "picture token"))
    if answer.question.sampling["temperature"]:
        facts.append(f"seed {answer.sampling['seed']}")
    return Markup(
        '<button class="boxes" data-action="answer" data-key="{}" aria-label="Show the boxes">{}</button>'
        '<div>{}<button class="facts" data-action="answer" data-key="{}" title="Show this answer in Python">'
        "{}</button></div>"
    ).format(
        answer.key, answer.small_drawing, _words(tab, answer), answer.key, " · ".join(facts + _notes(answer))
    )


def _words(tab: Tab, answer: Answer) -> Markup:
    chosen = tab.focus.word if isinstance(tab.focus, WordAttention) and tab.focus.answer is answer else None
    button = Markup(
        '<span role="button" tabindex="0" aria-pressed="{}" data-action="look" data-key="{}" data-start="{}">'
        "{}</span>"
    )

    given = answer.question.start.get("prefill", "")

    def show(word: Word) -> Markup:
        text = word.text.lstrip() if word.start in (0, answer.final_start) and not given else word.text
        if word.is_markup:
            return Markup("<i></i><wbr>")  # a small gap
        before, core, after = text.partition(text.strip()) if text.strip() else (text, "", "")
        pressed = "true" if word == chosen else "false"
        return _join([before, core and button.format(pressed, answer.key, word.start, core), after])

    paragraph = Markup('<p class="answer" dir="auto">{}{}</p>')
    thought = [word for word in answer.words if word.start < answer.final_start]
    start = Markup('<em class="thought">{}</em>').format(given) if given else ""
    final = paragraph.format(start, _join(map(show, answer.words[len(thought) :])))
    if not thought:
        return final
    return Markup('<details class="reasoning"{}><summary>Reasoning, {}</summary>{}</details>{}').format(
        " open" * (chosen in thought),
        _count(answer.final_start, "token"),
        paragraph.format("", _join(map(show, thought))),
        final,
    )


def _map_caption(attention: WordAttention) -> Markup:
    if attention.image_share is None:
        caption = Markup('<p>Saliency for <b>{}</b></p><p class="how">{}</p>')
        return caption.format(attention.word.text.strip(), attention.legend)
    return Markup(
        '<p>Attention for <b>{0}</b></p><p class="share"><meter value="{1:.4f}"></meter>'
        "<b>{1:.1%}</b> on the picture</p>"
        '<p class="how">{2}</p>'
    ).format(attention.word.text.strip(), attention.image_share, attention.legend)


def _region_list(answer: Answer) -> Markup:
    line = Markup("<p><b>{}</b> {}</p>")
    return _join(
        line.format(region.label, position_text(region)) for region in answer.result._reading.regions
    )


def _card_rows(answer: Answer, first: Answer) -> list[tuple[str, str]]:
    """What took effect, and what came of it."""
    result, rows = answer.result, []
    for item in result.settings["media"]:
        rows.append(("Seen as", "{}×{} px".format(*item["size"])))
        if "nframes" in item:
            rows.append(("", _count(item["nframes"], "frame")))
        rows.append(("", _count(item["tokens"], "token")))
    sampled = "T {temperature:g}, top p {top_p:g}, seed {seed}".format(**result.settings)
    rows.append(("Sampling", sampled if result.settings["temperature"] else "greedy"))
    rows.append(("Answer", f"{_count(len(result.tokens), 'token')}, {result.timings['total']:.2f} s"))
    if answer is first:
        rows.append(("Against A", "–"))
    else:
        ours, theirs = result.outputs[0].token_ids, first.result.outputs[0].token_ids
        shared = next(
            (i for i, (a, b) in enumerate(zip(ours, theirs)) if a != b), min(len(ours), len(theirs))
        )
        rows.append(("Against A", "the same" if ours == theirs else f"parts at token {shared}"))
    return rows + [("Note", note) for note in _notes(answer)]


def _notes(answer: Answer) -> list[str]:
    ending = _ENDINGS.get(answer.finish_reason or "")
    if answer.parts.final is None:
        ending = f"{ending or 'ended'}, inside its reasoning"
    unused = [f"{name} had no effect" for name in answer.question.unused]
    return [note for note in (ending, *unused, answer.result.box_warning) if note]


def _hint(text: str) -> Markup:
    return Markup('<p class="hint">{}</p>').format(text)


def _describe(file: Attachment) -> str:
    return "{}×{}".format(*file.size) + (" video" if file.kind == "video" else "")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _join(parts: Iterable[str]) -> Markup:
    return Markup().join(parts)
