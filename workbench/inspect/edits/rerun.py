"""Ask again, with one thing changed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from workbench.checks import check_int, check_names
from workbench.errors import InputError
from workbench.inspect.edits.donors import DonorReader
from workbench.inspect.edits.interventions import Intervention
from workbench.inspect.edits.pixels import Painted
from workbench.models.template import Part
from workbench.params import ANSWER_NAMES, SAMPLING_NAMES
from workbench.prompt import Kind, Prompt
from workbench.runtime.conversation import next_query
from workbench.runtime.core import Runtime
from workbench.runtime.parsing import media_item
from workbench.runtime.query import MEDIA_NAMES, Chat, MediaItem, Query
from workbench.runtime.run import Run
from workbench.taps import Tap


def rerun(run: Run, edits: Sequence[Any], settings: Mapping[str, Any]) -> Run:
    """`run` under its own edits and these, and under other settings, a `prompt` or `media`."""
    return _answer(prepare(run, [*run.query.edits, *edits], settings))


def follow_up(run: Run, prompt: Any, media: Any, settings: Mapping[str, Any]) -> Run:
    """The next turn of `run`'s conversation, under the same edits."""
    return rerun(replace(run, query=next_query(run, prompt, media)), (), settings)


def control(run: Run) -> Run:
    """`run` with each edited region moved to where none was."""
    if not any(edit.target.box for edit in run.query.edits):
        raise InputError("No region was edited, so there is no control: use r.but(wb.occlude(box)).control.")
    return _answer(prepare(run, moved_elsewhere(run.query.edits, run.prompt), {}))


def moved_elsewhere(edits: Sequence[Intervention], prompt: Prompt) -> list[Intervention]:
    targets = [edit.target for edit in edits if edit.target.box]
    return [replace(e, target=e.target.elsewhere(prompt, targets)) if e.target.box else e for e in edits]


def read_edits(given: Any) -> list[Intervention]:
    """One edit, a list of them, or None."""
    edits = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for edit in edits:
        if not isinstance(edit, Intervention):
            raise InputError(
                f"A {type(edit).__name__} is not an edit: give what wb.occlude, knockout, ablate, patch, "
                "steer, hook or prune returns. Settings are keywords, as in but(temperature=0.7)."
            )
    return edits


def taps_of(
    edits: Sequence[Intervention],
    runtime: Runtime,
    prompt: Prompt,
    earlier: Sequence[Tap] = (),
    donors: DonorReader | None = None,
) -> list[Tap]:
    taps: list[Tap] = []
    for edit in edits:
        taps += edit.taps(runtime, prompt, [*earlier, *taps], donors)
    return taps


def after_answer(edits: Sequence[Intervention], answer_ids: Sequence[int]) -> list[Intervention]:
    """An edit keeps the answer that it was first applied to, so a rerun does not move it."""
    return [replace(e, answer_ids=tuple(answer_ids)) if e.answer_ids is None else e for e in edits]


def with_edits(
    runtime: Runtime, query: Query, edits: Sequence[Intervention], kinds: Sequence[Kind] | None = None
) -> Query:
    """The query with these edits in place of its own edits and captures."""
    edits = after_answer(edits, ())
    media = _painted(query.media, kinds or [item.source.kind for item in query.media], edits)
    taps = (lambda _, prompt: taps_of(edits, runtime, prompt),)
    return replace(query, media=media, taps=taps, edits=tuple(edits))


def prepare(run: Run, edits: Sequence[Any], settings: Mapping[str, Any]) -> Run:
    """`run`'s request, not yet answered, with these edits in place of its own."""
    edits = after_answer(read_edits(edits), run.answer_ids)
    check_names("setting", settings, ("prompt", "media", *SAMPLING_NAMES, *MEDIA_NAMES, *ANSWER_NAMES))
    runtime, query, settings = run.runtime, run.query, dict(settings)
    kinds = [span.visual.kind for span in run.prompt.spans]
    if "media" in settings:
        query = _with_media(query, settings.pop("media"))
        if isinstance(query.body, Chat):
            kinds = [item.source.kind for item in query.media]
    if "prompt" in settings:
        query = _with_prompt(query, settings.pop("prompt"))
    # Captures that were declared with the first request are not made again: they may name its files.
    query = with_edits(runtime, query, edits, kinds)
    return Run.prepare(runtime, query.with_settings(settings), run.params.seed)


def _answer(run: Run) -> Run:
    return run.answered(run.runtime.engine.run(run.requests()))


def _painted(
    items: Sequence[MediaItem], kinds: Sequence[Kind], edits: Sequence[Intervention]
) -> tuple[MediaItem, ...]:
    """`kinds` is in the prompt's order, by which edits count. A raw request lists its pictures first."""
    unplaced = {kind: [n for n, item in enumerate(items) if item.source.kind == kind] for kind in kinds}
    order = [unplaced[kind].pop(0) for kind in kinds]
    boxes: list[list[Any]] = [[] for _ in items]
    for edit in edits:
        if edit.make_taps is None:
            if not items:
                raise InputError("The prompt has no picture or video to occlude: ask again with one.")
            media = check_int("media", edit.target.media, -len(items), len(items) - 1)
            boxes[order[media]].append((edit.target, edit.fill))
    clean = (item.source.clean if isinstance(item.source, Painted) else item.source for item in items)
    return tuple(
        replace(item, source=Painted(source, own) if own else source)
        for item, source, own in zip(items, clean, boxes)
    )


def _with_prompt(query: Query, prompt: Any) -> Query:
    """The text of the last user turn, or the whole of a raw prompt."""
    if not isinstance(prompt, str):
        raise InputError(f"The prompt must be text, not a {type(prompt).__name__}.")
    if not isinstance(query.body, Chat):
        return replace(query, body=prompt)
    last = _last_question(query.body)
    parts = query.body.turns[last].parts
    texts = [n for n, part in enumerate(parts) if part.kind in ("text", "markup")]
    media = [part for n, part in enumerate(parts) if n not in texts]
    at = texts[-1] + 1 - len(texts) if texts else len(media)  # where the last text stood among them
    return _with_parts(query, last, [*media[:at], Part("text", prompt), *media[at:]])


def _with_media(query: Query, given: Any) -> Query:
    """Media of the same kinds take the places, and the settings, of the old."""
    listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
    items = [media_item(entry) for entry in listed]
    if [item.source.kind for item in items] == [item.source.kind for item in query.media]:
        kept = (replace(new, options=new.options.over(old.options)) for new, old in zip(items, query.media))
        return replace(query, media=tuple(kept))
    if isinstance(query.body, Chat):
        last = _last_question(query.body)
        parts = query.body.turns[last].parts
        texts = [part for part in parts if part.kind in ("text", "markup")]
        if len(parts) - len(texts) == len(query.media):
            query = _with_parts(query, last, [*(Part(item.source.kind) for item in items), *texts])
            return replace(query, media=tuple(items))
    kinds = ", ".join(item.source.kind for item in query.media) or "none"
    raise InputError(
        f"This prompt has fixed places for its media ({kinds}): give one of each, in that order."
    )


def _last_question(chat: Chat) -> int:
    asked = [index for index, turn in enumerate(chat.turns) if turn.role == "user"]
    if not asked:
        raise InputError("The conversation has no user turn to change: call llm.chat with new messages.")
    return asked[-1]


def _with_parts(query: Query, turn: int, parts: Sequence[Part]) -> Query:
    assert isinstance(query.body, Chat)
    turns = list(query.body.turns)
    turns[turn] = replace(turns[turn], parts=tuple(parts))
    return replace(query, body=replace(query.body, turns=tuple(turns)))
