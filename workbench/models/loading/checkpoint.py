"""Find a checkpoint by hub name or folder, and read its metadata files."""

from __future__ import annotations

import json
import math
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tqdm import tqdm

from workbench import samples
from workbench.errors import InputError

DEFAULT_MODEL = "Qwen/Qwen2-VL-2B-Instruct"
LAPTOP_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_METADATA = ["*.json", "*.jinja", "*.txt", "*.tiktoken"]


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the caller gave it
    folder: Path
    revision: str | None = None  # the hub commit; None for a folder

    @classmethod
    def find(cls, model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
        """Locate the metadata. A hub checkpoint's weights are not downloaded until `fetch_weights`."""
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"model={model!r}: give a hub name, a folder, or 'shapes'.")
        name = os.fspath(model)
        folder = Path(name).expanduser()
        if name == "shapes" and not (folder / "config.json").is_file():
            folder = samples.shapes_model()
        if folder.is_dir():
            if revision is not None:
                raise InputError(f"revision={revision!r} applies to hub names, but {name!r} is a folder.")
            return cls(name, folder)
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
            raise InputError(f"{name!r} is neither a folder nor a hub name. {_alternatives(name)}")
        folder = _download(name, revision, _METADATA, tqdm_class=_NoBar)
        return cls(name, folder, folder.name)

    def fetch_weights(self) -> None:
        missing = [path.name for path in self.weight_files if not path.is_file()]
        if missing and self.revision is not None:
            _download(self.name, self.revision, missing)

    @property
    def weight_files(self) -> list[Path]:
        """In transformers' order of preference. Saving one file over shards leaves their index behind."""
        for single in "model.safetensors", "pytorch_model.bin":
            if (self.folder / single).is_file():
                return [self.folder / single]
            if shards := self.read_json(f"{single}.index.json").get("weight_map"):
                return [self.folder / name for name in sorted(set(shards.values()))]
        return [self.folder / "model.safetensors"]

    @cached_property
    def config(self) -> dict[str, Any]:
        config = self.read_json("config.json")
        if not config:
            raise InputError(f"{self.name!r} has no config.json: give the folder that holds it.")
        return config

    @cached_property
    def text_config(self) -> dict[str, Any]:
        """The decoder's settings, which older releases keep at the top level."""
        levels = self.config, self.config.get("text_config") or {}
        # Either level may say so, while the other holds a stale default.
        tied = any(level.get("tie_word_embeddings") for level in levels)
        return levels[0] | levels[1] | {"tie_word_embeddings": tied}

    @cached_property
    def image_config(self) -> dict[str, Any]:
        """The image processor's settings, which current transformers nests in processor_config.json."""
        nested = self.read_json("processor_config.json").get("image_processor")
        found = nested or self.read_json("preprocessor_config.json")
        if not found:
            raise InputError(f"{self.name!r} has no preprocessor_config.json: save the processor there too.")
        return found

    @cached_property
    def chat_template(self) -> str:
        """The processor's template. The tokenizer's comes last, since it may know only text."""
        if (path := self.folder / "chat_template.jinja").is_file():
            return path.read_text(encoding="utf-8")
        for name in "chat_template.json", "tokenizer_config.json":
            if isinstance(template := self.read_json(name).get("chat_template"), str):
                return template
        raise InputError(f"{self.name!r} has no chat template: add one, or pass a raw prompt to generate().")

    def check_image_steps(self, resample: int) -> None:
        """Refuse an image processor that prepares pictures otherwise. `resample` is Pillow's number."""
        steps = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True, "resample": resample}
        for key, ours in steps.items():
            if (theirs := self.image_config.get(key)) is not None and not math.isclose(
                theirs, ours, rel_tol=1e-6
            ):
                raise InputError(
                    f"The image processor of {self.name!r} has {key}={theirs!r}; only {ours!r} is supported."
                )

    def read_json(self, name: str) -> dict[str, Any]:
        """A metadata file, or an empty dict if the checkpoint has none of that name."""
        path = self.folder / name
        try:
            return json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON ({error}): download it again.") from error


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def _download(name: str, revision: str | None, patterns: list[str], **options: Any) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, **options))
    except Exception as error:  # the hub client raises OSError, ValueError and its HTTP library's errors
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"Could not fetch {name!r} from the hub ({cause}). {_alternatives(name)}") from error


def _alternatives(failed: str) -> str:
    laptop = "" if failed == LAPTOP_MODEL else f"{LAPTOP_MODEL!r} (0.5 GB, runs on a laptop), "
    return f"Give a folder that holds a checkpoint, {laptop}or 'shapes' (a bundled toy that works offline)."
