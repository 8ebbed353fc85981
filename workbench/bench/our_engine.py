"""Our engine's side of a comparison. `baselines.py` has the same methods for the others."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from time import perf_counter, sleep
from typing import Any, cast

from PIL.Image import Image

from workbench.bench import machine
from workbench.bench.cases import (
    ARRIVAL_GAP,
    GREEDY,
    QUESTION,
    SPARE_TOKENS,
    STEP_TOKENS,
    UNTIMED_STEPS,
    Figures,
    staggered_figures,
)
from workbench.bench.isolation import DoesNotFitError
from workbench.engine.loop import Stats
from workbench.engine.request import Completion, Request, Update
from workbench.layers.state import recurrent_layers
from workbench.llm import LLM
from workbench.models.model import Model
from workbench.runtime.parsing import from_question, from_raw
from workbench.runtime.query import Query
from workbench.runtime.run import Run
from workbench_kernels import PAGE_SIZE


class OurEngine:
    def __init__(self, model: str, settings: Mapping[str, Any]) -> None:
        self.llm = LLM(model, **{"max_num_batched_tokens": STEP_TOKENS, **settings})
        self.runtime = self.llm._runtime
        tiled = "do_image_splitting" in self.runtime.family.media_settings["image"]
        self.media: dict[str, Any] = {"do_image_splitting": False} if tiled else {}

    def describe(self) -> dict[str, Any]:
        return self.runtime.describe() | {
            "folder": str(self.runtime.family.checkpoint.folder),
            "media": self.media,
            "max_num_seqs": self.runtime.config.max_num_seqs,
            "max_num_batched_tokens": self.runtime.config.max_num_batched_tokens,
        }

    def prompt_tokens(self, picture: Image, question: str) -> int:
        return self.llm.plan(picture, question, **self.media).prompt_tokens

    def first_token(self, picture: Image, question: str, cold: bool = True) -> Figures:
        if cold:
            self.llm.reset_prefix_cache()
        began = perf_counter()
        result = self.llm.ask(picture, question, max_tokens=1, **self.media)
        return {"seconds": perf_counter() - began, "prompt_tokens": len(result.prompt_token_ids)}

    def decode(
        self, prompts: Sequence[Sequence[int]], steps: int, sampling: Mapping[str, float] = GREEDY
    ) -> Figures:
        """Seconds to the first token, for a step of the whole batch, and of the host's time in a step."""
        engine, tokens = self.runtime.engine, 1 + UNTIMED_STEPS + steps
        self._check_room(len(prompts), len(prompts[0]) + tokens)
        self.llm.reset_prefix_cache()
        marks: list[tuple[float, Stats]] = []

        def mark(_: Update) -> None:
            marks.append((perf_counter(), engine.stats()))

        began = perf_counter()
        *others, last = (from_raw({"prompt_token_ids": list(ids)}) for ids in prompts)
        requests = [self._request(query, sampling, tokens + SPARE_TOKENS) for query in others]
        futures = engine.submit([*requests, self._request(last, sampling, tokens, mark)])
        try:
            for future in wait(futures, return_when=FIRST_COMPLETED).done:
                future.result()
        finally:
            for future in futures:
                future.cancel()
        engine.call(lambda _: None)  # lets the cancelled sequences stop before another side is timed
        if len(marks) == tokens:
            (start, before), (end, after) = marks[UNTIMED_STEPS], marks[-1]
            if before.running == len(prompts) and after.preemptions == before.preemptions:
                host = (after.host_seconds - before.host_seconds) / steps
                return {"first": marks[0][0] - began, "step": (end - start) / steps, "host": host}
        raise DoesNotFitError(f"The {len(prompts)} sequences did not all decode together.")

    def staggered(self, requests: Sequence[tuple[Image, str]], tokens: int) -> Figures:
        """Each request is a picture and a system prompt."""
        self.llm.reset_prefix_cache()
        first_tokens: dict[int, float] = {}
        futures: list[Future[Completion]] = []
        read, began = 0, perf_counter()

        def mark(index: int, _: Update) -> None:
            first_tokens.setdefault(index, perf_counter() - began)

        try:
            for index, (picture, system) in enumerate(requests):
                sleep(max(0, began + index * ARRIVAL_GAP - perf_counter()))
                query = from_question(picture, QUESTION, system).with_settings(self.media)
                request = self._request(query, GREEDY, tokens, partial(mark, index))
                futures += self.runtime.engine.submit([request])
                read += len(request.prompt)
            written = sum(len(future.result().tokens) for future in futures)
        finally:
            for future in futures:
                future.cancel()
        in_order = [at for _, at in sorted(first_tokens.items())]
        return staggered_figures(in_order, perf_counter() - began, written, read)

    def attention_map(self, picture: Image, tokens: int) -> Figures:
        """Seconds for an answer, and then for the default map of all of it."""
        self.llm.reset_prefix_cache()
        began = perf_counter()
        result = self.llm.ask(picture, QUESTION, max_tokens=tokens, ignore_eos=True, **self.media)
        answered = perf_counter()
        result.attention()
        return {"answer": answered - began, "map": perf_counter() - answered, "tokens": len(result.tokens)}

    def limits(self) -> Figures:
        """The machine's bytes and operations a second."""
        probed = self.runtime.ops, self.runtime.device, self.runtime.precision.compute
        return self.runtime.engine.call(
            lambda _: {"bandwidth": machine.read_bandwidth(*probed), "matmul": machine.matmul_rate(*probed)}
        )

    def costs(self, picture: Image, question: str) -> tuple[int, int, int]:
        """Weight bytes that a decode step reads, KV bytes per token, and operations to the first token."""
        family, plan = self.runtime.family, self.llm.plan(picture, question, **self.media)
        spec, tower, tokens = family.spec, family.tower_spec, plan.prompt_tokens
        ranks = self.runtime.config.tensor_parallel_size
        whole = cast(Model, self.runtime.engine.call(lambda runner: runner.model))
        model, head = whole.model, whole.tied_head or whole.lm_head or whole.model.embed_tokens
        step_bytes = sum(p.nbytes for part in [head, *[model.layers] * ranks] for p in part.parameters())
        patches = plan.tokens * tower.merge**2
        per_patch = tower.width * (4 * tower.width + 2 * tower.mlp_width + 2 * patches)
        attention = spec.head_dim * (2 * spec.width * (spec.heads + spec.kv_heads) + spec.heads * tokens)
        per_token = spec.layers * (attention + 3 * spec.width * spec.mlp_width)
        if delta := spec.delta:
            keys, values = delta.key_heads * delta.key_dim, delta.value_heads * delta.value_dim
            delta_net = spec.width * (2 * keys + 3 * values) + 3 * delta.key_dim * values
            per_token += len(recurrent_layers(model.states)) * (delta_net - attention)
        operations = 2 * (patches * tower.depth * per_patch + tokens * per_token)
        return step_bytes, self.runtime.family.kv_bytes_per_token(self.runtime.precision.compute), operations

    def _request(
        self,
        query: Query,
        sampling: Mapping[str, Any],
        tokens: int,
        on_update: Callable[[Update], None] | None = None,
    ) -> Request:
        params = replace(query.params, **sampling, max_tokens=tokens, ignore_eos=True)
        [request] = Run.prepare(self.runtime, replace(query, params=params)).requests(on_update)
        return request

    def _check_room(self, batch: int, length: int) -> None:
        if batch > (most := self.runtime.config.max_num_seqs):
            raise DoesNotFitError(f"max_num_seqs is {most}.")
        if batch > (most := self.runtime.capacity.most_running):
            raise DoesNotFitError(f"There is room for the recurrent states of only {most} sequences.")
        if length > (context := self.runtime.capacity.context):
            raise DoesNotFitError(f"A sequence has {length:,} tokens, but max_model_len is {context:,}.")
        if batch * -(-length // PAGE_SIZE) > (pages := self.runtime.engine.stats().pages_limit):
            raise DoesNotFitError(f"The KV cache has room for only {pages * PAGE_SIZE:,} tokens.")
