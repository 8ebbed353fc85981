"""How an answer is sampled. Names and meanings follow vLLM."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from workbench import checks
from workbench.checks import SWITCH, Kind, PanelBox, number, setting, whole
from workbench.errors import InputError

MAX_SAMPLES = 1024
# Far beyond any use, and far from where float32 logits would overflow.
_MAX_FACTOR = 10**6


def _listed(name: str, values: Any) -> list[Any]:
    if not isinstance(values, Iterable):
        raise InputError(f"{name}={values!r}: give a list.")
    return list(values)


def _check_strings(name: str, value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) else _listed(name, value)
    if not all(isinstance(text, str) and text for text in texts):
        raise InputError(f"{name}={texts!r}: give one non-empty string, or a list of them.")
    return texts


def _check_token_ids(name: str, value: Any) -> list[int]:
    return [checks.check_int(name, token, 0) for token in _listed(name, value)]


def _check_biases(name: str, value: Any) -> dict[int, float]:
    return {
        checks.check_int(f"{name} token", token, 0): checks.check_number(name, bias, -100, 100)
        for token, bias in checks.check_dict(name, value, "a dict from token id to bias").items()
    }


def biases(text: str) -> dict[int, Any]:
    return {int(token): bias for token, bias in checks.mapping(text).items()}


_STRINGS = Kind(str, _check_strings, is_list=True, has_commas=True)
_TOKEN_IDS = Kind(int, _check_token_ids, is_list=True)
_BIASES = Kind(biases, _check_biases, has_commas=True)
# These say where an answer ends or how it is reported, and not how its tokens are chosen.
_output_setting = partial(setting, replaces_sampling=False)


@dataclass(kw_only=True)
class SamplingParams:
    """Sampling settings for one request.

    `temperature=0` is greedy. `top_k` of 0 or -1 keeps every token. `max_tokens=None` means what fits in
    the context. `logprobs=k` reports the chosen token and the k likeliest, from the raw distribution.
    """

    n: int = setting(1, whole(1, MAX_SAMPLES), "how many answers to sample", flag=False)
    temperature: float = setting(
        1.0, number(0, _MAX_FACTOR), "0 is greedy", box=PanelBox("Temperature", "a number, such as 0.7", "0")
    )
    top_p: float = setting(
        1.0,
        number(0, 1, above=True),
        "sample from the likeliest tokens that hold this much probability",
        box=PanelBox("Top p", "a number, such as 0.9", "1"),
    )
    top_k: int = setting(0, whole(-1), "sample from this many tokens; 0 keeps all")
    min_p: float = setting(0.0, number(0, 1), "drop tokens less likely than this share of the likeliest")
    repetition_penalty: float = setting(
        1.0, number(1 / _MAX_FACTOR, _MAX_FACTOR), "above 1 discourages repeats"
    )
    presence_penalty: float = setting(0.0, number(-2, 2), "lowers the logit of a token that was written")
    frequency_penalty: float = setting(0.0, number(-2, 2), "lowers it once for each time it was written")
    seed: int | None = setting(
        None, whole(-(2**63)), "makes sampling repeatable", box=PanelBox("Seed", "a whole number", "random")
    )
    max_tokens: int | None = _output_setting(
        None,
        whole(1),
        "the longest answer (default: what fits)",
        box=PanelBox("Max tokens", "a whole number", "what fits", "256"),
    )
    min_tokens: int = _output_setting(0, whole(0), "the shortest answer")
    stop: str | Sequence[str] | None = _output_setting(None, _STRINGS, "texts that end the answer")
    stop_token_ids: Sequence[int] | None = _output_setting(None, _TOKEN_IDS, "tokens that end the answer")
    ignore_eos: bool = _output_setting(False, SWITCH, "write on past the end token")
    logit_bias: Mapping[int, float] | None = setting(None, _BIASES, "added to tokens' logits, as in 42=-100")
    logprobs: int | None = _output_setting(
        None, whole(0), "alternatives to report for each token", flag=False
    )
    prompt_logprobs: int | None = setting(None, whole(0), "the same for the prompt's tokens", flag=False)
    skip_special_tokens: bool = _output_setting(True, SWITCH, "leave special tokens out of the text")

    def __new__(cls, **settings: Any) -> SamplingParams:
        checks.check_names("sampling setting", settings, SAMPLING_NAMES)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        checks.check_settings(self)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}: lower it.")
        self.stop = self.stop or []
        self.stop_token_ids = self.stop_token_ids or []
        self.logit_bias = self.logit_bias or {}


SAMPLING_NAMES = tuple(checks.declared(SamplingParams))
