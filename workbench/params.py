"""How an answer is sampled. Names and meanings follow vLLM."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from workbench.checks import check_bool, check_int, check_names, check_number
from workbench.errors import InputError

MAX_SAMPLES = 1024
# Far beyond any use, and far from where float32 logits would overflow.
_MAX_FACTOR = 10**6


@dataclass(kw_only=True)
class SamplingParams:
    """Sampling settings for one request.

    `temperature=0` is greedy. `top_k` of 0 or -1 keeps every token. `max_tokens=None` means what fits in
    the context. `logprobs=k` reports the chosen token and the k likeliest, from the raw distribution.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True

    def __new__(cls, **settings: Any) -> SamplingParams:
        check_names("sampling setting", settings, SAMPLING_NAMES)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        self.n = check_int("n", self.n, 1, MAX_SAMPLES)
        self.temperature = check_number("temperature", self.temperature, 0, _MAX_FACTOR)
        self.top_p = check_number("top_p", self.top_p, 0, 1, above=True)
        self.top_k = check_int("top_k", self.top_k, -1)
        self.min_p = check_number("min_p", self.min_p, 0, 1)
        self.repetition_penalty = check_number(
            "repetition_penalty", self.repetition_penalty, 1 / _MAX_FACTOR, _MAX_FACTOR
        )
        self.presence_penalty = check_number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_bool("ignore_eos", self.ignore_eos)
        check_bool("skip_special_tokens", self.skip_special_tokens)
        for name, low in ("seed", -(2**63)), ("max_tokens", 1), ("logprobs", 0), ("prompt_logprobs", 0):
            if getattr(self, name) is not None:
                setattr(self, name, check_int(name, getattr(self, name), low))
        self.min_tokens = check_int("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}: lower it.")

        self.stop = [self.stop] if isinstance(self.stop, str) else _listed("stop", self.stop)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise InputError(f"stop={self.stop!r}: give one non-empty string, or a list of them.")
        listed = _listed("stop_token_ids", self.stop_token_ids)
        self.stop_token_ids = [check_int("stop_token_ids", token, 0) for token in listed]
        if not isinstance(self.logit_bias, Mapping | None):
            raise InputError(f"logit_bias={self.logit_bias!r}: give a dict from token id to bias.")
        self.logit_bias = {
            check_int("logit_bias token", token, 0): check_number("logit_bias", bias, -100, 100)
            for token, bias in (self.logit_bias or {}).items()
        }


SAMPLING_NAMES = tuple(field.name for field in fields(SamplingParams))


def _listed(name: str, values: Iterable[Any] | None) -> list[Any]:
    if not isinstance(values, Iterable | None):
        raise InputError(f"{name}={values!r}: give a list.")
    return [] if values is None else list(values)
