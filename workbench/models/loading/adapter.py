"""Read a LoRA as PEFT saves it, and refuse every other kind of adapter by name."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from workbench.errors import InputError
from workbench.models.loading.checkpoint import ADAPTER_CONFIG, Checkpoint
from workbench.models.loading.weights import Stored, list_file

_MERGE_FIRST = "Call PEFT's merge_and_unload(), save the result, and load that folder."
# Settings under which an adapter is more than W + scale * B @ A.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "lora_bias": "a bias on LoRA's B matrix",
    "layer_replication": "repeated layers",
    "target_parameters": "LoRA on bare parameters",
    "trainable_token_indices": "trainable tokens",
}
# The others, such as PiSSA, also change the base's weights, and the adapter's file does not hold that change.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")
_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class LowRank:
    """The update scale * B @ A of one module's weight."""

    module: str  # as the adapter spells it
    a: Stored  # [rank, inputs], or a convolution's [rank, channels, ...]
    b: Stored  # [outputs, rank, ...]
    scale: float
    of_table: bool  # a lookup table holds the transpose

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.b.shape[0], *self.a.shape[1:]
        return shape[::-1] if self.of_table else shape

    def factors(self) -> tuple[Tensor, Tensor]:
        """float32 A and B as matrices, with the scale in B."""
        return self.a.read().float().flatten(1), self.b.read().float().flatten(1) * self.scale

    def added_to(self, weight: Tensor) -> Tensor:
        a, b = self.factors()
        update = (b @ a).T if self.of_table else b @ a
        return update.reshape(weight.shape).to(weight.device) + weight


@dataclass(frozen=True)
class Merged:
    """Stands in for a stored weight's `read`, and gives it in float32 with its update."""

    base: Stored
    update: LowRank

    def __call__(self) -> Tensor:
        if self.base.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise InputError(
                f"The adapter changes {self.update.module}, which is quantised in a form that takes no "
                "adapter: load it on the unquantised model."
            )
        return self.update.added_to(self.base.read())


@dataclass(frozen=True)
class Lora:
    """Both mappings are keyed by a parameter's name in the model that was trained."""

    name: str
    updates: Mapping[str, LowRank]
    replacements: Mapping[str, Stored]  # modules_to_save, trained biases and resized embeddings

    @classmethod
    def read(cls, adapter: Checkpoint) -> Lora:
        """From the file's header alone."""
        config = adapter.read_json(ADAPTER_CONFIG)
        check_kind(adapter.name, config)
        file = adapter.fetch_adapter()
        factors: dict[tuple[str, bool], dict[str, Stored]] = {}
        replacements = {}
        for tensor in list_file(file):
            name = tensor.name.removeprefix("base_model.model.")
            if match := _FACTOR.fullmatch(name):
                factors.setdefault((match[1], bool(match[2])), {})[match[3]] = tensor
            elif ".original_module." not in name:
                replacements[_WRAPPERS.sub("", name)] = tensor
        updates = {}
        for (module, of_table), pair in factors.items():
            if len(pair) < 2 or pair["A"].shape[:1] != pair["B"].shape[1:2]:
                raise InputError(f"{file} has no matching lora_A and lora_B for {module}: save it again.")
            scale = _scale(config, module, pair["A"].shape[0])
            updates[f"{module}.weight"] = LowRank(module, pair["A"], pair["B"], scale, of_table)
        if not updates and not replacements:
            raise InputError(f"{file} holds no tensors, as after some sharded training runs: save it again.")
        return cls(adapter.name, updates, replacements)

    @property
    def vocab_size(self) -> int | None:
        """The rows of the embedding table, if the adapter brings its own."""
        tables = (t for name, t in self.replacements.items() if name.endswith(".embed_tokens.weight"))
        return next((table.shape[0] for table in tables), None)

    def over(self, base: Mapping[str, Stored], rename: Callable[[str], str]) -> dict[str, Stored]:
        """`base` as the adapter leaves it. Each tensor keeps the dtype that the base states for it."""
        stored = dict(base)
        replacements = {rename(name): tensor for name, tensor in self.replacements.items()}
        updates = {rename(name): update for name, update in self.updates.items()}
        # PEFT changes the table or the head without the other, even where the base ties them.
        tied = _EMBEDDINGS in stored and not stored.keys() & {_HEAD, "lm_head.qweight"}
        if tied and {_EMBEDDINGS, _HEAD} & {*replacements, *updates}:
            stored[_HEAD] = stored[_EMBEDDINGS]
        for name, tensor in replacements.items():
            if name not in stored:
                raise self.misfit(tensor.name)
            stored[name] = replace(tensor, dtype=stored[name].dtype)
        for name, update in updates.items():
            if name not in stored and (name := name.removesuffix("weight") + "qweight") not in stored:
                raise self.misfit(update.module)
            if name.endswith(".weight"):
                self.check_shape(update, stored[name].shape)
            stored[name] = replace(stored[name], read=Merged(stored[name], update))
        return stored

    def check_shape(self, update: LowRank, shape: tuple[int, ...]) -> None:
        if update.shape != tuple(shape):
            raise InputError(
                f"The adapter {self.name!r} was trained on a {update.module} of {list(update.shape)}, but "
                f"this model's is {list(shape)}: load it on the model that its {ADAPTER_CONFIG} names."
            )

    def misfit(self, name: str) -> InputError:
        return InputError(
            f"The adapter {self.name!r} changes {name}, which this model does not have: load it on the "
            f"model that its {ADAPTER_CONFIG} names."
        )


def check_kind(name: str, config: Mapping[str, Any]) -> None:
    if (kind := str(config.get("peft_type")).upper()) != "LORA":
        raise InputError(f"{name!r} is an adapter of type {kind}, and only LoRA is supported. {_MERGE_FIRST}")
    for key, variant in _VARIANTS.items():
        if config.get(key):
            raise InputError(f"{name!r} uses {variant} ({key}), which is not supported. {_MERGE_FIRST}")
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise InputError(
            f"{name!r} has init_lora_weights={start!r}, which also changes the base's weights, and is not "
            f"supported. {_MERGE_FIRST}"
        )


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    """The first pattern that matches the end of the module's name sets alpha."""
    patterns = (config.get("alpha_pattern") or {}).items()
    matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(matching, config.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
