"""The settings of one request: how its answer is sampled, and how its pictures and videos are sized.

`workbench --help` imports this module, so it uses only the standard library.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from workbench import checks, foreign_names, grammar
from workbench.checks import SWITCH, Kind, PanelBox, choice, number, setting, whole
from workbench.errors import InputError
from workbench.processor_kwargs import from_processor_kwargs

T = TypeVar("T")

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


def _check_words(name: str, value: Any) -> list[str] | None:
    words = _check_strings(name, value)
    if any(word.isspace() for word in words):
        raise InputError(f"{name}={words!r}: a word needs more than white space. Use logit_bias for that.")
    if any("\ud800" <= character <= "\udfff" for word in words for character in word):
        raise InputError(f"{name}={words!r}: a word has half a surrogate pair. Remove it.")
    return words or None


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
_WORDS = Kind(str, _check_words, is_list=True, has_commas=True)
_TOKEN_IDS = Kind(int, _check_token_ids, is_list=True)
_BIASES = Kind(biases, _check_biases, has_commas=True)
_STRUCTURED = Kind(checks.mapping, grammar.check_structured_outputs)
# Each could end a constrained answer early, or forbid the only token that it may take.
_AGAINST_CONSTRAINTS = ("stop", "stop_token_ids", "min_tokens", "ignore_eos", "bad_words")
# These say where an answer ends or how it is reported, and not how its tokens are chosen.
_output_setting = partial(setting, replaces_sampling=False)


def _taking_foreign_names(cls: type[T]) -> type[T]:
    declared_init = cls.__init__

    def init(self: T, **settings: Any) -> None:
        own = checks.own_settings("sampling setting", settings, SAMPLING_NAMES, foreign_names.SAMPLING)
        declared_init(self, **own)

    cls.__init__ = init  # type: ignore[method-assign,assignment]
    return cls


@_taking_foreign_names
@dataclass(kw_only=True)
class SamplingParams:
    """Sampling settings for one request. Names and meanings follow vLLM.

    `temperature=0` is greedy. `top_k` of 0 or -1 keeps every token. `max_tokens=None` means what fits in
    the context. `logprobs=k` reports the chosen token and the k likeliest, from the raw distribution,
    and -1 reports the whole vocabulary.
    """

    n: int = setting(1, whole(1, MAX_SAMPLES), "how many answers to sample", flag=False)
    temperature: float = setting(
        1.0, number(0, _MAX_FACTOR), "0 is greedy", box=PanelBox("Temperature", "a number, such as 0.7", "0")
    )
    top_p: float = setting(
        1.0,
        number(0, 1),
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
        None, whole(-1), "alternatives to report for each token", flag=False
    )
    prompt_logprobs: int | None = setting(None, whole(-1), "the same for the prompt's tokens", flag=False)
    skip_special_tokens: bool = _output_setting(True, SWITCH, "leave special tokens out of the text")
    include_stop_str_in_output: bool = _output_setting(False, SWITCH, "keep the stop in the text")
    detokenize: bool = _output_setting(True, SWITCH, "make the answer's text, as well as its token ids")
    bad_words: Sequence[str] | None = setting(
        None, _WORDS, "words that the answer may not contain", replaces_sampling=False
    )
    structured_outputs: Mapping[str, Any] | None = setting(
        None, _STRUCTURED, "the form that the answer must have", flag=False, replaces_sampling=False
    )

    def __post_init__(self) -> None:
        checks.check_settings(self)
        for name in _AGAINST_CONSTRAINTS if self.structured_outputs else ():
            if value := getattr(self, name):
                raise InputError(f"{name}={value!r} could break a constrained answer: remove one of the two.")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}: lower it.")
        if self.stop and not self.detokenize:
            raise InputError("stop needs the text, but detokenize=False: use stop_token_ids, or remove one.")
        self.stop = self.stop or []
        self.stop_token_ids = self.stop_token_ids or []
        self.logit_bias = self.logit_bias or {}


SAMPLING_NAMES = tuple(checks.declared(SamplingParams))


def _check_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name}={value!r}: give text.")
    return value


@dataclass(frozen=True)
class AnswerOptions:
    """The keywords of `ask` that shape an answer. See docs/answers.md."""

    choices: Sequence[str] | None = setting(
        None,
        Kind(grammar.read_choices, partial(grammar.check_constraint, "choice"), True, True),
        "the answers that are allowed, as in yes,no",
        box=PanelBox("Choices", "a list, such as yes, no", "any"),
    )
    regex: str | None = setting(
        None,
        Kind(str, partial(grammar.check_constraint, "regex"), has_commas=True),
        "a pattern that the whole answer must match",
        box=PanelBox("Regex", "a pattern", "any"),
    )
    json_schema: Mapping[str, Any] | str | None = setting(
        None,
        Kind(grammar.read_schema, partial(grammar.check_constraint, "json"), has_commas=True),
        "a JSON schema that the answer must follow, or its file",
        box=PanelBox("JSON schema", "a schema", "none"),
    )
    prefill: str | None = setting(
        None,
        Kind(str, _check_text, has_commas=True),
        "the start of the answer, which the model continues",
        box=PanelBox("Prefill", "text", "none"),
    )
    thinking: bool | None = setting(
        None,
        SWITCH,
        "reason before answering (default: as the chat template says)",
        box=PanelBox("Thinking", "yes or no", "default"),
    )

    def __post_init__(self) -> None:
        checks.check_settings(self)


ANSWER_NAMES = tuple(checks.declared(AnswerOptions))
# The key of `structured_outputs` that each keyword stands for.
CONSTRAINT_KEYS = {"choices": "choice", "regex": "regex", "json_schema": "json"}

_AREAS = ("min_pixels", "max_pixels", "total_pixels")
_SIDES = ("resized_height", "resized_width")
_RANGES = (("min_pixels", "max_pixels"), ("min_frames", "max_frames"))
# Two ways to say the same thing: a caller who uses one cancels the defaults of the other.
_RIVALS = ((("nframes",), ("fps", "min_frames", "max_frames")), (_SIDES, (*_AREAS, "detail")))
_LARGEST = 10**15
_COUNT, _SECONDS = whole(1, _LARGEST), number(0, _LARGEST)


def _area(low: int) -> Kind:
    # Areas are often computed, as in 0.9 * 128000 * 28 * 28.
    return Kind(checks.pixels, lambda name, value: int(checks.check_number(name, value, low, _LARGEST)))


@dataclass(frozen=True)
class MediaOptions:
    """How to size and sample one picture or video. None leaves the default. See docs/media.md."""

    min_pixels: int | None = setting(None, _area(0), "the least area of a picture or frame")
    max_pixels: int | None = setting(
        None,
        _area(1),
        "the greatest area of a picture or frame, as in 256*28*28",
        box=PanelBox("Pixel budget", "an area, such as 256*28*28 or 640x480", "default"),
    )
    total_pixels: int | None = setting(None, _area(1), "the pixel budget of a whole video")
    resized_height: int | None = setting(None, _COUNT, "the height to resize to, in place of an area")
    resized_width: int | None = setting(None, _COUNT, "the width to resize to")
    fps: float | None = setting(
        None,
        number(1e-6, _LARGEST),
        "video frames to take each second",
        box=PanelBox("Video fps", "a number, such as 2", "default"),
    )
    nframes: int | None = setting(None, _COUNT, "video frames to take in all")
    min_frames: int | None = setting(None, _COUNT, "the fewest frames that fps may give")
    max_frames: int | None = setting(None, _COUNT, "the most frames that fps may give")
    video_start: float | None = setting(None, _SECONDS, "where to start in a video, in seconds")
    video_end: float | None = setting(None, _SECONDS, "where to end in a video, in seconds")
    backend: str | None = setting(None, choice("pyav", "decord"), "the video reader: pyav or decord")
    do_image_splitting: bool | None = setting(None, SWITCH, "cut pictures into tiles (SmolVLM)")
    detail: str | None = setting(None, choice("low"), "low limits the area to 512x512")
    colour_profile: str | None = setting(
        None, choice("ignore", "convert"), "ignore a picture's colour profile (default), or convert to sRGB"
    )

    def __post_init__(self) -> None:
        checks.check_settings(self)
        given = self.given()
        if self.fps is not None and self.nframes is not None:
            raise InputError(f"fps={self.fps} and nframes={self.nframes} both set the frame count: give one.")
        if (self.resized_height is None) != (self.resized_width is None):
            raise InputError("resized_height and resized_width go together: give both, or use max_pixels.")
        for low, high in (*_RANGES, ("min_frames", "nframes"), ("nframes", "max_frames")):
            if low in given and high in given and given[low] > given[high]:
                raise InputError(f"{low}={given[low]} is above {high}={given[high]}: change one of them.")
        if self.video_end is not None and self.video_end <= (self.video_start or 0):
            raise InputError(f"video_end={self.video_end}: give a time after {self.video_start or 0} s.")

    @classmethod
    def parse(cls, settings: Mapping[str, Any] | None) -> MediaOptions:
        if settings is None:
            return cls()
        if not isinstance(settings, Mapping):
            raise InputError(f"Media settings must be a dict, not a {type(settings).__name__}.")
        settings = from_processor_kwargs(settings)
        checks.check_names("media setting", settings, MEDIA_NAMES)
        return cls(**settings)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, defaults: MediaOptions) -> MediaOptions:
        """These options, with `defaults` filling the gaps and giving way where they conflict."""
        own, merged = self.given(), defaults.given()
        for first, second in _RIVALS:
            for used, cancelled in ((first, second), (second, first)):
                if own.keys() & used:
                    merged = {name: value for name, value in merged.items() if name not in cancelled}
        merged |= own
        for low, high in _RANGES:
            if low in merged and high in merged and merged[low] > merged[high]:
                merged[low] = merged[high] = own[low] if low in own else own[high]
        return MediaOptions(**merged)


MEDIA_NAMES = tuple(checks.declared(MediaOptions))
