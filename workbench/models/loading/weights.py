"""Read weight files a tensor at a time, and check them against what the model wants."""

import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from workbench.errors import InputError
from workbench.layers.weights.loading import WeightLoader
from workbench.models.loading.checkpoint import Checkpoint
from workbench.progress import ProgressBar

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I32": torch.int32}
_DTYPES["I64"] = torch.int64  # the position ids that older towers saved
_DTYPES["F8_E4M3"] = torch.float8_e4m3fn

# Some releases of transformers applied the decoder's prefix again when they saved, and to the tower too.
NESTED_NAMES = {
    r"^model\.(?:language_model\.)+visual\.": "model.visual.",
    r"^model\.language_model\.(?:language_model\.)+": "model.language_model.",
}


@dataclass(frozen=True)
class Stored:
    """A tensor in a weight file, not yet read."""

    name: str  # as the file spells it
    file: Path
    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


def list_weights(checkpoint: Checkpoint) -> list[Stored]:
    """Every stored tensor, from the files' headers alone."""
    return [tensor for file in checkpoint.weight_files for tensor in list_file(file)]


def unnested(name: str) -> str:
    for pattern, replacement in NESTED_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def check_weights(stored: Mapping[str, Stored], loaders: Mapping[str, WeightLoader]) -> None:
    """Both are keyed by the model's names."""
    problems = []
    if missing := loaders.keys() - stored.keys():
        problems.append(f"lacks {_some(missing)}")
    if unexpected := stored.keys() - loaders.keys():
        problems.append(f"has unexpected {_some(stored[name].name for name in unexpected)}")
    if misshapen := [
        f"{tensor.name} is {list(tensor.shape)}, not {list(loaders[name].shape)}"
        for name, tensor in stored.items()
        if name in loaders and tensor.shape != loaders[name].shape
    ]:
        problems.append(f"has wrong shapes in {_some(misshapen)}")
    if problems:
        raise InputError(f"The checkpoint {'; and it '.join(problems)}. Its weights must match config.json.")


@torch.no_grad()
def fill_weights(stored: Mapping[str, Stored], loaders: Mapping[str, WeightLoader]) -> None:
    """Copy shard by shard. The largest tensors go first, while most of the model is still untouched."""
    order = sorted(stored, key=lambda name: (stored[name].file, -stored[name].nbytes))
    total = sum(tensor.nbytes for tensor in stored.values())
    with ProgressBar(
        total=total, desc="Loading", unit="B", unit_scale=True, delay=0.2, mininterval=0.5
    ) as bar:
        for name in order:
            loaders[name].fill(stored[name].read())
            bar.update(stored[name].nbytes)


def list_file(file: Path) -> list[Stored]:
    if not file.is_file():
        raise InputError(f"The weight file {file} is missing: download the checkpoint again.")
    if file.suffix == ".bin":
        return [
            Stored(name, file, tensor.shape, tensor.dtype, partial(_read_pickled, file, name))
            for name, tensor in _unpickle(file).items()
        ]
    try:
        with safe_open(file, "pt") as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
            headers = {name: (part.get_shape(), part.get_dtype()) for name, part in slices.items()}
    except (SafetensorError, OSError) as error:
        raise InputError(f"{file} is damaged or cut short ({error}): download it again.") from error
    found = []
    for name, (shape, dtype) in headers.items():
        if dtype not in _DTYPES:
            raise InputError(f"{name} in {file} is stored as {dtype}. Supported: {', '.join(_DTYPES)}.")
        found.append(Stored(name, file, torch.Size(shape), _DTYPES[dtype], partial(_read, file, name)))
    return found


def read_together(tensors: Iterable[Stored]) -> Iterator[Tensor]:
    """As the files hold them. Opening a file parses its header, which may list thousands of experts."""
    for file, group in groupby(tensors, lambda tensor: tensor.file):
        if file.suffix == ".bin":
            yield from map(_unpickle(file).__getitem__, (tensor.name for tensor in group))
        else:
            with safe_open(file, "pt") as opened:
                yield from (opened.get_tensor(tensor.name) for tensor in group)


def _read(file: Path, name: str) -> Tensor:
    # Mapping the file anew for each tensor lets its pages go once they are copied.
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(name)


def _read_pickled(file: Path, name: str) -> Tensor:
    return _unpickle(file)[name]


def _unpickle(file: Path) -> dict[str, Tensor]:
    """Maps the tensors without reading them. `weights_only` keeps the pickle from running code."""
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{file} is damaged or holds more than tensors, so it is not loaded: download it again."
        ) from error
    except (RuntimeError, OSError, EOFError) as error:
        raise InputError(
            f"{file} is damaged, cut short or older than torch 1.6: download or save it again."
        ) from error
    if not isinstance(tensors, dict) or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise InputError(f"{file} is not a dict of tensors: save the model's state_dict() there.")
    return tensors


def _some(items: Iterable[str], most: int = 8) -> str:
    names = sorted(items)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return f"tensor{'s' * (len(names) > 1)} {', '.join(names[:most])}{more}"
