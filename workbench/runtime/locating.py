"""Ask a model for boxes, in the words that it was trained on."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from workbench.errors import InputError
from workbench.models.family import Family
from workbench.models.template import Part, Turn
from workbench.runtime.parsing import from_question
from workbench.runtime.query import Chat, Query


def grounding_query(family: Family, media: Any, description: str, settings: Mapping[str, Any]) -> Query:
    """A checkpoint's config.json may state a `grounding_prompt`, which wins over its family's."""
    before, after = _grounding_prompt(family).split("{}")
    if not isinstance(description, str) or not description.strip():
        raise InputError(f"description={description!r}: say in words what to find, as in 'the mug'.")
    description = description.strip()
    if re.search(r"\bthe \Z", before):
        description = re.sub(r"(?i)\A(the|an?)\s+", "", description)
    query = from_question(media, description)
    if len(query.media) != 1:
        raise InputError(
            f"ground() got {len(query.media)} pictures, but an answer does not say which it means: give one."
        )
    words = Part("markup", before), Part("text", description), Part("markup", after)
    turn = Turn("user", (Part(query.media[0].source.kind), *words))
    query = replace(query, body=Chat((turn,))).with_settings(settings)
    if query.params.n > 1:
        raise InputError(
            f"n={query.params.n}, but ground() returns the boxes of one answer: call it once for each seed."
        )
    return query


def _grounding_prompt(family: Family) -> str:
    name = family.checkpoint.name
    if family.grounding_prompt is None:
        raise InputError(f"{name!r} has no box format, so it cannot ground: load a Qwen model, or 'shapes'.")
    prompt = family.checkpoint.config.get("grounding_prompt", family.grounding_prompt)
    if not isinstance(prompt, str) or prompt.count("{}") != 1:
        raise InputError(
            f"The grounding_prompt of {name!r} is {prompt!r}: give text with one {{}} for the description."
        )
    return prompt
