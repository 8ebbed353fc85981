"""One sample of an answer, in vLLM's shape."""

from __future__ import annotations

from dataclasses import dataclass

from workbench.engine.request import Completion, Scored
from workbench.models.tokenizer import Tokenizer


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]  # a final stop token included
    cumulative_logprob: float
    logprobs: list[dict[int, Logprob]] | None  # per step, if asked for: the chosen token, then the likeliest
    finish_reason: str  # "stop", "length" or "abort"
    stop_reason: int | str | None

    @classmethod
    def of(cls, index: int, done: Completion, tokenizer: Tokenizer, with_logprobs: bool) -> CompletionOutput:
        logprobs = [logprob_table(token, tokenizer) for token in done.tokens] if with_logprobs else None
        total = sum(token.logprob for token in done.tokens)
        return cls(index, done.text, done.token_ids, total, logprobs, done.finish_reason, done.stop_reason)


def logprob_table(token: Scored, tokenizer: Tokenizer) -> dict[int, Logprob]:
    table = {token.token_id: Logprob(token.logprob, token.rank, tokenizer.decode([token.token_id]))}
    for rank, (token_id, logprob) in enumerate(token.top, 1):
        table.setdefault(token_id, Logprob(logprob, rank, tokenizer.decode([token_id])))
    return table
