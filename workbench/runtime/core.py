"""Load a checkpoint onto a device, and start its engine."""

from __future__ import annotations

import gc
import os
import random
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from workbench.engine.constraint import Vocabulary
from workbench.engine.graphs import DecodeGraphs, why_no_graphs
from workbench.engine.loop import Engine
from workbench.engine.memory.capacity import Capacity, free_memory, room_beside
from workbench.engine.memory.estimate import LoadPlan, check_fit
from workbench.engine.parallel.group import check_backend
from workbench.engine.parallel.runner import LeadRunner
from workbench.engine.parallel.workers import Workers, WorkerSetup
from workbench.engine.replay import DecodeReplay, why_no_replay
from workbench.engine.runner import Runner
from workbench.engine.settings import EngineConfig
from workbench.errors import EngineError, InputError
from workbench.layers.quantized.int4_formats import Scheme
from workbench.media import MediaOptions
from workbench.models.family import Family
from workbench.models.loading.assembly import open_checkpoint
from workbench.models.loading.loader import load_class, load_model, load_ops, parse_dtype, settle_dtype
from workbench.models.loading.quantization import ROUNDINGS, Quantization, read_scheme
from workbench.models.model import Model
from workbench.models.registry import family_of
from workbench.models.shards import plan_shards
from workbench.models.transformers.family import TransformersFamily
from workbench.models.transformers.model import ClassModel
from workbench.params import SamplingParams
from workbench.processor_kwargs import from_media_io_kwargs
from workbench.runtime.class_check import check_class
from workbench.runtime.prompting import PromptBuilder

_LOADED: weakref.WeakSet[Runtime] = weakref.WeakSet()


