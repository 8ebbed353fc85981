"""A stand-in for the part of vLLM 0.36 that the benchmark uses, with its names and its order of events.

It runs no model. It admits one request a step, so that a batch's first sequences get ahead of its last.
"""

from dataclasses import dataclass
from types import SimpleNamespace

ENGINES = []


@dataclass(kw_only=True)
class SamplingParams:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    max_tokens: int = 16
    ignore_eos: bool = False


class LLM:
    def __init__(
        self,
        model,
        *,
        dtype,
        tensor_parallel_size,
        max_model_len,
        max_num_seqs,
        max_num_batched_tokens,
        enable_prefix_caching,
        mm_processor_cache_gb,
        mm_processor_kwargs,
        limit_mm_per_prompt,
    ):
        assert not enable_prefix_caching
        assert not mm_processor_cache_gb
        self.llm_engine = LLMEngine(model, max_model_len, max_num_seqs, mm_processor_kwargs)
        ENGINES.append(self.llm_engine)


class LLMEngine:
    def __init__(self, model, max_model_len, max_num_seqs, media):
        from transformers import AutoProcessor

        self.processor, self.media = AutoProcessor.from_pretrained(model), media
        self.max_model_len, self.max_num_seqs = max_model_len, max_num_seqs
        self.seen, self.waiting, self.running = [], [], []
        self.steps, self.stopped = 0, False
        self.engine_core = SimpleNamespace(shutdown=lambda: setattr(self, "stopped", True))

    def add_request(self, request_id, prompt, params):
        assert isinstance(request_id, str)
        picture = prompt.get("multi_modal_data", {}).get("image")
        if picture is None:
            ids = prompt["prompt_token_ids"]
        else:
            [ids] = self.processor(text=[prompt["prompt"]], images=[picture], **self.media)["input_ids"]
        assert len(ids) < self.max_model_len
        request = SimpleNamespace(
            request_id=request_id, prompt_token_ids=ids, params=params, picture=picture, written=0
        )
        self.seen.append(request)
        self.waiting.append(request)
        return f"{request_id}-internal"  # outputs carry the caller's id, not this one

    def has_unfinished_requests(self):
        return bool(self.waiting or self.running)

    def abort_request(self, request_ids):
        for queue in self.waiting, self.running:
            queue[:] = [request for request in queue if request.request_id not in request_ids]

    def step(self):
        assert self.has_unfinished_requests(), "vLLM would wait for ever"
        self.steps += 1
        if self.waiting and len(self.running) < self.max_num_seqs:
            self.running.append(self.waiting.pop(0))
        outputs = [self._advance(request) for request in self.running]
        self.abort_request([output.request_id for output in outputs if output.finished])
        return outputs

    def _advance(self, request):
        request.written += 1
        most = min(request.params.max_tokens, self.max_model_len - len(request.prompt_token_ids))
        return SimpleNamespace(
            request_id=request.request_id,
            prompt_token_ids=request.prompt_token_ids,
            outputs=[SimpleNamespace(token_ids=[7] * request.written)],
            finished=request.written == most,
        )
