"""Check a `structured_outputs` setting, and write it as a grammar for llguidance. No model is needed."""

import json
from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from workbench.checks import check_dict, check_names
from workbench.errors import InputError

_KEYS = ("choice", "regex", "json", "json_object", "grammar")
_SCHEMA_STARTS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
# With free white space, a model that is unsure can write blanks until its tokens run out.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def check_structured_outputs(name: str, value: Any) -> dict[str, Any]:
    """A dict of one constraint. vLLM's StructuredOutputsParams, which is a dataclass, is taken too."""
    if isinstance(value, str):
        value = _parsed(name, value)
    given = vars(value) if is_dataclass(value) else check_dict(name, value, "a dict such as {'regex': ...}")
    given = {key: entry for key, entry in given.items() if entry is not None and entry is not False}
    check_names(f"{name} key", given, _KEYS)
    if len(given) != 1:
        raise InputError(f"{name} has {len(given)} constraints: give exactly one of {', '.join(_KEYS)}.")
    [(key, entry)] = given.items()
    return {key: check_constraint(key, f"{name}[{key!r}]", entry)}


def check_constraint(key: str, name: str, value: Any) -> Any:
    """The value as plain data. `name` is what the caller knows it by."""
    if key == "json":
        value = _schema(name, value)
    elif key == "choice":
        value = value.tolist() if hasattr(value, "tolist") else value
        is_list = isinstance(value, list | tuple) and value
        if not is_list or not all(isinstance(text, str) and text for text in value):
            raise InputError(f"{name}={value!r}: give a list of non-empty strings, as in ['yes', 'no'].")
        value = list(value)
    elif key == "json_object":
        if value is not True:
            raise InputError(f"{name}={value!r}: give True.")
    else:
        # Only the text of a compiled pattern could be used, and its flags would be lost.
        if not isinstance(value, str) or not value:
            raise InputError(f"{name}={value!r}: give a non-empty string.")
    try:
        grammar_of({key: value})
    except InputError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} cannot be enforced: {str(error).strip()}\nCorrect it.") from None
    return value


def grammar_of(structured_outputs: Mapping[str, Any]) -> str:
    [(key, value)] = structured_outputs.items()
    return _grammar(key, json.dumps(value, ensure_ascii=False, allow_nan=False))


def read_choices(text: str) -> list[str]:
    """As typed: yes,no. A JSON list serves for choices that hold commas or spaces at their ends."""
    if text.lstrip().startswith("["):
        return json.loads(text)
    return [choice.strip() for choice in text.split(",") if choice.strip()]


def read_schema(text: str) -> str | Path:
    """As typed: JSON, or the name of a file."""
    return text if text.lstrip().startswith("{") else Path(text)


def _schema(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    try:
        value = value.expanduser().read_bytes() if isinstance(value, Path) else value
    except OSError as error:
        raise InputError(f"{name}: cannot read {value} ({error.strerror}). Give a file, or JSON.") from None
    value = _parsed(name, value) if isinstance(value, str | bytes) else value
    schema = dict(check_dict(name, value, "a JSON schema as a dict or as text, or a pydantic model"))
    # JSON Schema passes over unknown keys, so an example such as {"name": "string"} would allow anything.
    if schema and not schema.keys() & _SCHEMA_STARTS:
        raise InputError(f'{name} has no "type": write it as {{"type": "object", "properties": ...}}.')
    return schema


def _parsed(name: str, text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({error}): correct it.") from None


@lru_cache(maxsize=64)  # every copy of a SamplingParams is checked again
def _grammar(key: str, value_as_json: str) -> str:
    try:
        from llguidance import LLMatcher, grammar_from
    except ImportError:
        raise InputError(
            "A constrained answer needs llguidance: run pip install '.[constraints]' in the clone."
        ) from None

    value = json.loads(value_as_json)
    if key == "choice":
        grammar = LLMatcher.grammar_from_lark(
            "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(text, ensure_ascii=False) for text in value)
        )
    elif key == "regex":
        grammar = LLMatcher.grammar_from_regex(value)
    elif key == "grammar":
        grammar = grammar_from("grammar", value)
    else:
        schema = value_as_json if key == "json" else '{"type": "object"}'
        grammar = LLMatcher.grammar_from_json_schema(schema, defaults=_JSON_LAYOUT)
    # A warning means that some part would not be enforced.
    _, problems = LLMatcher.validate_grammar_with_warnings(grammar)
    if problems:
        raise ValueError(problems[0])
    return grammar