class Runtime:
    """One loaded model. Results keep it alive, so that they can replay what they need."""

    def __init__(self, model: str | os.PathLike[str] | torch.nn.Module, config: EngineConfig) -> None:
        self.config = config
        self.device = _choose_device(config.device)
        wanted_dtype = parse_dtype(config.dtype)
        defaults = MediaOptions.parse(config.mm_processor_kwargs)
        self.seeds = random.Random(config.seed)  # for requests that bring none

        checkpoint = open_checkpoint(
            model, config.revision, config.adapter, config.tokenizer, config.hf_overrides
        )
        self.family = family = family_of(checkpoint, config.model_impl)
        self.tokenizer = family.tokenizer
        spec = family.spec
        config.context(spec)
        self.scheme = read_scheme(family.checkpoint, config.quantization)
        self.rounding = ROUNDINGS.get(config.quantization or "")
        if self.rounding and isinstance(family, TransformersFamily):
            raise InputError(
                f"quantization={config.quantization!r} is for our own families, but this model runs as "
                f"{family.title}: leave quantization out."
            )
        for name in defaults.given().keys() - set().union(*family.media_settings.values()):
            raise InputError(f"{name} has no effect in {family.title}: remove it from mm_processor_kwargs.")
        defaults = defaults.over(MediaOptions(**from_media_io_kwargs(config.media_io_kwargs)))

        if config.tensor_parallel_size > 1 and isinstance(family, TransformersFamily):
            raise InputError(
                f"tensor_parallel_size={config.tensor_parallel_size}, but {family.title} runs on one device: "
                "leave it at 1."
            )
        self._batch_invariant = _wanted_invariance(config, family, self.scheme)
        self.shards = plan_shards(spec, config.tensor_parallel_size)
        devices = _devices_for(len(self.shards), self.device)
        wanted_dtype = settle_dtype(family.checkpoint, wanted_dtype, devices)
        _make_room(LoadPlan(family, config, self.scheme, wanted_dtype, self.device))
        self.workers = self._start_workers(devices, wanted_dtype)
        try:
            runner = self._load(wanted_dtype)
            limits = dict(config.limit_mm_per_prompt or {})
            self.prompts = PromptBuilder(family, self.capacity.context, defaults, limits)
            self.engine = Engine(runner, self.tokenizer, config, self.capacity)
        except BaseException:
            if self.workers is not None:
                self.workers.close()
            raise
        _LOADED.add(self)
        self._stop_engine = weakref.finalize(self, _stop, self.engine, self.workers)

    def _start_workers(self, devices: Sequence[torch.device], dtype: torch.dtype | None) -> Workers | None:
        if len(devices) == 1:
            return None
        checkpoint, share = self.family.checkpoint, self.config.gpu_memory_utilization
        checkpoint.fetch_weights()  # once, for all ranks
        threads = max(1, torch.get_num_threads() // len(devices))
        places = zip(self.shards[1:], devices[1:])
        same = self.rounding, self.config.kernels, self._batch_invariant
        return Workers(
            [WorkerSetup(checkpoint, shard, card, dtype, *same, share, threads) for shard, card in places]
        )

    def _load_model(self, dtype: torch.dtype | None) -> Model | ClassModel:
        family, device, kernels = self.family, self.device, self.config.kernels
        if not isinstance(family, TransformersFamily):
            own, self.precision = load_model(family, dtype, device, self.shards[0], self.rounding)
            self.ops = load_ops(own, self.precision.compute, device, kernels, self._batch_invariant)
            return own
        model, self.precision = load_class(family, dtype, device)
        self.ops = load_ops(model, self.precision.compute, device, kernels)
        check_class(family, model, self.ops, self.precision.compute)
        return model

    def _load(self, dtype: torch.dtype | None) -> Runner:
        config, device = self.config, self.device
        model = self._load_model(dtype)
        compute = self.precision.compute
        others = self.workers.connect(device) if self.workers else []
        self.weight_bytes = model.nbytes + sum(other.weight_bytes for other in others)

        # Every rank has the same pages. The fullest card bounds them, while ranks on a CPU share one memory.
        share = config.gpu_memory_utilization
        token_bytes = [self.family.kv_bytes_per_token(compute, shard) for shard in self.shards]
        state_bytes = [self.family.recurrent_bytes(compute, shard) for shard in self.shards]
        if device.type == "cuda":
            room = min([room_beside(model.nbytes, device, share), *(other.room for other in others)])
            held, state = max(token_bytes), max(state_bytes)
        else:
            room, held, state = (
                room_beside(self.weight_bytes, device, share),
                sum(token_bytes),
                sum(state_bytes),
            )
        self.capacity = Capacity.plan(config, model.spec, compute, held, room, state)

        parts = model, self.ops, compute, device, self.capacity.encoder_cache_bytes
        self.why_no_graphs: str | None
        if self.workers is not None:
            self.why_no_graphs = "tensor_parallel_size is above 1"
            assert isinstance(model, Model)
            return LeadRunner(model, *parts[1:], self.workers)
        runner = Runner(*parts)
        if isinstance(model, ClassModel):
            self.why_no_graphs = "transformers' class runs Python between the kernels"
            return runner
        if device.type == "cpu":
            self.why_no_graphs = why_no_replay(self.ops, config.enforce_eager)
            runner.graphs = None if self.why_no_graphs else DecodeReplay()
            return runner
        self.why_no_graphs = why_no_graphs(
            device,
            self.ops,
            config.enforce_eager,
            recurrent=bool(state),
            experts=model.spec.experts is not None,
        )
        if self.why_no_graphs is None:
            runner.graphs = DecodeGraphs(config.max_num_seqs, self.capacity.context, device)
        return runner

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """For constrained answers."""
        return Vocabulary(self.tokenizer, self.family.spec.vocab_size, self.family.stop_token_ids)

    def describe(self) -> dict[str, Any]:
        """What an answer depends on, apart from the request."""
        return {
            "model": self.family.checkpoint.name,
            "revision": self.family.checkpoint.revision,
            **self.family.checkpoint.origins(),
            "device": str(self.device),
            "dtype": str(self.precision.compute).removeprefix("torch."),
            "weights": str(self.precision.weights).removeprefix("torch."),
            "quantization": self.scheme.method if self.scheme else self.config.quantization,
            "tensor_parallel_size": len(self.shards),
            "kernels": "+".join(sorted({choice.backend for choice in self.ops.choices.values()})),
            "batch_invariant": self.ops.batch_invariant,
            "max_model_len": self.capacity.context,
        }

    def default_params(self) -> SamplingParams:
        """The checkpoint's generation config, read as transformers reads it."""
        config = self.family.checkpoint.read_json("generation_config.json")
        names = ["repetition_penalty"]
        settings: dict[str, Any] = {"temperature": 0, "max_tokens": config.get("max_new_tokens")}
        if config.get("do_sample"):
            names += ["temperature", "top_p", "top_k", "min_p"]
            settings |= {"temperature": 1.0, "top_k": 50}
        return SamplingParams(
            **settings | {name: config[name] for name in names if config.get(name) is not None}
        )

    def stated_sampling(self) -> dict[str, Any]:
        """The generation config as vLLM reads it: the values that it states, whatever `do_sample` says."""
        config = self.family.checkpoint.read_json("generation_config.json")
        names = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
        stated = {name: config.get(name) for name in names} | {"max_tokens": config.get("max_new_tokens")}
        return {name: value for name, value in stated.items() if value is not None}

    def close(self) -> None:
        self._stop_engine()
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        elif self.device.type == "mps":
            torch.mps.empty_cache()


def _wanted_invariance(config: EngineConfig, family: Family, scheme: Quantization | None) -> bool | None:
    """What to ask of the kernels. None leaves it to them."""
    obstacle = None
    if isinstance(family, TransformersFamily):
        obstacle = f"is for our own families, but this model runs as {family.title}"
    elif (ranks := config.tensor_parallel_size) > 2:
        obstacle = f"allows two ranks, since more add up in a varying order, but tensor_parallel_size={ranks}"
    if config.batch_invariant and obstacle:
        raise InputError(f"batch_invariant=True {obstacle}: leave batch_invariant out.")
    # GPTQ and AWQ would lose their quickest kernel.
    if config.batch_invariant is None and (obstacle or isinstance(scheme, Scheme)):
        return False
    return config.batch_invariant


def _make_room(load: LoadPlan) -> None:
    """Refuse a model that does not fit, even once idle models have given up their cached prompts."""
    if not load.fits(*free_memory(load.device)):
        for other in [other for other in _LOADED if other.device == load.device]:
            with suppress(EngineError):  # it is closed
                other.engine.release_cache()
    check_fit(load, *free_memory(load.device))


def _stop(engine: Engine, workers: Workers | None) -> None:
    if engine.forked:  # the workers are the parent's
        return
    try:
        engine.close()
    finally:
        if workers is not None:
            workers.close()


def _devices_for(ranks: int, first: torch.device) -> list[torch.device]:
    if ranks > 1:
        if first.type == "mps":
            raise InputError(f"tensor_parallel_size={ranks}, but device='mps' is one GPU: leave it at 1.")
        check_backend(first)
    if first.type != "cuda":
        return [first] * ranks
    if first.index + ranks > (cards := torch.cuda.device_count()):
        raise InputError(
            f"tensor_parallel_size={ranks} needs a card for each rank from {first} on, but torch sees "
            f"{cards}: lower it, or check CUDA_VISIBLE_DEVICES."
        )
    return [torch.device("cuda", first.index + rank) for rank in range(ranks)]


def _choose_device(wanted: str | torch.device | None) -> torch.device:
    if wanted in (None, "auto"):
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise InputError(f"device={wanted!r} is not supported: use 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps'.")
    if device.type == "mps":
        if device.index or not torch.backends.mps.is_available():
            raise InputError(f"device={wanted!r}, but torch sees no such Apple GPU: use 'cpu'.")
        return torch.device("mps")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device={wanted!r}, but torch sees {torch.cuda.device_count()} CUDA cards: use 'cpu'."
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
