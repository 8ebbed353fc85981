"""Bring the three stored layouts of experts to one: `experts.NAME_proj.weight`, [experts, outputs, inputs].

FP8 scales follow their weights.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from workbench.errors import InputError
from workbench.models.loading.weights import Stored, read_together
from workbench.models.spec import DecoderSpec

_ONE_BY_ONE = re.compile(r"(.+\.experts\.)(\d+)\.(.+)")
_FUSED = re.compile(r"(.+\.experts\.)(gate_up|down)_proj(_scale_inv)?")


@dataclass(frozen=True)
class Stacked:
    """The `read` of tensors that are stored one by one."""

    members: tuple[Stored, ...]

    def __call__(self) -> Tensor:
        return torch.stack(list(read_together(self.members)))


def with_stacked_experts(stored: Mapping[str, Stored], spec: DecoderSpec) -> dict[str, Stored]:
    assert spec.experts is not None
    # One of the two matrices may be square, and then only the other shows which way both are stored.
    when_transposed = {
        "gate_up_proj": (spec.width, 2 * spec.experts.width),
        "down_proj": (spec.experts.width, spec.width),
    }
    found: dict[str, Stored] = {}
    separate: dict[str, dict[int, Stored]] = defaultdict(dict)
    for name, tensor in stored.items():
        if match := _ONE_BY_ONE.fullmatch(name):
            separate[match[1] + match[3]][int(match[2])] = tensor
        elif (match := _FUSED.fullmatch(name)) and len(tensor.shape) == 3:
            stem, suffix = match[1], f"weight{match[3] or ''}"
            if all(stored.get(stem + n, tensor).shape[1:] == shape for n, shape in when_transposed.items()):
                tensor = _transposed(tensor)
            parts = {"down": tensor} if match[2] == "down" else dict(zip(("gate", "up"), _halves(tensor)))
            found |= {f"{stem}{part}_proj.{suffix}": piece for part, piece in parts.items()}
        else:
            found[name] = tensor
    return found | {name: _stacked(members, spec.experts.count) for name, members in separate.items()}


def _transposed(stored: Stored) -> Stored:
    count, rows, columns = stored.shape
    return replace(stored, shape=torch.Size([count, columns, rows]), read=lambda: stored.read().mT)


def _halves(stored: Stored) -> Iterator[Stored]:
    count, rows, columns = stored.shape

    def part(start: int, stop: int) -> Stored:
        shape = torch.Size([count, stop - start, columns])
        return replace(stored, shape=shape, read=lambda: stored.read()[:, start:stop])

    yield from (part(0, rows // 2), part(rows // 2, rows))


def _stacked(members: Mapping[int, Stored], count: int) -> Stored:
    first = members[min(members)]
    for expert in sorted({*range(count), *members}):
        own = members.get(expert)
        if own is None or expert >= count or (own.shape, own.dtype) != (first.shape, first.dtype):
            raise InputError(
                f"config.json has {count} experts, each with a tensor like {first.name}, but that of expert "
                f"{expert} is missing, extra or of another form: download the checkpoint again."
            )
    read = Stacked(tuple(members[expert] for expert in range(count)))
    return replace(first, shape=torch.Size([count, *first.shape]), read=read)
