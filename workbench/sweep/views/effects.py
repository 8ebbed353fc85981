"""Find the axes whose values came to the same request."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from workbench.params import SAMPLING_NAMES, SamplingParams
from workbench.sweep.storage.folder import Record
from workbench.sweep.storage.saved import SavedRun, coordinates

_RANDOMNESS = ("temperature", "top_p", "top_k", "min_p", "seed")
# A cell saved by an earlier release lacks the settings that it did not have. In a record, a tuple is a list.
_DEFAULTS = json.loads(json.dumps({name: getattr(SamplingParams(), name) for name in SAMPLING_NAMES}))


def axes_without_effect(run: SavedRun) -> list[str]:
    """A sentence for each axis on which some values made no difference to what the model did."""
    messages = []
    for axis, groups in _group_by_outcome(run, _request).items():
        same = [group for group in groups if len(group) > 1]
        if not same:
            continue
        if axis in _RANDOMNESS:
            cause = "decoding was greedy. Give a temperature above 0, without top_k=1"
        elif axis == "max_tokens":
            cause = "no answer reached the limit"
        else:
            cause = "the model got the same input. See what took effect in the cells' settings"
        between = "" if len(groups) == 1 else " between " + ", or ".join(map(_listed, same[:3]))
        messages.append(f"{axis} changed nothing{between}: {cause}.")
    return messages


def axes_with_one_answer(run: SavedRun) -> list[str]:
    """A sentence for each axis that did change the request, but never the answer."""
    requests = _group_by_outcome(run, _request)
    return [
        f"{axis} changed no answer."
        for axis, groups in _group_by_outcome(run, lambda answer: answer["text"]).items()
        if len(groups) == 1 < len(requests[axis])
    ]


def _group_by_outcome(run: SavedRun, outcome: Callable[[Record], Hashable]) -> dict[str, list[list[Any]]]:
    """For each axis, its values in groups that have the same outcome wherever the other axes stand."""
    axes = run.header["axes"]
    if len(run.records) < run.header["cells"]:
        return {}
    cells = [(coordinates(r), outcome(r["answer"])) for r in run.records if "answer" in r]
    found = {}
    for axis in (name for name in axes if name != "row"):
        outcomes: dict[Any, list[Hashable]] = defaultdict(list)
        for place, result in cells:
            outcomes[place.get(axis)].append((*(place.get(name) for name in axes if name != axis), result))
        groups: dict[Hashable, list[Any]] = defaultdict(list)
        for value, results in outcomes.items():
            groups[frozenset(results)].append(value)
        found[axis] = list(groups.values())
    return found


def _request(answer: Record) -> Hashable:
    """The input, and the sampling settings that had a say."""
    settings = _DEFAULTS | answer["settings"]
    silent = set(_RANDOMNESS if settings["temperature"] == 0 or settings["top_k"] == 1 else ())
    if answer["finish_reason"] != "length":
        silent.add("max_tokens")
    return (
        answer["input_digest"],
        answer.get("edits"),
        repr([settings[n] for n in SAMPLING_NAMES if n not in silent]),
    )


def _listed(values: list[Any]) -> str:
    return " and ".join(map(repr, values[:4])) + (" and more" if len(values) > 4 else "")
