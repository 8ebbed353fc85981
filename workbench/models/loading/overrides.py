"""Apply `hf_overrides` to the contents of a config.json."""

from collections.abc import Mapping
from typing import Any

from workbench.checks import check_dict, check_names

_ROPE = ("rope_parameters", "rope_scaling")  # the later and the earlier name of one setting


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Dicts are merged. A decoder's setting is found whether or not either side nests it in text_config."""
    nested = check_dict("hf_overrides['text_config']", overrides.get("text_config", {}), "a dict")
    flat = {key: value for key, value in overrides.items() if key != "text_config"} | dict(nested)
    levels = [dict(config), dict(config.get("text_config") or {})]
    check_names("hf_overrides key", flat, _keys(levels[0]) | _keys(levels[1]))
    for level in levels:
        for key, value in flat.items():
            if key in _keys(level):
                _set(level, key, value)
    return levels[0] | ({"text_config": levels[1]} if levels[1] else {})


def _keys(level: Mapping[str, Any]) -> set[str]:
    rotary = {*_ROPE, "rope_theta"}
    return set(level) | (rotary if rotary & level.keys() else set())


def _set(level: dict[str, Any], key: str, value: Any) -> None:
    rope = next((name for name in _ROPE if level.get(name)), "rope_scaling")
    if key == "rope_theta" and key in (level.get(rope) or {}):
        key, value = rope, {key: value}
    if key in _ROPE:
        given, old = dict(check_dict(f"hf_overrides[{key!r}]", value, "a dict")), dict(level.get(rope) or {})
        if "type" in given:
            given.setdefault("rope_type", given.pop("type"))
        if "rope_type" in given:
            old.pop("type", None)
        level[rope] = old | given
    else:
        level[key] = _merged(level.get(key), value)


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{key: _merged(old.get(key), value) for key, value in new.items()}}
    return new
