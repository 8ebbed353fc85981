"""A finished run as a conversation: its messages, and the query for its next turn."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.errors import InputError
from workbench.grounding.reasoning import split_reasoning
from workbench.media.sources.files import MediaFile
from workbench.models.template import Part, Turn
from workbench.runtime.parsing import from_question
from workbench.runtime.query import Chat, MediaItem, Query
from workbench.runtime.run import Run


def messages_of(run: Run) -> list[dict[str, Any]]:
    """As `llm.chat` takes them. Each picture or video carries the settings that it was read with."""
    items = iter(run.query.media)
    messages = []
    for turn in _turns(run):
        content: Any = [
            {"type": part.kind, "text": part.text}
            if part.kind in ("text", "markup")
            else _media_part(run, next(items))
            for part in turn.parts
        ]
        if [part.kind for part in turn.parts] == ["text"]:
            content = turn.parts[0].text
        reasoning = {"reasoning_content": turn.reasoning} if turn.reasoning else {}
        messages.append({"role": turn.role, "content": content, **reasoning})
    return messages


def next_query(run: Run, prompt: Any, media: Any) -> Query:
    """The same sources and settings, without what shaped only the last answer: a constraint or a prefill."""
    turns, query, asked = _turns(run), run.query, from_question(media, prompt)
    assert isinstance(query.body, Chat) and isinstance(asked.body, Chat)
    variables = {**query.body.variables, "add_generation_prompt": True, "continue_final_message": False}
    # A longer prompt leaves a video less room, and it would be read again at another size.
    items = (
        replace(item, max_tokens=item.source.max_tokens_of(span.visual))
        for item, span in zip(query.media, run.prompt.spans)
    )
    return replace(
        query,
        body=Chat((*turns, *asked.body.turns), variables),
        media=(*items, *asked.media),
        params=replace(query.params, structured_outputs=None),
    )


def answer_turn(run: Run) -> Turn:
    """The answer with its given start and its box markers, so that it goes back in as it came out."""
    family, done = run.runtime.family, run.completions[0]
    tokenizer, text = family.tokenizer, done.text
    markers = {tokenizer.special_ids.get(name) for name in family.answer_markup}
    if markers.intersection(done.token_ids) or not (run.params.detokenize and run.params.skip_special_tokens):
        ids = done.token_ids[: -1 if isinstance(done.stop_reason, int) else None]
        text = tokenizer.decode(token for token in ids if token in markers or not tokenizer.is_special(token))
        text = text.partition(done.stop_reason)[0] if isinstance(done.stop_reason, str) else text
    # After a header such as "Assistant:", the template writes this space itself.
    if not run.given_start and not tokenizer.decode(run.prompt.token_ids[-1:])[-1:].isspace():
        text = text.removeprefix(" ")
    reasoning, final = split_reasoning(run.given_start + text)
    return Turn("assistant", (Part("text", final or ""),), reasoning or "")


def _turns(run: Run) -> tuple[Turn, ...]:
    chat = run.query.body
    if not isinstance(chat, Chat):
        raise InputError("A raw prompt has no messages to continue: ask with llm.ask or llm.chat.")
    return (*(chat.turns[:-1] if chat.prefill is not None else chat.turns), answer_turn(run))


def _media_part(run: Run, item: MediaItem) -> dict[str, Any]:
    source, given = item.source, item.options.over(run.query.options).given()
    settings = {name: given[name] for name in given if name in run.runtime.family.media_settings[source.kind]}
    if source.kind == "image":
        profile = settings.pop("colour_profile", None) or run.runtime.prompts.defaults.colour_profile
        return {"type": "image", "image": source.picture(profile or "ignore").copy(), **settings}
    if (video := source.content) is None:
        raise InputError("A message cannot hold a video that was painted over: use follow_up.")
    is_on_disk = isinstance(video, MediaFile) and isinstance(video.content, Path)
    return {"type": "video", "video": str(video.content) if is_on_disk else video, **settings}
