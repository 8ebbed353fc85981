"""The engines that are compared. Each does the same work, greedily and with nothing cached."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

import torch
from PIL.Image import Image

from workbench.bench import machine
from workbench.engine.kv_cache import bytes_per_token
from workbench.llm import LLM
from workbench.params import SamplingParams


def _messages(part: Mapping[str, Any], question: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [part, {"type": "text", "text": question}]}]


class Ours:
    def __init__(self, model: str, settings: Mapping[str, Any]) -> None:
        # One step prefills a whole batch, so that all of it decodes together from the start.
        self.llm = LLM(model, **{"max_num_batched_tokens": 32768, **settings})
        self.runtime = self.llm._runtime
        tiled = "do_image_splitting" in self.runtime.family.media_settings["image"]
        self.media: dict[str, Any] = {"do_image_splitting": False} if tiled else {}

    def describe(self) -> dict[str, Any]:
        return self.runtime.describe() | {"folder": str(self.runtime.family.checkpoint.folder)}

    def first_token(self, picture: Image, question: str, cold: bool = True) -> tuple[float, int]:
        """Seconds, and the prompt's length."""
        if cold:
            self.llm.reset_prefix_cache()
        began = perf_counter()
        result = self.llm.ask(picture, question, max_tokens=1, **self.media)
        return perf_counter() - began, len(result.prompt_token_ids)

    def decode(self, prompts: Sequence[Sequence[int]], steps: int) -> float:
        """Seconds a step, after the first token."""
        self.llm.reset_prefix_cache()
        params = SamplingParams(temperature=0, max_tokens=steps + 1, ignore_eos=True)
        results = self.llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
        return results[-1].timings["decode"] / steps

    def limits(self) -> tuple[float, float]:
        """The machine's bytes and operations a second."""
        arguments = self.runtime.ops, self.runtime.device, self.runtime.precision.compute
        return self.runtime.engine.call(
            lambda _: (machine.read_bandwidth(*arguments), machine.matmul_rate(*arguments))
        )

    def costs(self, picture: Image, question: str) -> tuple[int, int, int]:
        """Weight bytes that a decode step reads, KV bytes per token, and operations to the first token."""
        family, plan = self.runtime.family, self.llm.plan(picture, question, **self.media)
        spec, tower, tokens = family.spec, family.tower_spec, plan.prompt_tokens
        ranks = self.runtime.config.tensor_parallel_size
        step_bytes = self.runtime.engine.call(
            lambda runner: (
                ranks * sum(p.nbytes for p in runner.model.model.layers.parameters())
                + runner.model.model.embed_tokens.weight.nbytes
            )
        )
        patches = plan.tokens * tower.merge**2
        per_patch = tower.width * (4 * tower.width + 2 * tower.mlp_width + 2 * patches)
        attention = spec.head_dim * (2 * spec.width * (spec.heads + spec.kv_heads) + spec.heads * tokens)
        per_token = attention + 3 * spec.width * spec.mlp_width
        operations = 2 * (patches * tower.depth * per_patch + tokens * spec.layers * per_token)
        return step_bytes, bytes_per_token(spec, self.runtime.precision.compute), operations


class Transformers:
    def __init__(self, folder: str, device: str, dtype: str) -> None:
        import transformers

        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).to(device)
        self.model.generation_config = transformers.GenerationConfig(pad_token_id=0, do_sample=False)
        tiled = hasattr(self.processor.image_processor, "do_image_splitting")
        self.media = {"do_image_splitting": False} if tiled else {}

    def first_token(self, picture: Image, question: str) -> tuple[float, int]:
        began = perf_counter()
        text = self.processor.apply_chat_template(
            _messages({"type": "image"}, question), add_generation_prompt=True
        )
        batch = self.processor(text=[text], images=[picture], return_tensors="pt", **self.media)
        self.model.generate(**batch.to(self.model.device), max_new_tokens=1).cpu()
        return perf_counter() - began, batch["input_ids"].shape[1]

    def decode(self, prompts: Sequence[Sequence[int]], steps: int) -> float:
        times = []

        def clock(tokens: torch.Tensor, scores: torch.Tensor, **_: Any) -> torch.Tensor:
            tokens[0, -1].item()  # waits for the card, as generate does anyway to see whether to stop
            times.append(perf_counter())
            return tokens.new_zeros(len(tokens), dtype=torch.bool)

        ids = torch.tensor(prompts, device=self.model.device)
        mask = torch.ones_like(ids)
        self.model.generate(
            input_ids=ids, attention_mask=mask, max_new_tokens=steps + 1, stopping_criteria=[clock]
        )
        return (times[steps] - times[0]) / steps


class VLLM:
    def __init__(self, folder: str, device: str, dtype: str) -> None:
        import vllm

        # It shares the card with the others, and would otherwise take nine tenths of it.
        caches = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
        self.llm = vllm.LLM(folder, dtype=dtype, max_model_len=4096, gpu_memory_utilization=0.4, **caches)
        self.params = vllm.SamplingParams

    def first_token(self, picture: Image, question: str) -> tuple[float, int]:
        messages = _messages({"type": "image_pil", "image_pil": picture}, question)
        began = perf_counter()
        [result] = self.llm.chat(messages, self.params(temperature=0, max_tokens=1), use_tqdm=False)
        return perf_counter() - began, len(result.prompt_token_ids)

    def decode(self, prompts: Sequence[Sequence[int]], steps: int) -> float:
        """It reports no time per step, so take the difference between a long answer and a short one."""

        def seconds(tokens: int) -> float:
            params = self.params(temperature=0, max_tokens=tokens, ignore_eos=True)
            began = perf_counter()
            self.llm.generate([{"prompt_token_ids": list(ids)} for ids in prompts], params, use_tqdm=False)
            return perf_counter() - began

        return (seconds(steps + 1) - seconds(1)) / steps
