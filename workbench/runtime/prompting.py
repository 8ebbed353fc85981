"""Turn a query into the immutable prompt that the engine runs. This happens on the caller's thread."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.cautions import caution
from workbench.errors import ContextLengthError, InputError
from workbench.media import MediaOptions
from workbench.models.family import Expansion, Family
from workbench.models.template import Part, Turn
from workbench.models.tokenizer import Tokenizer
from workbench.prompt import Kind, Prompt, Span, Visual
from workbench.runtime.query import Chat, Query, check_thinking

DEFAULT_MEDIA_LIMIT = 4096  # of each kind in one prompt
# A video's default size leaves this much of the context for the answer.
_ANSWER_TOKENS = 512


@dataclass(frozen=True)
class PromptBuilder:
    family: Family
    context: int
    defaults: MediaOptions
    limits: Mapping[str, int]  # limit_mm_per_prompt

    def build(self, query: Query) -> Prompt:
        kinds = [item.source.kind for item in query.media]
        check_thinking(self.family, query.thinking)
        defaults = self.defaults.over(self.family.prepare_media(kinds))
        self._check_counts(kinds)
        self._check_settings(query, kinds)
        ids = self._tokenize(query, kinds)
        expanded = not isinstance(query.body, Chat | str) and self.family.is_expanded(ids)
        places = None if expanded else self._find_placeholders(ids, kinds)
        if places is None and isinstance(query.body, Chat | str):
            raise self._mismatch_error(ids, kinds, isinstance(query.body, Chat))
        visuals, expansions = self._fit(query, defaults, 0 if places is None else len(ids))
        if places is None:
            if (places := _find_expanded(ids, expansions)) is None:
                raise self._mismatch_error(ids, kinds)
            expansions = [
                replace(e, token_ids=ids[places[i]], lead="", trail="") for i, e in enumerate(expansions)
            ]
        self._check_partial_placeholders(ids, places.values())
        prompt = _assemble(self.family.tokenizer, ids, places, visuals, expansions)
        if len(prompt) >= self.context:
            costs = [len(expansion.token_ids) for expansion in expansions]
            raise self._too_long(query, len(prompt) - sum(costs), kinds, costs)
        stretches = self.family.two_way_stretches(prompt.spans, len(prompt))
        return replace(prompt, ntk_level=self.family.spec.rope.ntk_level(len(prompt)), stretches=stretches)

    def _check_counts(self, kinds: Sequence[Kind]) -> None:
        for kind, count in Counter(kinds).items():
            if count > (limit := self.limits.get(kind, DEFAULT_MEDIA_LIMIT)):
                raise InputError(
                    f"The prompt has {_counted(count, kind)} but the limit is {limit}: "
                    f"send fewer, or load with limit_mm_per_prompt={{{kind!r}: {count}}}."
                )

    def _check_settings(self, query: Query, kinds: Sequence[Kind]) -> None:
        effective = self.family.media_settings
        unused = query.options.given().keys() - set().union(*(effective[kind] for kind in kinds))
        for item in query.media:
            unused |= item.options.given().keys() - effective[item.source.kind]
        if unused:
            what = " and ".join(sorted({f"{kind}s" for kind in kinds})) or "a prompt without media"
            name = self.family.title
            caution(f"{', '.join(sorted(unused))}: no effect on {what} in {name}.")

    def _tokenize(self, query: Query, kinds: Sequence[Kind]) -> list[int]:
        family, body = self.family, query.body
        if isinstance(body, Chat):
            self._check_text("".join(map(_kept_text, body.turns)), len(body.turns))
            return family.encode_chat(body.turns, **self._template_variables(body.variables))
        if isinstance(body, str):
            self._check_text(body)
            markup = (family.turn_marker, *family.placeholders.values())
            if kinds and not any(marker in body for marker in markup):
                caution(
                    "The prompt has media but no placeholder, so it was put into the chat template. "
                    f"Use chat(), or write {family.raw_placeholders[kinds[0]]} where the {kinds[0]} goes."
                )
                turn = Turn("user", (*map(Part, kinds), Part("text", body)))
                return family.encode_chat([turn], add_generation_prompt=True)
        ids = family.encode_raw(body) if isinstance(body, str) else list(body)
        if not ids:
            raise InputError("The prompt is empty: give some text.")
        if max(ids) >= family.spec.vocab_size:
            raise InputError(f"Token id {max(ids)} is outside the vocabulary of {family.spec.vocab_size}.")
        return ids

    def _template_variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The variables that the chat template reads. Each of the others gets a warning."""
        variables = dict(given)
        for name in given.keys() - {"add_generation_prompt", "continue_final_message"}:
            if name in ("messages", *self.family.tokenizer.template_tokens):
                raise InputError(f"chat_template_kwargs cannot set {name!r}, which is supplied: remove it.")
            if not self.family.template_reads(name):
                caution(f"chat_template_kwargs: the chat template does not use {name!r}.")
                del variables[name]
        return variables

    def _check_text(self, text: str, turns: int = 0) -> None:
        """Refuse a text that cannot fit, without tokenising all of it. Each turn takes a token or more."""
        if len(text) > 128 * self.context:  # no token here is longer
            raise self._refusal(f"The prompt has {len(text):,} characters", "Shorten the text")
        count = turns
        # A shorter text is likely to fit, so it is tokenised only once.
        if len(text) > 4 * self.context:
            count += self.family.tokenizer.count_at_least(text, self.context)
        if count >= self.context:
            raise self._refusal(f"The prompt's text takes over {count:,} tokens", "Shorten the text")

    def _check_enlargement(self, options: MediaOptions) -> None:
        """Refuse a least area that cannot fit, since enlarging a picture to it could take gigabytes."""
        budget = self.family.budget
        if budget is None or options.min_pixels is None or options.resized_height:
            return
        if (tokens := options.min_pixels // budget.factor**2) >= self.context:
            cause = f"min_pixels={options.min_pixels} asks for {tokens:,} tokens or more for a picture"
            raise self._refusal(cause, "Lower min_pixels")

    def _placeholders_in(self, ids: list[int]) -> Iterator[tuple[slice, list[Kind]]]:
        """Each placeholder, with the kinds that it can stand for."""
        kinds_by_ids: dict[tuple[int, ...], list[Kind]] = {}
        for kind, markup in self.family.placeholders.items():
            kinds_by_ids.setdefault(tuple(self.family.tokenizer.encode(markup)), []).append(kind)
        first_ids = {placeholder[0] for placeholder in kinds_by_ids}
        for start in (index for index, token in enumerate(ids) if token in first_ids):
            for placeholder, kinds in kinds_by_ids.items():
                if tuple(ids[start : start + len(placeholder)]) == placeholder:
                    yield slice(start, start + len(placeholder)), kinds

    def _find_placeholders(self, ids: list[int], kinds: Sequence[Kind]) -> dict[int, slice] | None:
        """Each item's place, in the prompt's order, or None if items and placeholders do not pair up."""
        places, unplaced = {}, list(range(len(kinds)))
        for place, allowed in self._placeholders_in(ids):
            item = next((index for index in unplaced if kinds[index] in allowed), None)
            if item is None:
                return None
            unplaced.remove(item)
            places[item] = place
        return None if unplaced else places

    def _mismatch_error(self, ids: list[int], kinds: Sequence[Kind], templated: bool = False) -> InputError:
        # In some families a video takes a picture's placeholder, so both are counted by its markup.
        markup = self.family.placeholders
        found = Counter(markup[allowed[0]] for _, allowed in self._placeholders_in(ids))
        given = Counter(markup[kind] for kind in kinds)
        kind = next(kind for kind in (*kinds, *markup) if found[markup[kind]] != given[markup[kind]])
        places, items = found[markup[kind]], given[markup[kind]]
        noun = kind if items == kinds.count(kind) else "item"
        remedy = f"write {self.family.raw_placeholders[kind]} once per {noun}"
        if templated and places < items:
            remedy = "the chat template left some out, so put media in user messages only"
        return InputError(
            f"The prompt has {_counted(places, f'{kind} placeholder')} but {_counted(items, noun)}: {remedy}."
        )

    def _check_partial_placeholders(self, ids: list[int], places: Iterable[slice]) -> None:
        """Part of a placeholder, such as <img>path</img>, would leave the model answering about nothing."""
        inside = [token for place in places for token in ids[place]]
        for kind, mark in self.family.placeholder_marks.items():
            token = self.family.tokenizer.special_ids[mark]
            if ids.count(token) > inside.count(token):
                raise InputError(
                    f"The prompt has {mark} with no {kind} for it: write "
                    f"{self.family.raw_placeholders[kind]} once per {kind}, "
                    "and pass each in multi_modal_data."
                )

    def _fit(
        self, query: Query, defaults: MediaOptions, text_tokens: int
    ) -> tuple[list[Visual], list[Expansion]]:
        """Pictures first, so that the videos can share what is left of the context."""
        items, shared = query.media, query.options.over(defaults)
        visuals: dict[int, Visual] = {}
        expansions: dict[int, Expansion] = {}
        used = text_tokens - len(items)
        for index in sorted(range(len(items)), key=lambda index: items[index].source.kind):
            if used >= self.context:
                done = sorted(expansions)
                costs = [len(expansions[i].token_ids) for i in done]
                raise self._too_long(
                    query, used - sum(costs), [items[i].source.kind for i in done], costs, len(items)
                )
            source = items[index].source
            room = self._video_token_budget(self.context - used, len(items) - len(visuals), source.presized)
            merged = items[index].options.over(shared).given()
            effective = merged.keys() & self.family.media_settings[source.kind]
            options = MediaOptions(**{name: merged[name] for name in effective})
            if source.kind == "image":
                self._check_enlargement(options)
            visuals[index] = source.fit(self.family, options, items[index].max_tokens or room)
            expansions[index] = self.family.expand(visuals[index])
            used += len(expansions[index].token_ids)
        return [visuals[i] for i in range(len(items))], [expansions[i] for i in range(len(items))]

    def _video_token_budget(self, left: int, videos: int, presized: bool) -> int:
        if presized:
            return left
        room = (left - min(_ANSWER_TOKENS, self.context // 8)) // videos
        # In whole hundreds where it can be, so that rewording a question seldom resizes its video.
        return room - room % 100 if room > 1000 else room

    def _too_long(
        self, query: Query, text: int, kinds: Sequence[Kind], costs: Sequence[int], items: int = 0
    ) -> InputError:
        listed = [f"{kind} {number}: {cost:,}" for number, (kind, cost) in enumerate(zip(kinds, costs), 1)]
        rest = max(items, len(listed)) - min(len(listed), 8)
        parts = ", ".join([f"text: {text:,}", *listed[:8], *([f"and {rest} more items"] if rest else [])])
        shared = query.options.over(self.defaults)
        given = {name for item in query.media for name in item.options.over(shared).given()}
        floors = [name for name in ("min_pixels", "resized_height", "resized_width") if name in given]
        remedy = "Lower max_pixels, fps or nframes" + "".join(f", and {name}" for name in floors)
        return self._refusal(
            f"The prompt takes {'over ' * bool(items)}{text + sum(costs):,} tokens ({parts})",
            remedy if sum(costs) > text else "Shorten the text",
        )

    def _refusal(self, cause: str, remedy: str) -> ContextLengthError:
        if self.context < self.family.spec.context:
            remedy += f", or raise max_model_len (up to {self.family.spec.context})"
        return ContextLengthError(
            f"{cause}, which leaves no room for an answer within the maximum context length, "
            f"max_model_len={self.context}. {remedy}."
        )


def _kept_text(turn: Turn) -> str:
    """A template may leave out the reasoning of an earlier answer."""
    text = "".join(part.text for part in turn.parts)
    return text.rpartition("</think>")[2] if turn.role == "assistant" else text


def _find_expanded(ids: list[int], expansions: Sequence[Expansion]) -> dict[int, slice] | None:
    """The places of items whose placeholders are expanded already, as in a result's prompt_token_ids."""
    places, unplaced, start = {}, list(range(len(expansions))), 0
    pads = {expansion.token_ids[expansion.feature_offsets[0]] for expansion in expansions}
    while start < len(ids):
        for item in unplaced:
            wanted = expansions[item].token_ids
            if ids[start] == wanted[0] and expansions[item].matches(ids[start : start + len(wanted)]):
                places[item] = slice(start, start := start + len(wanted))
                unplaced.remove(item)
                break
        else:
            if ids[start] in pads:
                return None
            start += 1
    return None if unplaced or not places else places


def _assemble(
    tokenizer: Tokenizer,
    ids: list[int],
    places: Mapping[int, slice],
    visuals: Sequence[Visual],
    expansions: Sequence[Expansion],
) -> Prompt:
    token_ids: list[int] = []
    positions, spans, next_position, cursor, trail = [], [], 0, 0, ""

    def append(tokens: list[int], relative: np.ndarray | None = None) -> None:
        nonlocal next_position
        relative = np.arange(len(tokens))[None].repeat(3, 0) if relative is None else relative
        token_ids.extend(tokens)
        positions.append(relative + next_position)
        # Past the furthest of all three axes: in a long video, that is time.
        next_position += int(relative.max(initial=-1)) + 1

    for item, place in places.items():
        append(tokenizer.join(trail, ids[cursor : place.start], expansions[item].lead))
        spans.append(Span(visuals[item], expansions[item].feature_offsets + len(token_ids)))
        append(expansions[item].token_ids, expansions[item].positions)
        cursor, trail = place.stop, expansions[item].trail
    append(tokenizer.join(trail, ids[cursor:], ""))
    return Prompt(tuple(token_ids), np.concatenate(positions, axis=1), next_position, tuple(spans))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
