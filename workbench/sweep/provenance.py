"""What a run came from, and whether a saved one may be continued."""

from __future__ import annotations

import hashlib
import json
import platform
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from zipfile import ZipFile

import workbench
from workbench.errors import InputError
from workbench.inspect.capture import Declaration
from workbench.models.checkpoint import Checkpoint
from workbench.runtime.core import Runtime
from workbench.sweep.folder import Record
from workbench.sweep.plan import Task

_SAMPLE_BYTES = 4096
_REMEDY = "Give another out= folder, or delete that one to start over."


def describe_model(runtime: Runtime) -> Record:
    """What must stay the same throughout a run."""
    facts = runtime.describe()
    return {
        "name": facts["model"],
        "revision": facts["revision"],
        "fingerprint": fingerprint(runtime.family.checkpoint),
        "dtype": facts["dtype"],
        "weights": facts["weights"],
        "mm_processor_kwargs": runtime.prompts.defaults.given(),
    }


def describe_session(runtime: Runtime) -> Record:
    """What may change between one sitting and the next, with a warning."""
    facts = runtime.describe()
    libraries = {name: version(name) for name in ("torch", "transformers", "numpy", "pillow")}
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        **{name: facts[name] for name in ("device", "kernels", "max_model_len")},
        "versions": {"workbench": workbench.__version__, "python": platform.python_version(), **libraries},
    }


def describe_capture(declared: Declaration) -> Record:
    facts = {name: getattr(declared, name) for name in ("name", "site", "layers", "tokens", "pool", "media")}
    return json.loads(json.dumps(facts, default=repr))  # a slice of layers is saved as it is written


def fingerprint(checkpoint: Checkpoint) -> str:
    """Tells a retrained folder from its former self without reading all of it. A hub commit needs none."""
    if checkpoint.revision is not None:
        return checkpoint.revision
    sha = hashlib.sha256()
    for name in "config.json", "generation_config.json", "tokenizer.json", "chat_template.json":
        sha.update(_read(checkpoint.folder / name))
    for name in "chat_template.jinja", "preprocessor_config.json", "processor_config.json":
        sha.update(_read(checkpoint.folder / name))
    for path in filter(Path.is_file, checkpoint.weight_files):
        if path.suffix == ".bin":  # a zip archive, whose directory has each tensor's checksum
            with ZipFile(path) as archive:
                sha.update(repr([(entry.filename, entry.CRC) for entry in archive.infolist()]).encode())
            continue
        with path.open("rb") as file:
            header = file.read(int.from_bytes(file.read(8), "little"))
            sha.update(header)
            for start, stop in (t["data_offsets"] for k, t in json.loads(header).items() if k[:2] != "__"):
                for offset in start, (start + stop) // 2, max(start, stop - _SAMPLE_BYTES):
                    file.seek(8 + len(header) + offset)
                    sha.update(file.read(min(_SAMPLE_BYTES, stop - offset)))
    return sha.hexdigest()[:40]


def check_resumable(
    where: Path, saved: Record, header: Record, answered: Sequence[Record], tasks: Sequence[Task]
) -> None:
    """A run may grow by more cells, but each answer that it holds must belong to the new sweep too."""
    was, now = saved["model"], header["model"]
    if was["fingerprint"] != now["fingerprint"]:
        other = "as it was before its files changed" if was["name"] == now["name"] else f"not {now['name']!r}"
        raise InputError(f"{where} holds a run of the model {was['name']!r}, {other}. {_REMEDY}")
    before, after = {**was, "capture": saved.get("capture", [])}, {**now, "capture": header["capture"]}
    for name in "dtype", "weights", "mm_processor_kwargs", "capture":
        if before[name] != after[name]:
            raise InputError(f"{where} holds a run with {name}={before[name]}, not {after[name]}. {_REMEDY}")
    planned = {task.id for task in tasks}
    for record in answered:
        if record["id"] not in planned:
            raise InputError(f"{where} holds another sweep: {_difference(record, tasks)}. {_REMEDY}")
    last, this = saved["sessions"][-1], header["sessions"][-1]
    before, after = {**last, **last["versions"]}, {**this, **this["versions"]}
    names = ("device", "kernels", "max_model_len", *this["versions"])
    changes = [f"{k} {before.get(k)} is now {after[k]}" for k in names if before.get(k) != after[k]]
    if changes:
        warnings.warn(f"{where} was saved under other conditions: {'; '.join(changes)}.", stacklevel=2)


def _difference(record: Record, tasks: Sequence[Task]) -> str:
    """Why a saved cell is not among the tasks."""
    media = [item for task in tasks for item in task.record["media"]]
    for item in record["media"]:
        if not any(item["sha256"] == other.get("sha256") for other in media):
            listed = any(item["name"] == other["name"] for other in media)
            return f"{item['name']} {'has changed since' if listed else 'is in it, but not in this one'}"
    if not any(task.prompt == record["prompt"] for task in tasks):
        return f"it has the prompt {record['prompt']!r}, and this one has not"
    for name in sorted({*record["asked"], *tasks[0].settings} - {"prompt"}):
        value = record["asked"].get(name)
        if not any(task.record["asked"].get(name) == value for task in tasks):
            return f"it has {f'no {name}' if value is None else f'{name}={value!r}'}, unlike this one"
    return f"this one does not ask {record['prompt']!r} of the media in its row {record['row']}"


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""
