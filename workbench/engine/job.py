"""A sequence together with its answer so far, and the rules for when it ends."""

from collections.abc import Collection
from concurrent.futures import Future
from functools import lru_cache
from time import perf_counter

import numpy as np
from torch import Tensor

from workbench.engine.constraint import ConstraintState
from workbench.engine.detokenizer import Detokenizer
from workbench.engine.request import Completion, FinishReason, Request, Scored, Update
from workbench.engine.scheduling.sequence import Sequence
from workbench.layers.tapping import Tapper
from workbench.models.tokenizer import Tokenizer
from workbench.taps import Capture, Tap


class Job(Sequence):
    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        future: Future[Completion] | None = None,
        recurrent_layers: Collection[int] = (),
    ) -> None:
        super().__init__(request, recurrent_layers)
        self.future = future or Future()
        self.tapper = Tapper(request.taps) if request.taps else None
        self.features: dict[int, Tensor] = {}  # of the visuals that its prefill is in the middle of
        words = request.params.bad_words
        self.bad_words = bad_word_ids(tuple(words), tokenizer) if words else ()
        self.constraint = ConstraintState(request.constraint) if request.constraint else None
        # What may follow depends on the last token, so the host has to see that before the next step.
        self.reads_each_token = bool(self.constraint) or any(len(word) > 1 for word in self.bad_words)
        self.sampled: list[Scored] = []
        self.scores: dict[int, Scored] = {}  # by token index
        self.finish_reason: FinishReason | None = None if request.max_tokens else "length"
        self.failed_alone = 0  # steps, since its last token
        self.encode_seconds = 0.0
        self.started: float | None = None
        self._created = perf_counter()
        self._first_token_at: float | None = None
        self._stop_reason: int | str | None = None
        self._tokenizer = tokenizer
        self._text = Detokenizer(request.params.stop or (), request.params.include_stop_str_in_output)
        # Where nobody watches the text, it is made in one go at the end, which costs the steps less.
        self._detokenizes_live = bool(request.params.stop) or request.on_update is not None

    def is_tapped(self, index: int, kind: type[Tap] = Tap) -> bool:
        """Whether a tap of that kind, in the decoder, covers the token."""
        indices = np.array([index])
        return any(
            isinstance(tap, kind) and not tap.in_vision and len(tap.rows_among(indices))
            for tap in self.request.taps
        )

    def wants_token(self, stop: int) -> bool:
        """Whether a step that computes up to `stop` ends in sampling."""
        return self.finish_reason is None and stop == len(self.token_ids)

    def is_done(self, stop: int) -> bool:
        """Once the answer has ended, after a step up to `stop`. A capture of its last token takes another."""
        return stop == len(self) or (bool(self.sampled) and not self.is_tapped(len(self) - 1, Capture))

    def expect(self, row: int) -> None:
        """A token has been sampled in that row. Unless it is the last, the next step can use it unread."""
        if len(self.token_ids) + 1 - self.num_given < self.request.max_tokens:
            self.token_ids.append(~row)

    def start_over(self) -> None:
        """Forget all that a failed step may have left. Recomputing the tokens records it again."""
        self._drop_unread()
        self.features.clear()
        if not self.sampled:
            self.scores.clear()
        if self.tapper is not None:
            self.tapper.clear()

    def _drop_unread(self) -> None:
        del self.token_ids[self.num_given + len(self.sampled) :]

    def append(self, token: Scored) -> None:
        request, sampled = self.request, self.sampled
        if self.constraint is not None:
            self.constraint.advance(token.token_id)
        if not sampled:
            self._first_token_at = perf_counter()
        index = self.num_given + len(sampled)
        self.token_ids[index : index + 1] = (token.token_id,)
        sampled.append(token)
        text = ""
        if token.token_id in request.stop_token_ids:
            named = token.token_id in (request.params.stop_token_ids or ())
            self.finish_reason, self._stop_reason = "stop", token.token_id if named else None
            if self._detokenizes_live:
                text = self._text.add(self._bytes_of(token), may_stop=False)
        elif self._detokenizes_live:
            text = self._text.add(self._bytes_of(token), may_stop=len(sampled) > request.params.min_tokens)
            if self._text.stopped_by is not None:
                self.finish_reason, self._stop_reason = "stop", self._text.stopped_by
        if self.finish_reason is None and len(sampled) >= request.max_tokens:
            self.finish_reason = "length"
        if self.finish_reason is not None or request.on_update is not None:
            self._notify(text, token)

    def abort(self) -> None:
        answering, self.finish_reason = self.finish_reason is None, "abort"
        if answering:
            self._notify("", None)

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        now = perf_counter()
        started, first_token = self.started or now, self._first_token_at or now
        return Completion(
            tokens=tuple(self.sampled),
            text=self._text.text,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            scores=tuple(self.scores[index] for index in sorted(self.scores)),
            recordings=self.tapper.recordings() if self.tapper else {},
            num_cached_tokens=self.num_cached or 0,
            timings={
                "queue": started - self._created,
                "encode": self.encode_seconds,
                "prefill": max(0.0, first_token - started - self.encode_seconds),
                "decode": now - first_token,
            },
        )

    def _bytes_of(self, token: Scored) -> bytes:
        params, is_stop = self.request.params, token.token_id in self.request.stop_token_ids
        if not params.detokenize or (is_stop and not params.include_stop_str_in_output):
            return b""
        if params.skip_special_tokens and self._tokenizer.is_special(token.token_id):
            return b""
        return self._tokenizer.token_bytes(token.token_id)

    def _notify(self, text: str, token: Scored | None) -> None:
        if self.finish_reason is not None:
            self._drop_unread()
            if not self._detokenizes_live:
                self._text.add(b"".join(map(self._bytes_of, self.sampled)))
            text += self._text.flush()
        if self.request.on_update is not None:
            self.request.on_update(Update(self.request.sample, text, token, self.finish_reason))


@lru_cache(maxsize=1)  # the samples of a request, and often a whole batch, have the same words
def bad_word_ids(words: tuple[str, ...], tokenizer: Tokenizer) -> tuple[tuple[int, ...], ...]:
    """As in vLLM: each word, and the word after a space if that takes as many tokens."""
    found = []
    for word in words:
        bare, spaced = (tuple(tokenizer.encode(space + word.lstrip())) for space in ("", " "))
        found += [bare, spaced] if len(spaced) == len(bare) and spaced[0] != bare[0] else [bare]
    return tuple(found)
