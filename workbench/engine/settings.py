"""The keyword arguments of `LLM`. This module needs no torch, so that `--help` can list them quickly."""

# ruff: noqa: RUF009  # setting() returns a dataclass field
from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from workbench import checks
from workbench.checks import SWITCH, TEXT, Kind, choice, number, setting, whole
from workbench.errors import InputError
from workbench.params import MediaOptions
from workbench.processor_kwargs import from_media_io_kwargs

if TYPE_CHECKING:
    import torch

    from workbench.models.spec import DecoderSpec


def _check_limits(name: str, value: Any) -> dict[str, int]:
    limits = checks.check_dict(name, value, "a dict, as in {'image': 4}")
    checks.check_names(f"{name} key", limits, ("image", "video", "audio"))
    counts = {}
    for kind, count in limits.items():
        if isinstance(count, Mapping):
            # The sizes only shape the dummy inputs with which vLLM measures its memory.
            checks.check_names(f"{name} key", count, ("count", "width", "height", "num_frames", "length"))
            if "count" not in count:
                continue
            count = count["count"]
        counts[kind] = checks.check_int(f"{name}[{kind!r}]", count, 0)
    if counts.pop("audio", 0):
        raise InputError(f"{name} allows audio, which is not supported: give 'audio': 0, or leave it out.")
    return counts


def _check_media_io(name: str, value: Any) -> dict[str, Any]:
    MediaOptions(**from_media_io_kwargs(value))
    return dict(value)


def _check_overrides(name: str, value: Any) -> dict[str, Any]:
    overrides = checks.check_dict(name, value, "a dict of settings in config.json")
    try:
        return json.loads(json.dumps(dict(overrides)))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold only what config.json can ({error}): use plain values.") from None


_LIMITS = Kind(checks.mapping, _check_limits)
_MEDIA_SETTINGS = Kind(checks.mapping, lambda name, value: MediaOptions.parse(value).given())


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    # Checking these two takes torch, so Runtime does it.
    dtype: str | torch.dtype = setting("auto", TEXT, "auto, float32, float16 or bfloat16")
    device: str | torch.device = setting("auto", TEXT, "auto, cpu, cuda, cuda:N or mps")
    revision: str | None = setting(None, TEXT, "a branch, tag or commit on the hub")
    adapter: str | os.PathLike[str] | None = setting(None, TEXT, "a PEFT LoRA, by hub name or folder")
    tokenizer: Any = setting(None, TEXT, "the hub name or folder with the tokenizer, template and processor")
    hf_overrides: Mapping[str, Any] | None = setting(
        None, Kind(checks.mapping, _check_overrides), "changes to config.json, such as YaRN, as JSON"
    )
    seed: int | None = setting(None, whole(), "seeds the requests that bring none")
    max_model_len: int | None = setting(None, whole(2), "the context, in tokens")
    max_num_seqs: int = setting(64, whole(1), "sequences in one batch")
    max_num_batched_tokens: int = setting(2048, whole(1), "tokens in one step")
    enable_prefix_caching: bool = setting(True, SWITCH, "reuse the KV cache of earlier prompts")
    gpu_memory_utilization: float = setting(
        0.9, number(0, 1, above=True), "the share of the device's memory to stay within"
    )
    kv_cache_memory_bytes: int | None = setting(None, whole(1), "the largest size of the KV cache")
    enforce_eager: bool = setting(False, SWITCH, "use no CUDA graphs, and on a CPU no step replay")
    batch_invariant: bool | None = setting(
        None, SWITCH, "give the same bits in any batch (default: on a CPU, where it costs nothing)"
    )
    limit_mm_per_prompt: Mapping[str, int] | None = setting(
        None, _LIMITS, "the most media in one prompt, as in image=4,video=1"
    )
    mm_processor_kwargs: Mapping[str, Any] | None = setting(
        None, _MEDIA_SETTINGS, "default media settings, as JSON"
    )
    media_io_kwargs: Mapping[str, Any] | None = setting(
        None, Kind(checks.mapping, _check_media_io), "vLLM's way to give a video's num_frames or fps, as JSON"
    )
    tensor_parallel_size: int = setting(1, whole(1), "how many cards, or CPU processes, share the decoder")
    quantization: str | None = setting(
        None,
        choice("int8", "int4", "gptq", "awq", "fp8"),
        "int8 or int4 round the weights for speed, and change answers; gptq, awq and fp8 are detected",
    )
    kernels: str = setting(
        "auto", choice("auto", "reference", "triton", what="kernel set"), "auto, reference or triton"
    )
    model_impl: str = setting(
        "auto",
        choice("auto", "native", "transformers"),
        "native (our own code), transformers (its class in our engine), or auto",
    )
    trust_remote_code: bool = setting(
        False, Kind(bool), "accepted as in vLLM; no model here needs remote code, and none is run"
    )

    def __post_init__(self) -> None:
        checks.check_settings(self)

    def context(self, spec: DecoderSpec) -> int:
        if self.max_model_len is not None and self.max_model_len > spec.context:
            raise InputError(
                f"max_model_len={self.max_model_len} exceeds the model's {spec.context} positions: lower it."
            )
        return self.max_model_len or spec.context
