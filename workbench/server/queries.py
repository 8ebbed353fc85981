"""From a request's body to the queries that the runtime prepares."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from workbench.errors import InputError
from workbench.media import MediaOptions, parse_part
from workbench.models.family import Family
from workbench.models.template import Turn
from workbench.processor_kwargs import from_media_io_kwargs
from workbench.prompt import Kind
from workbench.runtime.core import Runtime
from workbench.runtime.parsing import from_messages, from_raw
from workbench.runtime.prompting import DEFAULT_MEDIA_LIMIT
from workbench.runtime.query import THINKING_SWITCH, Chat, Query
from workbench.server.fetching import Fetcher
from workbench.server.protocol import MAX_CHOICES, ChatBody, TextBody
from workbench.server.refusals import Refusal


def text_queries(body: TextBody) -> list[Query]:
    """`prompt` is a text, a list of token ids, or a list of either."""
    prompt = body.prompt
    prompts = prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
    if len(prompts) * body.n > MAX_CHOICES:
        message = f"{len(prompts)} prompts with n={body.n} make over {MAX_CHOICES} choices: send fewer."
        raise Refusal(400, message, "prompt")
    try:
        return [from_raw(one if isinstance(one, str) else {"prompt_token_ids": one}) for one in prompts]
    except InputError:
        message = "prompt must be a string, a list of token ids, or a list of either."
        raise Refusal(400, message, "prompt", "invalid_value") from None


def chat_query(body: ChatBody, runtime: Runtime, fetcher: Fetcher) -> Query:
    """With all its media fetched, but not yet decoded."""
    family = runtime.family
    with _blaming("mm_processor_kwargs"):
        options = MediaOptions.parse(body.mm_processor_kwargs)
        _check_effect(options, set().union(*family.media_settings.values()))
    with _blaming("media_io_kwargs"):
        video_options = MediaOptions(**from_media_io_kwargs(body.media_io_kwargs))
    counts: Counter[Kind] = Counter()

    def fetched(part: Any, where: str) -> Any:
        if isinstance(part, str) or (isinstance(part, dict) and part.get("type") == "markup"):
            return part
        with _blaming(where):
            if (parsed := parse_part(part)) is None:
                return part
            kind, source, own = parsed
            _check_effect(own, family.media_settings[kind])
            counts[kind] += 1
            if counts[kind] > (limit := runtime.prompts.limits.get(kind, DEFAULT_MEDIA_LIMIT)):
                raise InputError(
                    f"The limit on {kind}s in one prompt is {limit}: "
                    "send fewer, or start the server with a higher --limit-mm-per-prompt."
                )
            found = fetcher.fetch(kind, source)
        # Data URLs have no name of their own, and a decoding error has to say which one it means.
        found = found if isinstance(found, list) else replace(found, name=f"{where} ({found.name})")
        return {"type": kind, kind: found, **own.given()}

    messages = []
    for number, sent in enumerate(body.messages):
        # An answer that is sent back as history has empty lists for what it did not use.
        message = {key: value for key, value in sent.items() if key == "content" or value != []}
        if message.get("role") == "developer":
            message["role"] = "system"
        if isinstance(parts := message.get("content"), list):
            message["content"] = [
                fetched(part, f"messages[{number}].content[{index}]") for index, part in enumerate(parts)
            ]
        messages.append(message)

    variables = {
        **body.chat_template_kwargs,
        "add_generation_prompt": body.add_generation_prompt and not body.continue_final_message,
        "continue_final_message": body.continue_final_message,
    }
    if body.reasoning_effort == "none" and family.template_reads(THINKING_SWITCH):
        variables.setdefault(THINKING_SWITCH, False)
    with _blaming("messages"):
        query = from_messages(messages, variables)
        assert isinstance(query.body, Chat)
        _check_markup(query.body.turns, family)
    if counts.keys() == {"video"}:  # a family may honour a setting for pictures only
        with _blaming("mm_processor_kwargs"):
            _check_effect(options, family.media_settings["video"])
    return replace(query, options=options.over(video_options) if counts["video"] else options)


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise Refusal(400, f"{param}: {error}", param) from None


def _check_effect(options: MediaOptions, effective: Iterable[str]) -> None:
    """The library only warns of these, and a client would never see the warning."""
    if unused := sorted(options.given().keys() - effective - {"detail"}):  # which is only a hint
        raise InputError(f"{', '.join(unused)} has no effect on such media with this model: leave it out.")


def _check_markup(turns: Iterable[Turn], family: Family) -> None:
    """Markup may point at a box. It may not open a turn, since applications pass on their users' parts."""
    for turn in turns:
        if any(part.kind == "markup" for part in turn.parts):
            # Joined, because a token could be spelt across two parts.
            spelt = family.tokenizer.special_pattern.findall("".join(part.text for part in turn.parts))
            if others := set(spelt) - family.answer_markup:
                allowed = ", ".join(sorted(family.answer_markup)) or "none"
                raise InputError(
                    f"A message with a markup part cannot hold {min(others)}. Special tokens allowed: "
                    f"{allowed}. For a raw prompt, use /v1/completions."
                )
