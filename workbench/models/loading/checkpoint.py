"""Find a checkpoint by hub name or folder, and read its metadata files."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tqdm import tqdm

from workbench import samples
from workbench.errors import InputError
from workbench.progress import download_bars

DEFAULT_MODEL = "Qwen/Qwen2-VL-2B-Instruct"
LAPTOP_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# Where a gathered folder keeps its adapter. transformers would apply one that lay beside the weights.
ADAPTER_FOLDER = ".adapter"
# Only what we or transformers' processor read: offline, the hub's client refuses a cache that lacks a file
# which was asked for and which the repo has.
_METADATA = [
    "config.json", "generation_config.json", "chat_template.jinja", "chat_template.json",
    "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json",
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", ADAPTER_CONFIG,
]  # fmt: skip
_VOCABULARY = ["vocab.json", "merges.txt", "qwen.tiktoken"]  # read where there is no tokenizer.json
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in transformers' order of preference


class TemporaryFolder:
    """It goes with this object. A copy in another process, pickled or forked, only uses it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="workbench-model-"))
        weakref.finalize(self, _remove, self.path, os.getpid())

    def link(self, files: Iterable[Path], folder: str = "") -> None:
        """Link to those of the files that exist."""
        (self.path / folder).mkdir(exist_ok=True)
        for file in filter(Path.is_file, files):
            if not (link := self.path / folder / file.name).is_symlink():
                link.symlink_to(file.absolute())


@dataclass(frozen=True)
class Parts:
    """Where the files of a gathered checkpoint came from."""

    base: Checkpoint
    adapter: Checkpoint | None
    lenders: tuple[Checkpoint, ...]  # of tokenizer, template and processor files, apart from those two
    overrides: Mapping[str, Any] | None = None  # of the base's config.json


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the caller gave it
    folder: Path
    revision: str | None = None  # the hub commit; None for a folder
    scratch: TemporaryFolder | None = None  # holds `folder`, if that is our own
    parts: Parts | None = None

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
        checkpoint = cls(name, folder, folder.name)
        if not (folder / "tokenizer.json").is_file():
            checkpoint._fetch(_VOCABULARY, tqdm_class=_NoBar)
        return checkpoint

    def fetch_weights(self) -> None:
        """Download the first form of the weights that the repo lists, unless the cache has a whole one."""
        if self.parts and self.scratch:
            base = self.parts.base
            base.fetch_weights()
            self.scratch.link([*base.weight_files, *(base.folder / f"{one}.index.json" for one in _WEIGHTS)])
            return
        if self.revision is None or all(map(Path.is_file, self.weight_files)):
            return
        for single in _WEIGHTS:
            if not self._fetch([single]):
                return
            self._fetch([f"{single}.index.json"], tqdm_class=_NoBar)
            if shards := self._shards(single):
                if missing := self._fetch(shards):
                    raise _no_weights(self.name, f"{missing[0]}, which its {single}.index.json names")
                return
        raise _no_weights(self.name, f"{' or '.join(_WEIGHTS)}, whole or in shards")

    def fetch_adapter(self) -> Path:
        """The file of an adapter's weights."""
        for name in ADAPTER_WEIGHTS:
            if self.revision is not None and not (self.folder / name).is_file():
                _download(self.name, self.revision, [ADAPTER_CONFIG, name])
            if (self.folder / name).is_file():
                return self.folder / name
        raise InputError(f"{self.name!r} has no {ADAPTER_WEIGHTS[0]}: save the adapter there again.")

    @property
    def adapter(self) -> Checkpoint | None:
        return self.parts.adapter if self.parts else None

    @property
    def overrides(self) -> Mapping[str, Any] | None:
        return self.parts.overrides if self.parts else None

    def origins(self) -> dict[str, Any]:
        """Whatever else this checkpoint was gathered from."""
        if self.parts is None:
            return {}
        names = {
            "base_model": self.parts.base.name != self.name and self.parts.base.name,
            "adapter": self.adapter and self.adapter.name,
            "adapter_revision": self.adapter and self.adapter.revision,
            "tokenizer": " and ".join(lender.name for lender in self.parts.lenders),
            "hf_overrides": self.overrides,
        }
        return {role: name for role, name in names.items() if name}

    @property
    def weight_files(self) -> list[Path]:
        """A single file comes before an index, because saving one over shards leaves their index behind."""
        for single in _WEIGHTS:
            if (self.folder / single).is_file():
                return [self.folder / single]
            if shards := self._shards(single):
                return [self.folder / name for name in shards]
        return [self.folder / _WEIGHTS[0]]

    def _shards(self, single: str) -> list[str]:
        return sorted(set((self.read_json(f"{single}.index.json").get("weight_map") or {}).values()))

    def _fetch(self, files: list[str], **options: Any) -> list[str]:
        """Download those of the files that the repo lists, and return the others."""
        # The client warns if nothing matches, and config.json is already here.
        _download(self.name, self.revision, ["config.json", *files], **options)
        return [file for file in files if not (self.folder / file).is_file()]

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
            raise InputError(
                f"{self.name!r} has no preprocessor_config.json: save the processor there too, "
                "or name the base model as tokenizer=."
            )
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


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def _download(name: str, revision: str | None, patterns: list[str], **options: Any) -> Path:
    from huggingface_hub import snapshot_download

    try:
        with download_bars() as bars:
            options.setdefault("tqdm_class", bars)
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, **options))
    except Exception as error:  # the hub client raises OSError, ValueError and its HTTP library's errors
        raise InputError(_why_not_fetched(name, revision, error)) from error


def _why_not_fetched(name: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub import errors, is_offline_mode

    log_in = "run `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name!r} is gated. Ask for access at https://huggingface.co/{name}, "
            f"and once it is granted, {log_in} with a token of that account."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return (
            f"{name!r} has no such revision: {revision or 'main'!r}. "
            "Set revision to one of the repo's branches, tags or commits."
        )
    unauthorized = isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 401
    if unauthorized and "Invalid credentials" in str(error):
        return f"The hub refused your token for {name!r}: {log_in} with a valid one."
    if unauthorized or isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{name!r} was not found on the hub, and is not a folder here. Check the spelling. "
            f"If the repo is private, {log_in}. {_alternatives(name)}"
        )
    # The client puts its reason on later lines, or in the error that it wraps.
    cause = " ".join(str(error).split()) or type(error).__name__
    if error.__cause__ and (inner := " ".join(str(error.__cause__).split())) not in cause:
        cause += f" {inner}"
    if is_offline_mode():
        which = repr(name) if revision is None else f"{name!r} at revision {revision!r}"
        return (
            f"HF_HUB_OFFLINE is set, and the cache does not hold all of {which}. Load it once with that "
            f"variable unset. {_alternatives(name)} The hub's client says: {cause}"
        )
    return f"Could not fetch {name!r} from the hub ({cause}). {_alternatives(name)}"


def _no_weights(name: str, files: str) -> InputError:
    return InputError(
        f"{name!r} has no {files}. If the hub is out of reach or HF_HUB_OFFLINE is set, only the cache was "
        "searched: load it once online. Otherwise name a repo or a revision that holds the whole weights."
    )


def _alternatives(failed: str) -> str:
    laptop = "" if failed == LAPTOP_MODEL else f"{LAPTOP_MODEL!r} (0.5 GB, runs on a laptop), "
    return f"Give a folder that holds a checkpoint, {laptop}or 'shapes' (a bundled toy that works offline)."
