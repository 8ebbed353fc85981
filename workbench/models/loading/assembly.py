"""Gather a fine-tune's files from wherever they lie, so that all that follows reads one ordinary folder."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from workbench.errors import InputError
from workbench.models.loading.adapter import Lora
from workbench.models.loading.checkpoint import (
    ADAPTER_CONFIG,
    ADAPTER_FOLDER,
    Checkpoint,
    Parts,
    TemporaryFolder,
)
from workbench.models.loading.objects import save_model, save_processor
from workbench.models.loading.overrides import overridden

# Files that belong together, and so come from one place. A place has a group if it has one of the first.
_TOKENIZER = (
    ("tokenizer.json", "vocab.json", "tokenizer.model", "qwen.tiktoken"),
    ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
)
_PROCESSOR = (("preprocessor_config.json", "processor_config.json"), ("video_preprocessor_config.json",))
_TEMPLATE = (("chat_template.jinja", "chat_template.json"), ())
_Group = tuple[tuple[str, ...], tuple[str, ...]]


def open_checkpoint(
    model: Any,
    revision: str | None = None,
    adapter: Any = None,
    tokenizer: Any = None,
    hf_overrides: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """The arguments are those of `LLM`. A checkpoint that is whole by itself is returned as it is."""
    if isinstance(model, nn.Module):
        if revision is not None:
            raise InputError(f"revision={revision!r} applies to hub names, but the model is already loaded.")
        given = save_model(model)
    else:
        given = Checkpoint.find(model, revision)
    lora = _find_adapter(given, adapter)
    changes = lora and Lora.read(lora)
    base = _base_of(given) if _is_adapter(given) and not _has_weights(given) else given

    places = [place for place in (_find_tokenizer(tokenizer), lora, base) if place is not None]
    if not (base.folder / "qwen.tiktoken").is_file():  # that family has no processor
        origins = [getattr(model, "name_or_path", None), base.config.get("_name_or_path")]
        if base.folder.resolve().name.startswith("checkpoint-"):  # Trainer's, inside its output_dir
            origins.insert(0, base.folder.resolve().parent)
        for origin in filter(None, origins):
            if not (_holder(places, _TOKENIZER) and _holder(places, _PROCESSOR)):
                with suppress(InputError):  # whatever then misses a file says to give tokenizer=
                    places.append(Checkpoint.find(origin))
    if len(places) == 1 and not hf_overrides:
        return base

    scratch = TemporaryFolder()
    lenders: list[Checkpoint] = []
    for group in _TOKENIZER, _PROCESSOR, _TEMPLATE:
        if holder := _holder(places, group):
            lenders += [holder] if holder not in (base, lora, *lenders) else []
            scratch.link(holder.folder / name for name in group[0] + group[1])
    scratch.link([base.folder / "generation_config.json"])
    config = overridden(base.config, hf_overrides) if hf_overrides else None
    if changes and (rows := changes.vocab_size) and rows != base.text_config.get("vocab_size", rows):
        config = _with_vocab_size(config or base.config, rows)
    if config is not None:
        (scratch.path / "config.json").write_text(json.dumps(config))
    else:
        scratch.link([base.folder / "config.json"])
    if lora is not None:
        scratch.link([lora.folder / ADAPTER_CONFIG, lora.fetch_adapter()], ADAPTER_FOLDER)
    parts = Parts(base, lora, tuple(lenders), hf_overrides)
    return Checkpoint(given.name, scratch.path, base.revision, scratch, parts)


def _find_adapter(model: Checkpoint, adapter: Any) -> Checkpoint | None:
    if adapter is None:
        return model if _is_adapter(model) else None
    found = _find("adapter", adapter)
    if not _is_adapter(found):
        inner = sorted(path.parent.name for path in found.folder.glob(f"*/{ADAPTER_CONFIG}"))
        remedy = f"give one of its folders ({', '.join(inner)})" if inner else "give a folder that PEFT saved"
        raise InputError(f"adapter={found.name!r} has no {ADAPTER_CONFIG}: {remedy}.")
    if _is_adapter(model) and model.folder.resolve() != found.folder.resolve():
        raise InputError(
            f"{model.name!r} holds an adapter already, and adapter={found.name!r} is a second: "
            "give the plain base model, or leave adapter out."
        )
    return found


def _find_tokenizer(tokenizer: Any) -> Checkpoint | None:
    if tokenizer is None:
        return None
    found = (
        save_processor(tokenizer) if hasattr(tokenizer, "save_pretrained") else _find("tokenizer", tokenizer)
    )
    if not any(_holder([found], group) for group in (_TOKENIZER, _PROCESSOR, _TEMPLATE)):
        raise InputError(
            f"tokenizer={found.name!r} has no tokenizer or processor files: give the base model."
        )
    return found


def _find(setting: str, value: Any) -> Checkpoint:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{setting} is a {type(value).__name__}: give a hub name or a folder.")
    try:
        return Checkpoint.find(value)
    except InputError as error:
        raise InputError(f"{setting}: {error}") from error


def _base_of(adapter: Checkpoint) -> Checkpoint:
    config = adapter.read_json(ADAPTER_CONFIG)
    remedy = f"Name the base yourself, as in LLM(base, adapter={adapter.name!r})."
    if not (name := config.get("base_model_name_or_path")):
        raise InputError(f"{adapter.name!r} is an adapter that names no base model. {remedy}")
    try:
        base = Checkpoint.find(name, None if Path(name).is_dir() else config.get("revision"))
    except InputError as error:
        raise InputError(f"{adapter.name!r} is an adapter for {name!r}. {remedy} Cause: {error}") from error
    if _is_adapter(base):
        raise InputError(f"The base of {adapter.name!r}, {name!r}, holds an adapter itself. {remedy}")
    return base


def _is_adapter(checkpoint: Checkpoint) -> bool:
    return (checkpoint.folder / ADAPTER_CONFIG).is_file()


def _has_weights(checkpoint: Checkpoint) -> bool:
    """Some trainers save the base's config.json with an adapter."""
    if not (checkpoint.folder / "config.json").is_file():
        return False
    with suppress(InputError):
        checkpoint.fetch_weights()
    return any(map(Path.is_file, checkpoint.weight_files))


def _holder(places: Sequence[Checkpoint], group: _Group) -> Checkpoint | None:
    return next((place for place in places if any((place.folder / n).is_file() for n in group[0])), None)


def _with_vocab_size(config: dict[str, Any], rows: int) -> dict[str, Any]:
    changed = config | ({"vocab_size": rows} if "vocab_size" in config else {})
    return changed | {key: config[key] | {"vocab_size": rows} for key in config.keys() & {"text_config"}}
