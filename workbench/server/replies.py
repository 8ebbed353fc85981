"""Answers in OpenAI's shapes, whole or chunk by chunk."""

import codecs
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from workbench.engine.request import Scored, Update
from workbench.grounding import Box, Point
from workbench.grounding.reasoning import UNFINISHED, ReasoningSplitter
from workbench.models.tokenizer import Tokenizer
from workbench.runtime.answer import answer_parts, read_regions
from workbench.runtime.run import Run
from workbench.server.protocol import Body

Json = dict[str, Any]
_MINUS_INF = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@dataclass
class Reply(ABC):
    """One request's reply. Choices are numbered prompt by prompt, then sample by sample."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    request_id: str
    model: str
    body: Body
    tokenizer: Tokenizer
    cautions: list[str]
    start: str  # the beginning of a chat's answer that its prompt gave

    def __post_init__(self) -> None:
        self._head = {"id": self.request_id, "created": int(time.time()), "model": self.model}

    def whole(self, runs: Sequence[Run]) -> Json:
        samples = [run.answered([done]) for run in runs for done in run.completions]
        choices = [
            self._choice(index, sample.completions[0].text, sample.completions[0].tokens, sample)
            for index, sample in enumerate(samples)
        ]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": usage(runs)}

    def opening(self) -> list[Json]:
        return []

    def chunks(self, index: int, update: Update, finished: Run | None) -> list[Json]:
        """`finished` comes with a choice's last update, and holds that sample alone."""
        if not (update.text or finished or self.body.top_count is not None or self.body.return_token_ids):
            return []
        return [
            self._chunk([self._choice(index, update.text, [update.token] if update.token else [], finished)])
        ]

    def closing(self, runs: Sequence[Run]) -> list[Json]:
        return [self._chunk([]) | {"usage": usage(runs)}] if self.body.stream_options.include_usage else []

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = {**self._head, "object": self.chunk_object, "choices": choices}
        return chunk | {"usage": None} if self.body.stream_options.include_usage else chunk

    def _choice(self, index: int, text: str, tokens: Sequence[Scored], finished: Run | None) -> Json:
        logprobs = None if self.body.top_count is None else self._logprobs(index, tokens)
        body = self._text(index, text, finished is not None)
        choice = {"index": index, **body, "logprobs": logprobs, "finish_reason": None}
        if self.body.return_token_ids:
            choice["token_ids"] = [token.token_id for token in tokens]
        if finished is not None:
            [done], (regions, warning) = finished.completions, read_regions(finished)
            choice["finish_reason"], choice["stop_reason"] = done.finish_reason, done.stop_reason
            choice["boxes"] = [_region(region) for region in regions if isinstance(region, Box)]
            choice["points"] = [_region(region) for region in regions if isinstance(region, Point)]
            choice["warnings"] = [*self.cautions, *filter(None, [warning])]
            if answer_parts(finished).final is None:
                choice["warnings"].append(UNFINISHED)
            if self.body.return_token_ids:
                choice["prompt_token_ids"] = finished.prompt.token_ids
        return choice

    def _token_text(self, token_id: int) -> str:
        """A different string for every token, even one that is part of a character or has no text."""
        return (
            self.tokenizer.token_bytes(token_id).decode(errors="backslashreplace") or f"token_id:{token_id}"
        )

    @abstractmethod
    def _text(self, index: int, text: str, last: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, tokens: Sequence[Scored]) -> Json: ...


class ChatReply(Reply):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._splitters = [ReasoningSplitter(self.start) for _ in range(self.body.n)]

    def opening(self) -> list[Json]:
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk([{"index": index, **choice}]) for index in range(self.body.n)]

    def _text(self, index: int, text: str, last: bool) -> Json:
        splitter = self._splitters[index]
        thought, content = splitter.add(text, last)
        reasoning = thought if thought and self.body.include_reasoning else None
        if self.body.stream:
            delta = {"reasoning": reasoning} if reasoning else {}
            return {"delta": delta if delta and not content else {**delta, "content": content}}
        final = None if splitter.reasoning else content
        return {"message": {"role": "assistant", "content": final, "refusal": None, "reasoning": reasoning}}

    def _logprobs(self, index: int, tokens: Sequence[Scored]) -> Json:
        content = [
            self._entry(token.token_id, token.logprob)
            | {"top_logprobs": [self._entry(*alternative) for alternative in token.top]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token_id: int, logprob: float) -> Json:
        data = self.tokenizer.token_bytes(token_id)
        return {"token": self._token_text(token_id), "logprob": max(logprob, _MINUS_INF), "bytes": list(data)}


class TextReply(Reply):
    whole_object = chunk_object = "text_completion"

    def __post_init__(self) -> None:
        super().__post_init__()
        # Each choice's length so far, in characters. A character can span several tokens and chunks.
        self._lengths: Counter[int] = Counter()
        self._decoders: dict[int, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )

    def _text(self, index: int, text: str, last: bool) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, tokens: Sequence[Scored]) -> Json:
        data, offsets = self.tokenizer.token_bytes, []
        for token in tokens:
            offsets.append(self._lengths[index])
            if self.body.skip_special_tokens is False or not self.tokenizer.is_special(token.token_id):
                self._lengths[index] += len(self._decoders[index].decode(data(token.token_id)))
        return {
            "tokens": [self._token_text(token.token_id) for token in tokens],
            "token_logprobs": [max(token.logprob, _MINUS_INF) for token in tokens],
            "top_logprobs": [
                {
                    self._token_text(token_id): max(logprob, _MINUS_INF)
                    for token_id, logprob in (*token.top, (token.token_id, token.logprob))
                }
                for token in tokens
            ],
            "text_offset": offsets,
        }


def usage(runs: Sequence[Run]) -> Json:
    prompt_tokens = sum(len(run.prompt) for run in runs)
    answer_tokens = sum(len(done.tokens) for run in runs for done in run.completions)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": answer_tokens,
        "total_tokens": prompt_tokens + answer_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(run.completions[0].num_cached_tokens for run in runs)},
    }


def _region(region: Box | Point) -> Json:
    # The span counts special tokens, which the client's text usually lacks.
    return {name: value for name, value in asdict(region).items() if name != "span"}
