"""Whether a model will fit, judged from its config before any weight is downloaded, and what would."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from workbench.engine.memory.capacity import KV_SHARE
from workbench.engine.scheduling.states import SPARE_ROWS
from workbench.engine.settings import EngineConfig
from workbench.errors import InputError
from workbench.layers.quantized.int4_formats import Scheme
from workbench.layers.weights.parameter import allocate
from workbench.models.family import Family
from workbench.models.loading.loader import DTYPES, Precision, expected_precision, lacks_bfloat16
from workbench.models.loading.quantization import GATES, ROUNDINGS, Quantization, use_quantized, use_rounded
from workbench.models.model import Model
from workbench.models.shards import Shard, plan_shards
from workbench.models.transformers.family import TransformersFamily

# Without max_model_len the context shrinks to the room that there is, but less than this is of no use.
_LEAST_CONTEXT = 1024
_USUAL_INT4 = Scheme("gptq", 128)
_RANK_COUNTS = (2, 4, 8, 16)


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes on the fullest card, or in all on a CPU. The tower's work on a picture is left out."""

    weights: int
    working: int  # the KV cache and recurrent state of one full sequence, and a step's activations

    @property
    def total(self) -> int:
        return self.weights + self.working


@dataclass(frozen=True)
class LoadPlan:
    """One way to load a model."""

    family: Family
    config: EngineConfig
    scheme: Quantization | None
    dtype: torch.dtype | None
    device: torch.device

    @property
    def context(self) -> int:
        return self.config.max_model_len or min(self.family.spec.context, _LEAST_CONTEXT)

    @cached_property
    def need(self) -> MemoryEstimate:
        needs = [
            self._need(shard) for shard in plan_shards(self.family.spec, self.config.tensor_parallel_size)
        ]
        if self.device.type == "cuda":
            return max(needs, key=lambda need: need.total)
        return MemoryEstimate(sum(need.weights for need in needs), sum(need.working for need in needs))

    def fits(self, free: int, total: int) -> bool:
        try:
            return self.need.total <= min(free, total * self.config.gpu_memory_utilization)
        except InputError:  # the model cannot be cut that way
            return False

    def changed(self, **settings: Any) -> LoadPlan:
        return replace(self, config=replace(self.config, **settings))

    def _need(self, shard: Shard) -> MemoryEstimate:
        spec, config = self.family.spec, self.config
        precision = expected_precision(self.family.checkpoint, self.dtype, self.device)
        cache = self.context * self.family.kv_bytes_per_token(precision.compute, shard)
        cache += (SPARE_ROWS + 1) * self.family.recurrent_bytes(precision.compute, shard)
        tokens = min(config.max_num_batched_tokens, config.context(spec))
        routed = spec.experts.per_token * (3 * shard.expert_neurons.size + spec.width) if spec.experts else 0
        step = tokens * (3 * shard.neurons.size + routed + 4 * spec.width) * precision.compute.itemsize
        # Unless it is given a size, the cache gets only its share of what the weights leave.
        working = max(cache + step, 0 if config.kv_cache_memory_bytes else round(cache / KV_SHARE))
        return MemoryEstimate(self._weight_bytes(shard, precision), working)

    def _weight_bytes(self, shard: Shard, precision: Precision) -> int:
        if isinstance(self.family, TransformersFamily):  # which is built in the compute dtype
            return self.family.outline.num_parameters() * precision.compute.itemsize
        spec = self.family.spec
        kinds = Counter(self.family.layer_kinds)  # one layer stands for all of its kind
        model = Model(spec, self.family.build_tower(), list(kinds), shard)
        if self.scheme is not None:
            use_quantized(model, self.scheme, _is_usually_packed)
        elif rounding := ROUNDINGS.get(self.config.quantization or ""):
            use_rounded(model, rounding, self.device)
        for module in model.held().values():
            allocate(module, torch.device("meta"), precision.weights, precision.compute)
        repeats = zip(model.model.layers, kinds.values())
        others = sum((count - 1) * own.nbytes for layer, count in repeats for own in layer.parameters())
        return model.nbytes + others


def _is_usually_packed(stem: str) -> bool:
    return stem.startswith("model.layers.") and not stem.endswith(GATES)


def check_fit(load: LoadPlan, free: int, total: int) -> None:
    """`free` and `total` are the device's bytes. Further cards are taken to be like the first."""
    need, room = load.need, min(free, int(total * load.config.gpu_memory_utilization))
    if need.total <= room:
        return
    where = "on a card" if load.device.type == "cuda" else "of memory"
    remedies = list(_remedies(load, free, total))
    advice = (
        f"try one of these, which would fit: {'; '.join(remedies)}" if remedies else "load a smaller model"
    )
    raise InputError(
        f"{load.family.checkpoint.name!r} needs about {_size(need.total)} {where} ({_size(need.weights)} of "
        f"weights, and {_size(need.working)} to run {load.context:,} tokens), but {_size(room)} is "
        f"available. Free some memory, or {advice}."
    )


def _remedies(load: LoadPlan, free: int, total: int) -> Iterator[str]:
    """Each one is estimated in its turn, and named only if it fits."""
    releases = {"": load}
    if load.scheme is None and load.family.loads_int4:
        releases["a 4-bit release (GPTQ-Int4 or AWQ)"] = replace(load, scheme=_USUAL_INT4)
    if load.scheme is None and not isinstance(load.family, TransformersFamily):
        for method in ROUNDINGS:
            if (option := load.changed(quantization=method)).fits(free, total):
                yield f"quantization={method!r}, at {_size(option.need.total)}"
                break
    for release, option in releases.items():
        if option.fits(free, total):
            yield f"{release}, at {_size(option.need.total)}"
            continue
        prefix = f"{release} with " if release else ""
        if context := _longest_context(option, free, total):
            yield f"{prefix}max_model_len={context}"
        # Ranks on a CPU share one memory.
        more = [
            n for n in _RANK_COUNTS if n > load.config.tensor_parallel_size and load.device.type == "cuda"
        ]
        if isinstance(load.family, TransformersFamily):
            continue
        if ranks := next((n for n in more if option.changed(tensor_parallel_size=n).fits(free, total)), None):
            each = _size(option.changed(tensor_parallel_size=ranks).need.total)
            yield f"{prefix}tensor_parallel_size={ranks}, at {each} on each card"
    for name in "auto", "float16" if lacks_bfloat16(load.device) else "bfloat16":
        if replace(load, dtype=DTYPES.get(name)).fits(free, total):
            yield f"dtype={name!r}"
            break
    for percent in range(int(100 * load.config.gpu_memory_utilization) + 1, 99):
        if load.need.total <= min(free, total * percent / 100):
            yield f"gpu_memory_utilization={percent / 100}"
            break


def _longest_context(load: LoadPlan, free: int, total: int) -> int | None:
    """The largest power of two that fits."""
    context = 1 << (load.context - 1).bit_length() >> 1
    while context >= _LEAST_CONTEXT // 4:
        if load.changed(max_model_len=context).fits(free, total):
            return context
        context //= 2
    return None


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
