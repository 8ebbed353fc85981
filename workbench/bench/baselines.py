"""transformers and vLLM, doing the same work as `OurEngine` with nothing cached."""

import os
from collections.abc import Mapping, Sequence
from itertools import count
from time import perf_counter, sleep
from typing import Any

import torch
from PIL.Image import Image

from workbench.bench.cases import (
    ARRIVAL_GAP,
    GREEDY,
    QUESTION,
    SPARE_TOKENS,
    UNTIMED_STEPS,
    Figures,
    staggered_figures,
)
from workbench.bench.isolation import DoesNotFitError


class Transformers:
    def __init__(self, facts: Mapping[str, Any], dtype: str, processor: Any = None) -> None:
        """`facts` is what `OurEngine.describe` says of the same checkpoint."""
        import transformers

        self.processor, self.media = processor or _picture_processor(facts["folder"]), facts["media"]
        model = transformers.AutoModelForImageTextToText.from_pretrained(facts["folder"], dtype=dtype)
        self.model = model.to(facts["device"])
        if self.model.device.type == "cuda":
            torch.cuda.set_device(self.model.device)  # peak memory is read from the current card
        self.model.generation_config = transformers.GenerationConfig(pad_token_id=0, do_sample=False)

    def first_token(self, picture: Image, question: str) -> Figures:
        began = perf_counter()
        inputs = self._inputs([(picture, None)], question, self.media)
        [first] = self._token_times(inputs, 1)
        return {"seconds": first - began, "prompt_tokens": inputs["input_ids"].numel()}

    def decode(self, prompts: Sequence[Sequence[int]], steps: int, sampling: Mapping[str, float]) -> Figures:
        began = perf_counter()
        ids = torch.tensor(prompts, device=self.model.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **_generate_options(sampling)}
        times = self._token_times(inputs, 1 + UNTIMED_STEPS + steps)
        return {"first": times[0] - began, "step": (times[-1] - times[UNTIMED_STEPS]) / steps}

    def staggered(self, requests: Sequence[tuple[Image, str]], tokens: int) -> Figures:
        """Nothing can join a running `generate`, so each call takes all the requests that are waiting."""
        first_tokens: list[float] = []
        read, written, began = 0, 0, perf_counter()
        while (served := len(first_tokens)) < len(requests):
            sleep(max(0, began + served * ARRIVAL_GAP - perf_counter()))
            arrived = 1 + max(served, int((perf_counter() - began) / ARRIVAL_GAP))
            batch = requests[served:arrived]
            inputs = self._inputs(batch, QUESTION, self.media)
            times = self._token_times(inputs, tokens)
            first_tokens += [times[0] - began] * len(batch)
            read += inputs["input_ids"].numel()
            written += len(times) * len(batch)
        return staggered_figures(first_tokens, perf_counter() - began, written, read)

    def answer(
        self, picture: Image, question: str, media: Mapping[str, Any], temperature: float, tokens: int
    ) -> tuple[list[int], list[int]]:
        """The ids of the prompt and of the answer."""
        inputs = self._inputs([(picture, None)], question, media)
        options = _generate_options({"temperature": temperature})
        [ids] = self.model.generate(**inputs, **options, max_new_tokens=tokens).tolist()
        length = inputs["input_ids"].shape[1]
        return ids[:length], ids[length:]

    def _inputs(self, requests: Sequence[tuple[Image, str | None]], question: str, media: Any) -> Any:
        texts = [_prompt(self.processor, system, question) for _, system in requests]
        pictures = [[picture] for picture, _ in requests]
        inputs = self.processor(text=texts, images=pictures, return_tensors="pt", **media)
        return inputs.to(self.model.device)

    def _token_times(self, inputs: Mapping[str, Any], tokens: int) -> list[float]:
        times = []

        def clock(ids: torch.Tensor, scores: torch.Tensor, **_: Any) -> torch.Tensor:
            ids[0, -1].item()  # waits for the card, as generate does anyway to see whether to stop
            times.append(perf_counter())
            return ids.new_zeros(len(ids), dtype=torch.bool)

        self.model.generate(**inputs, max_new_tokens=tokens, stopping_criteria=[clock])
        if len(times) != tokens:
            raise RuntimeError(f"generate wrote {len(times)} tokens, not {tokens}.")
        return times


