"""What a run came from."""

import hashlib
import json
import platform
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from zipfile import ZipFile

import workbench
from workbench.inspect.tensors.capture import CaptureSpec
from workbench.models.loading.checkpoint import ADAPTER_FOLDER, Checkpoint
from workbench.runtime.core import Runtime
from workbench.sweep.storage.folder import Record

_SAMPLE_BYTES = 4096
# Saved runs hold the hash of these, in this order. A change would stop them from resuming.
_METADATA = (
    *("config.json", "generation_config.json", "tokenizer.json", "chat_template.json", "chat_template.jinja"),
    *("preprocessor_config.json", "processor_config.json", "vocab.json", "merges.txt", "qwen.tiktoken"),
)


def describe_model(runtime: Runtime) -> Record:
    """What must stay the same throughout a run."""
    facts = runtime.describe()
    return {
        "name": facts["model"],
        "revision": facts["revision"],
        **runtime.family.checkpoint.origins(),
        "fingerprint": fingerprint(runtime.family.checkpoint),
        "dtype": facts["dtype"],
        "weights": facts["weights"],
        "quantization": facts["quantization"],
        "mm_processor_kwargs": runtime.prompts.defaults.given(),
    }


def describe_session(runtime: Runtime) -> Record:
    """What may change between one sitting and the next, with a warning."""
    facts = runtime.describe()
    conditions = "device", "kernels", "batch_invariant", "tensor_parallel_size", "max_model_len"
    libraries = {name: version(name) for name in ("torch", "transformers", "numpy", "pillow")}
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        **{name: facts[name] for name in conditions},
        "versions": {"workbench": workbench.__version__, "python": platform.python_version(), **libraries},
    }


def describe_capture(declared: CaptureSpec) -> Record:
    facts = {name: getattr(declared, name) for name in ("name", "site", "layers", "tokens", "pool", "media")}
    return json.loads(json.dumps(facts, default=repr))  # a slice of layers is saved as it is written


def fingerprint(checkpoint: Checkpoint) -> str:
    """Tells a retrained folder from its former self without reading all of it. A hub commit needs none."""
    if checkpoint.revision is not None and checkpoint.parts is None:
        return checkpoint.revision
    sha = hashlib.sha256()
    for name in _METADATA:
        sha.update(_read(checkpoint.folder / name))
    if not any(checkpoint.folder.glob("chat_template.*")):
        sha.update(_read(checkpoint.folder / "tokenizer_config.json"))  # which then holds the template
    for path in sorted((checkpoint.folder / ADAPTER_FOLDER).glob("*")):
        with path.open("rb") as file:
            sha.update(hashlib.file_digest(file, "sha256").digest())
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


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""
