"""A sequence together with its answer so far, and the rules for when it ends."""

from __future__ import annotations

from collections import Counter
from concurrent.futures import Future
from functools import cached_property
from time import perf_counter

import numpy as np
from torch import Tensor

from workbench.engine.detokenizer import Detokenizer
from workbench.engine.request import Completion, FinishReason, Request, Scored, Update
from workbench.engine.sequence import Sequence
from workbench.layers.tapping import Tapper
from workbench.models.tokenizer import Tokenizer
from workbench.taps import Capture


class Job(Sequence):
    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        super().__init__(request)
        self.future: Future[Completion] = Future()
        self.tapper = Tapper(request.taps) if request.taps else None
        self.features: dict[int, Tensor] = {}  # of the visuals that its prefill is in the middle of
        self.sampled: list[Scored] = []
        self.counts: Counter[int] = Counter()  # of the sampled ids
        self.scores: dict[int, Scored] = {}  # by token index
        self.finish_reason: FinishReason | None = None if request.max_tokens else "length"
        self.encode_seconds = 0.0
        self.started: float | None = None
        self._created = perf_counter()
        self._first_token_at: float | None = None
        self._stop_reason: int | str | None = None
        self._tokenizer = tokenizer
        self._text = Detokenizer(request.params.stop or ())
        # Captures cover the answer's last token too, which takes one more step.
        self._reads_all = not request.max_tokens or any(isinstance(tap, Capture) for tap in request.taps)

    @cached_property
    def given_ids(self) -> np.ndarray:
        """The distinct ids that came before the sampled ones."""
        return np.unique(self.token_ids[: self.num_given])

    @property
    def wants_token(self) -> bool:
        """Whether the step that was just scheduled ends in sampling."""
        return self.finish_reason is None and self.num_computed == len(self)

    @property
    def done(self) -> bool:
        return self.finish_reason is not None and (self.num_computed == len(self) or not self._reads_all)

    def append(self, token: Scored) -> None:
        request, params = self.request, self.request.params
        self._first_token_at = self._first_token_at or perf_counter()
        self.token_ids.append(token.token_id)
        self.sampled.append(token)
        self.counts[token.token_id] += 1
        text = ""
        if token.token_id in request.stop_token_ids:
            self.finish_reason = "stop"
            self._stop_reason = token.token_id if token.token_id in (params.stop_token_ids or ()) else None
        elif not (params.skip_special_tokens and self._tokenizer.is_special(token.token_id)):
            data = self._tokenizer.token_bytes(token.token_id)
            text = self._text.add(data, may_stop=len(self.sampled) > params.min_tokens)
            if self._text.stopped_by is not None:
                self.finish_reason, self._stop_reason = "stop", self._text.stopped_by
        if self.finish_reason is None and len(self.sampled) >= request.max_tokens:
            self.finish_reason = "length"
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

    def _notify(self, text: str, token: Scored | None) -> None:
        if self.finish_reason is not None:
            text += self._text.flush()
        if self.request.on_update is not None:
            self.request.on_update(Update(self.request.sample, text, token, self.finish_reason))
