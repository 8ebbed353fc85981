"""How much memory the engine's settings come to."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import psutil
import torch

from workbench.engine.scheduling.blocks import SPARE_PAGES
from workbench.engine.scheduling.states import SPARE_ROWS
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
# Recurrent states take at most this part of that share.
_STATE_SHARE = 0.5
_MOST_SNAPSHOTS = 64


@dataclass(frozen=True)
class Capacity:
    context: int  # tokens of one sequence
    first_pages: int
    most_pages: int
    encoder_cache_bytes: int
    page_bytes: int
    kept_free: int  # bytes that cached prompts leave for activations, and for another model
    most_running: int  # sequences
    most_snapshots: int  # of recurrent state

    @classmethod
    def plan(
        cls,
        config: EngineConfig,
        spec: DecoderSpec,
        dtype: torch.dtype,
        token_bytes: int,
        room: int,
        state_bytes: int = 0,
    ) -> Capacity:
        """`token_bytes` is one token's KV cache, and `state_bytes` one sequence's recurrent state.

        `room` is the bytes that may be used beside the weights.
        """
        page_bytes = token_bytes * PAGE_SIZE
        context = config.context(spec)
        running, snapshots, states = config.max_num_seqs, 0, 0
        if state_bytes:
            running, snapshots = _plan_states(config, page_bytes, state_bytes, int(room * KV_SHARE))
            states = (SPARE_ROWS + running + snapshots) * state_bytes
        pages = (config.kv_cache_memory_bytes or int(room * KV_SHARE) - states) // page_bytes
        if pages * PAGE_SIZE < context:
            shortfall = f"The KV cache has room for {max(pages, 0) * PAGE_SIZE} tokens, not {context}"
            knob = "kv_cache_memory_bytes" if config.kv_cache_memory_bytes else "gpu_memory_utilization"
            if config.max_model_len is not None or pages < 1:
                raise InputError(f"{shortfall}: lower max_model_len, raise {knob}, or free some memory.")
            context = pages * PAGE_SIZE
            warnings.warn(f"{shortfall}, so max_model_len is {context}. Raise {knob} for more.", stacklevel=2)
        first = min(pages, _FIRST_TOKENS // PAGE_SIZE, _FIRST_BYTES // page_bytes)
        features = _ENCODER_CACHE_TOKENS * spec.width * (1 + spec.deepstack) * dtype.itemsize
        kept_free = max(0, min(int(room * (1 - KV_SHARE)), room - states - pages * page_bytes))
        sizes = first + SPARE_PAGES, pages + SPARE_PAGES
        return cls(context, *sizes, features, page_bytes, kept_free, running, snapshots)

    def affordable_pages(self, device: torch.device) -> int:
        """How many more pages fit now. Memory may have been taken since the plan was made."""
        return (free_memory(device)[0] - self.kept_free) // self.page_bytes


def _plan_states(config: EngineConfig, page_bytes: int, state_bytes: int, share: int) -> tuple[int, int]:
    """The most running sequences and snapshots. A cache size or context that was given comes first."""
    promised = config.kv_cache_memory_bytes or -(-(config.max_model_len or 0) // PAGE_SIZE) * page_bytes
    rows = min(int(share * _STATE_SHARE), share - promised) // state_bytes - SPARE_ROWS
    running = max(1, min(config.max_num_seqs, rows * 2 // 3))
    snapshots = min(_MOST_SNAPSHOTS, rows - running, (config.kv_cache_memory_bytes or share) // state_bytes)
    return running, max(0, snapshots) if config.enable_prefix_caching else 0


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
