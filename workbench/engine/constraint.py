"""Which tokens may come next in a constrained answer. llguidance does the matching."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.errors import InputError
from workbench.grounding.reasoning import CLOSE, OPEN
from workbench.models.tokenizer import Tokenizer

_CLOSE = CLOSE.encode()
_GAP = 2  # newlines that a model may write between its reasoning and its answer


class Vocabulary:
    """A model's tokens as llguidance sees them. It is made once for a model, on first use."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_token_ids: Collection[int]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        if not stop_token_ids:
            raise InputError("The model has no end token, so a constrained answer could never finish.")
        self._tokenizer = tokenizer
        self.stops = sorted(stop_token_ids)
        # What each token adds to an answer's text.
        self.texts = [
            b"" if tokenizer.is_special(token) or token in stop_token_ids else tokenizer.token_bytes(token)
            for token in range(size)
        ]
        self.newlines = {token: len(text) for token, text in enumerate(self.texts) if set(text) == {10}}
        self._overshoots: dict[int, list[int]] = {}
        # TokenizerWrapper reads the next four. No grammar matches a token that it is told is special.
        hidden = (b"", OPEN.encode(), _CLOSE)
        self.special_token_ids = [token for token, text in enumerate(self.texts) if text in hidden]
        self.tokens = [b"\xff<[%d]>" % i if text in hidden else text for i, text in enumerate(self.texts)]
        self.eos_token_id, self.bos_token_id = self.stops[0], None
        self._ids = {text: token for token, text in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))
        self.compiled = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly these bytes. Text that a grammar forces is written in them."""
        ids = self._tokenizer.encode_text(data.decode(errors="ignore"))
        if all(token < len(self.tokens) for token in ids) and b"".join(self.tokens[i] for i in ids) == data:
            return ids
        # The tokenizer has normalised the text, or put a space before it.
        ids = []
        while data:
            sizes = range(min(len(data), self._longest), 0, -1)
            if not (size := next((size for size in sizes if data[:size] in self._ids), 0)):
                break
            ids.append(self._ids[data[:size]])
            data = data[size:]
        return ids

    def overshoots(self, written: int) -> list[int]:
        """After that many bytes of `</think>`, the tokens that would end the tag and begin the answer."""
        if written not in self._overshoots:
            rest = _CLOSE[written:]
            self._overshoots[written] = [
                token
                for token, text in enumerate(self.texts)
                if text.startswith(rest) and text[len(rest) :].strip(b"\n")
            ]
        return self._overshoots[written]


@dataclass(frozen=True)
class Constraint:
    """A compiled grammar, which the samples of a request share."""

    vocabulary: Vocabulary
    matcher: Any  # an LLMatcher at its start
    after_reasoning: bool  # the prompt leaves a `<think>` open, and the grammar begins where that ends

    @classmethod
    def compile(cls, grammar: str, vocabulary: Vocabulary, after_reasoning: bool) -> Constraint:
        from llguidance import LLMatcher

        matcher = LLMatcher(vocabulary.compiled, grammar, log_level=0)
        matcher.compute_bitmask()  # this finds a grammar that nothing matches
        _check(matcher)
        return cls(vocabulary, matcher, after_reasoning)


class ConstraintState:
    """How far one answer has come. It moves only when a token is read, so recomputing leaves it alone."""

    def __init__(self, constraint: Constraint) -> None:
        self._vocabulary, self._matcher = constraint.vocabulary, constraint.matcher.deep_copy()
        self._reasoning = constraint.after_reasoning
        self._recent = b""  # the end of the reasoning so far
        self._gap = 0  # newlines that may still come before the answer

    def forbidden(self) -> np.ndarray:
        """bool [vocabulary]: the tokens that may not come next."""
        vocabulary = self._vocabulary
        size = len(vocabulary.texts)
        if self._reasoning:
            mask = np.zeros(size, bool)
            mask[vocabulary.stops] = True
            for written in range(1, len(_CLOSE)):
                if self._recent.endswith(_CLOSE[:written]):
                    mask[vocabulary.overshoots(written)] = True
            return mask
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(~bits, count=size, bitorder="little").view(bool)
        mask[vocabulary.stops] = mask[vocabulary.eos_token_id]
        if self._gap:
            mask[[token for token, count in vocabulary.newlines.items() if count <= self._gap]] = False
        return mask

    def advance(self, token: int) -> None:
        """Raises an InputError if the grammar has failed, so that no invalid answer finishes."""
        vocabulary = self._vocabulary
        if self._reasoning:
            self._recent = self._recent[-len(_CLOSE) :] + vocabulary.texts[token]
            if _CLOSE in self._recent:
                self._reasoning = False
                self._gap = max(0, _GAP - len(self._recent.partition(_CLOSE)[2]))
        elif vocabulary.newlines.get(token, _GAP + 1) <= self._gap:
            self._gap -= vocabulary.newlines[token]
        else:
            self._gap = 0
            self._matcher.consume_token(vocabulary.eos_token_id if token in vocabulary.stops else token)
            _check(self._matcher)


def _check(matcher: Any) -> None:
    if matcher.is_error():
        cause = matcher.get_error().strip().partition("\n")[0]
        raise InputError(f"The answer cannot follow its constraint ({cause}): simplify the constraint.")
