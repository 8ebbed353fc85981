"""What goes into the engine, and what comes out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from workbench.engine.constraint import Constraint
from workbench.params import SamplingParams
from workbench.prompt import Prompt
from workbench.taps import Capture, Recording, Tap

FinishReason = Literal["stop", "length", "abort"]


class Scored(NamedTuple):
    """A token under the raw distribution, before any penalty, temperature or truncation."""

    token_id: int
    logprob: float
    rank: int  # 1 is the likeliest
    top: tuple[tuple[int, float], ...] = ()  # the likeliest ids with their logprobs


@dataclass(frozen=True)
class Update:
    """One step of an answer. The texts of all updates join to the final text."""

    sample: int
    text: str
    token: Scored | None
    finish_reason: FinishReason | None


@dataclass(frozen=True)
class Request:
    """One sequence to run, already validated. The engine reads neither `params.n` nor `params.seed`."""

    prompt: Prompt
    params: SamplingParams
    max_tokens: int  # 0 only reads the tokens, for their taps and scores
    stop_token_ids: frozenset[int] = frozenset()
    seed: int = 0
    sample: int = 0
    taps: tuple[Tap, ...] = ()
    forced: tuple[int, ...] = ()  # read after the prompt, as if the model had written them
    read_until: int | None = None  # with max_tokens=0, read only this many tokens
    score_from: int | None = None  # score the given tokens from this index on; at least 1
    on_update: Callable[[Update], object] | None = None  # called on the engine's thread
    constraint: Constraint | None = None  # `params.structured_outputs`, compiled


@dataclass(frozen=True)
class Completion:
    tokens: tuple[Scored, ...]  # the sampled ones, a stop token included
    text: str
    finish_reason: FinishReason
    stop_reason: int | str | None  # the caller's stop token or string that ended it
    scores: tuple[Scored, ...]  # for `score_from`, with `params.prompt_logprobs` alternatives
    recordings: dict[Capture, Recording]
    num_cached_tokens: int
    timings: dict[str, float]  # seconds: queue, encode, prefill, decode

    @property
    def token_ids(self) -> list[int]:
        return [token.token_id for token in self.tokens]
