"""How much memory the engine's settings come to."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import psutil
import torch

from workbench.engine.scheduling.blocks import SPARE_PAGES
from workbench.engine.settings import EngineConfig
from workbench.errors import InputError
from workbench.models.spec import DecoderSpec
from workbench_kernels import PAGE_SIZE

# The pool starts at the smaller of these.
_FIRST_TOKENS, _FIRST_BYTES = 16384, 512 * 2**20
# The encoder cache holds the features of about two pictures at Qwen2-VL's full budget.
_ENCODER_CACHE_TOKENS = 32768
# Of the memory left after the weights. The rest is for activations and the encoder cache.
KV_SHARE = 0.6


@dataclass(frozen=True)
class Capacity:
    context: int  # tokens of one sequence
    first_pages: int
    most_pages: int
    encoder_cache_bytes: int
    page_bytes: int
    kept_free: int  # bytes that cached prompts leave for activations, and for another model

    @classmethod
    def plan(
        cls, config: EngineConfig, spec: DecoderSpec, dtype: torch.dtype, token_bytes: int, room: int
    ) -> Capacity:
        """`token_bytes` is one token's KV cache. `room` is the bytes that may be used beside the weights."""
        page_bytes = token_bytes * PAGE_SIZE
        context = config.context(spec)
        pages = (config.kv_cache_memory_bytes or int(room * KV_SHARE)) // page_bytes
        if pages * PAGE_SIZE < context:
            shortfall = f"The KV cache has room for {max(pages, 0) * PAGE_SIZE} tokens, not {context}"
            knob = "kv_cache_memory_bytes" if config.kv_cache_memory_bytes else "gpu_memory_utilization"
            if config.max_model_len is not None or pages < 1:
                raise InputError(f"{shortfall}: lower max_model_len, raise {knob}, or free some memory.")
            context = pages * PAGE_SIZE
            warnings.warn(f"{shortfall}, so max_model_len is {context}. Raise {knob} for more.", stacklevel=2)
        first = min(pages, _FIRST_TOKENS // PAGE_SIZE, _FIRST_BYTES // page_bytes)
        features = _ENCODER_CACHE_TOKENS * spec.width * (1 + spec.deepstack) * dtype.itemsize
        kept_free = max(0, min(int(room * (1 - KV_SHARE)), room - pages * page_bytes))
        return cls(context, first + SPARE_PAGES, pages + SPARE_PAGES, features, page_bytes, kept_free)

    def affordable_pages(self, device: torch.device) -> int:
        """How many more pages fit now. Memory may have been taken since the plan was made."""
        return (free_memory(device)[0] - self.kept_free) // self.page_bytes


def room_beside(weight_bytes: int, device: torch.device, share: float) -> int:
    """The bytes left to an engine that has loaded its weights, and may use `share` of the device in all."""
    free, total = free_memory(device)
    return min(free, int(total * share) - weight_bytes)


def free_memory(device: torch.device) -> tuple[int, int]:
    """Free and total bytes."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device), total
    memory = psutil.virtual_memory()
    if device.type == "mps":  # it shares the machine's memory, of which Metal allows it a part
        total = torch.mps.recommended_max_memory()
        cached = torch.mps.driver_allocated_memory() - torch.mps.current_allocated_memory()
        return min(memory.available + cached, total - torch.mps.current_allocated_memory()), total
    return memory.available, memory.total
