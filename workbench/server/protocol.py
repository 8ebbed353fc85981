"""The two request bodies. Types are checked here, and most ranges by SamplingParams."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic_core import from_json

from workbench import foreign_names
from workbench.checks import declared
from workbench.errors import InputError, not_supported, unknown_name
from workbench.grammar import check_constraint
from workbench.params import SAMPLING_NAMES, SamplingParams
from workbench.server.refusals import Refusal

MAX_CHOICES = 128
_MAX_TOP_LOGPROBS = 20
# The engine's thread looks for each stop string after every token, at everyone's expense.
_MAX_STOPS, _MAX_STOP_LENGTH = 32, 256
_MAX_BAD_WORDS = 128  # likewise
# A generation config with a top_p this low means greedy decoding, as Qwen2-VL's 0.001 does.
_GREEDY_TOP_P = 0.01

_FOREIGN = {**foreign_names.SAMPLING, **foreign_names.CALL, **foreign_names.REQUEST}

_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_Word = Annotated[str, Field(max_length=_MAX_STOP_LENGTH)]
_TopCount = Annotated[int, Field(ge=0, le=_MAX_TOP_LOGPROBS)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class StreamOptions(_Strict):
    include_usage: bool = False


class NamedSchema(_Strict):
    definition: dict[str, Any] = Field(alias="schema")
    # The model does not see these, and the schema is always enforced.
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


_SAMPLING_FIELDS: dict[str, Any] = {
    name: (hint | None, None)
    for name, hint in get_type_hints(SamplingParams).items()
    if name not in foreign_names.REQUEST
}
_Sampling: Any = create_model("Sampling", __base__=_Strict, **_SAMPLING_FIELDS)


class Body(_Sampling):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None  # this and the next are for the log
    safety_identifier: str | None = None
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    include_reasoning: bool = True

    # Every sampling setting is inherited. These have another form or a tighter limit over HTTP.
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    top_k: _Int64 | None = None
    seed: _Int64 | None = None
    logit_bias: dict[str, float] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop_token_ids: Annotated[list[int], Field(max_length=1024)] | None = None
    bad_words: Annotated[list[_Word], Field(max_length=_MAX_BAD_WORDS)] | None = None

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            sent = from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(400, f"The body is not valid JSON: {error}.") from None
        if not isinstance(sent, dict):
            raise Refusal(400, "The body must be a JSON object.")
        fields = _asked(sent, cls, _FOREIGN)
        if isinstance(options := fields.get("stream_options"), dict):
            fields["stream_options"] = _asked(
                options, StreamOptions, foreign_names.STREAM_OPTIONS, "stream_options."
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            name = str(first["loc"][0])
            code = "missing_required_parameter" if first["type"] == "missing" else "invalid_value"
            raise Refusal(400, f"{name}: {first['msg']}.", name, code) from None

    @property
    def top_count(self) -> int | None:
        """How many alternatives go with each token's logprob, or None for no logprobs."""
        raise NotImplementedError

    def sampling(self, checkpoint: SamplingParams, stated: Mapping[str, Any]) -> SamplingParams:
        """`checkpoint` serves a request that says nothing of sampling. Any other is filled from `stated`."""
        fields: dict[str, Any] = {name: getattr(self, name, None) for name in SAMPLING_NAMES} | {
            "n": self.n if self.n > 1 else None,
            "logprobs": self.top_count,
            "max_tokens": self._output_limit(),
            "stop": self._stops(),
            "logit_bias": self._bias(),
            "structured_outputs": self._constraint(),
        }
        given = {name: value for name, value in fields.items() if value is not None}
        replaces = any(declared(SamplingParams)[name].replaces_sampling for name in given)
        inherited = dict(stated)
        if self.temperature:  # these would leave one token, and so cancel it
            if inherited.get("top_k") == 1:
                del inherited["top_k"]
            if inherited.get("top_p", 1) <= _GREEDY_TOP_P:
                del inherited["top_p"]
        try:
            return SamplingParams(**inherited | given) if replaces else replace(checkpoint, **given)
        except InputError as error:
            name = next((name for name in given if str(error).startswith(name)), None)
            raise Refusal(400, str(error), name, "invalid_value") from None

    def _output_limit(self) -> int | None:
        old, new = self.max_tokens, self.max_completion_tokens
        if old is not None and new is not None and old != new:
            raise Refusal(400, f"max_tokens={old} but max_completion_tokens={new}: give one.", "max_tokens")
        return old if new is None else new

    def _constraint(self) -> Any:
        form = self.response_format or ResponseFormat(type="text")
        try:
            if (form.type == "json_schema") != (form.json_schema is not None):
                raise InputError('response_format: "type": "json_schema" and "json_schema" go together.')
            if form.type == "text":
                return self.structured_outputs
            if self.structured_outputs is not None:
                raise InputError("response_format and structured_outputs each give a constraint: send one.")
            if form.json_schema is None:
                return {"json_object": True}
            return {"json": check_constraint("json", "response_format", form.json_schema.definition)}
        except InputError as error:
            raise Refusal(400, str(error), "response_format", "invalid_value") from None

    def _stops(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if len(stops) > _MAX_STOPS or any(len(stop) > _MAX_STOP_LENGTH for stop in stops):
            message = f"stop takes at most {_MAX_STOPS} strings, of up to {_MAX_STOP_LENGTH} characters each."
            raise Refusal(400, message, "stop", "invalid_value")
        return stops

    def _bias(self) -> dict[int, float] | None:
        try:
            return {int(token): bias for token, bias in (self.logit_bias or {}).items()} or None
        except ValueError:
            message = 'The keys of logit_bias are token ids, as in {"42": -100}.'
            raise Refusal(400, message, "logit_bias", "invalid_value") from None


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, bool | int | float] = Field({})  # a text could spell a special token
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: Literal["none"] | None = None

    @property
    def top_count(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs=true.", "top_logprobs", "invalid_value")
        return self.top_logprobs if self.logprobs else None


class TextBody(Body):
    prompt: str | list[Any]
    logprobs: _TopCount | None = None

    @property
    def top_count(self) -> int | None:
        return self.logprobs


def _asked(
    sent: dict[str, Any], model: type[BaseModel], foreign: foreign_names.Table, prefix: str = ""
) -> dict[str, Any]:
    """The fields that ask for something. null is the same as leaving a field out."""
    fields, known = {}, model.model_fields
    for name, value in sent.items():
        if value is None:
            continue
        param = prefix + name[:100]
        if name in known and (name not in foreign_names.REQUEST or foreign[name].accepts(value)):
            fields[name] = value
        elif name not in foreign:
            raise Refusal(400, str(unknown_name("field", param, known)), param, "unknown_parameter")
        elif not foreign[name].accepts(value):
            message = str(not_supported(param, foreign[name], json.dumps))
            raise Refusal(400, message, param, "unsupported_parameter")
    return fields
