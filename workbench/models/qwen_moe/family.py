"""Where the releases with experts differ from their dense siblings."""

from collections.abc import Sequence
from dataclasses import replace

from workbench.errors import InputError
from workbench.models.decoder import LayerKind
from workbench.models.loading.weights import Stored
from workbench.models.qwen3_5.family import Qwen35
from workbench.models.qwen3_vl.family import Qwen3VL
from workbench.models.qwen_moe.experts import MixtureOfExperts
from workbench.models.qwen_moe.tensors import with_stacked_experts
from workbench.models.spec import DecoderSpec, ExpertSpec


class _WithExperts(Qwen3VL):
    loads_int4 = False

    def read_spec(self) -> DecoderSpec:
        experts = ExpertSpec.from_config(self.checkpoint.text_config, shared=isinstance(self, Qwen35))
        return replace(super().read_spec(), experts=experts)

    def stored_tensors(self) -> dict[str, Stored]:
        for name in (*self.lora.updates, *self.lora.replacements) if self.lora else ():
            if ".experts." in name:
                raise InputError(
                    f"The adapter changes {name}, and routed experts take no adapter: merge it into the "
                    "model, save that, and load the folder."
                )
        return with_stacked_experts(super().stored_tensors(), self.spec)


class Qwen3VLMoe(_WithExperts):
    @property
    def layer_kinds(self) -> Sequence[LayerKind]:
        config, sparse = self.checkpoint.text_config, LayerKind(feed_forward=MixtureOfExperts)
        dense, every = config.get("mlp_only_layers") or (), config.get("decoder_sparse_step", 1)
        return [
            LayerKind() if layer in dense or (layer + 1) % every else sparse
            for layer in range(self.spec.layers)
        ]


class Qwen35Moe(_WithExperts, Qwen35):
    feed_forward = MixtureOfExperts