class VLLM:
    """Driven step by step, because `vllm.LLM.generate` takes no late request and reports no step's time."""

    def __init__(self, facts: Mapping[str, Any], longest: int) -> None:
        """`longest` is the most tokens that a timed sequence comes to."""
        ranks = facts["tensor_parallel_size"]
        if first := torch.device(facts["device"]).index:  # vLLM starts from the first card that it sees
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            cards = visible.split(",") if visible else [str(card) for card in range(first + ranks)]
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(cards[first : first + ranks])
        import vllm

        self.llm = vllm.LLM(
            facts["folder"],
            dtype=facts["dtype"],
            tensor_parallel_size=ranks,
            max_model_len=min(longest + SPARE_TOKENS, facts["max_model_len"]),
            max_num_seqs=facts["max_num_seqs"],
            max_num_batched_tokens=facts["max_num_batched_tokens"],
            enable_prefix_caching=False,
            mm_processor_cache_gb=0,
            mm_processor_kwargs=facts["media"],
            limit_mm_per_prompt={"image": 1, "video": 0},  # or it keeps memory free for the longest video
        )
        self.engine, self.params = self.llm.llm_engine, vllm.SamplingParams
        self.processor = _picture_processor(facts["folder"])
        self.request_ids = map(str, count())

    def first_token(self, picture: Image, question: str) -> Figures:
        began = perf_counter()
        self._add(self._picture_prompt(picture, None, question), GREEDY, 1)
        outputs = []
        while self.engine.has_unfinished_requests():
            outputs += self.engine.step()
        return {"seconds": perf_counter() - began, "prompt_tokens": len(outputs[-1].prompt_token_ids)}

    def decode(self, prompts: Sequence[Sequence[int]], steps: int, sampling: Mapping[str, float]) -> Figures:
        tokens, began = 1 + UNTIMED_STEPS + steps, perf_counter()
        ids = [self._add({"prompt_token_ids": list(p)}, sampling, tokens + SPARE_TOKENS) for p in prompts]
        written = dict.fromkeys(ids, 0)
        # By the tokens of the sequence that is furthest behind: the time, and the tokens of all.
        marks: dict[int, tuple[float, int]] = {}
        try:
            while tokens not in marks and self.engine.has_unfinished_requests():
                outputs = [output for output in self.engine.step() if output.request_id in written]
                written |= {output.request_id: len(output.outputs[0].token_ids) for output in outputs}
                marks.setdefault(min(written.values()), (perf_counter(), sum(written.values())))
                if any(output.finished for output in outputs):
                    break
        finally:
            self.engine.abort_request(ids)
        if tokens not in marks or marks[tokens][1] - marks[1 + UNTIMED_STEPS][1] != steps * len(ids):
            raise DoesNotFitError(f"The {len(ids)} sequences did not all decode together.")
        return {
            "first": marks[1][0] - began,
            "step": (marks[tokens][0] - marks[1 + UNTIMED_STEPS][0]) / steps,
        }

    def staggered(self, requests: Sequence[tuple[Image, str]], tokens: int) -> Figures:
        ids: list[str] = []
        first_tokens: dict[str, float] = {}
        read, written, began = 0, 0, perf_counter()
        while len(ids) < len(requests) or self.engine.has_unfinished_requests():
            if not self.engine.has_unfinished_requests():
                sleep(max(0, began + len(ids) * ARRIVAL_GAP - perf_counter()))
                arrived = len(ids) + 1
            else:
                arrived = 1 + int((perf_counter() - began) / ARRIVAL_GAP)
            for picture, system in requests[len(ids) : arrived]:
                ids.append(self._add(self._picture_prompt(picture, system, QUESTION), GREEDY, tokens))
            for output in self.engine.step():
                first_tokens.setdefault(output.request_id, perf_counter() - began)
                if output.finished:
                    read += len(output.prompt_token_ids)
                    written += len(output.outputs[0].token_ids)
        return staggered_figures([first_tokens[name] for name in ids], perf_counter() - began, written, read)

    def close(self) -> None:
        self.engine.engine_core.shutdown()

    def _add(self, prompt: Mapping[str, Any], sampling: Mapping[str, float], tokens: int) -> str:
        name = next(self.request_ids)
        self.engine.add_request(name, prompt, self.params(**sampling, max_tokens=tokens, ignore_eos=True))
        return name

    def _picture_prompt(self, picture: Image, system: str | None, question: str) -> dict[str, Any]:
        return {"prompt": _prompt(self.processor, system, question), "multi_modal_data": {"image": picture}}


def _generate_options(sampling: Mapping[str, float]) -> dict[str, Any]:
    # Left alone, top_k would be 50, and top-p would then be another job than the others do.
    return {"do_sample": True, "top_k": 0, **sampling} if sampling["temperature"] else {}


def _prompt(processor: Any, system: str | None, question: str) -> str:
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    if system is not None:
        messages.insert(0, {"role": "system", "content": [{"type": "text", "text": system}]})
    return processor.apply_chat_template(messages, add_generation_prompt=True)


def _picture_processor(folder: str) -> Any:
    """The checkpoint's processor without its part for videos, which cannot load without torchvision."""
    import transformers

    whole: Any = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]

    class PictureProcessor(whole):
        @classmethod
        def get_attributes(cls) -> list[str]:
            return [name for name in whole.get_attributes() if name != "video_processor"]

    return PictureProcessor.from_pretrained(folder)
