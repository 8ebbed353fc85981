"""One query on one model: prepared, then answered, and replayable for as long as the model is open."""

from __future__ import annotations

import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from time import perf_counter
from typing import Any

import torch

from workbench.engine.batch import HasRoom, PendingRequest, as_finished
from workbench.engine.constraint import Constraint
from workbench.engine.request import Completion, Request, Update
from workbench.errors import InputError
from workbench.grammar import grammar_of
from workbench.grounding.reasoning import OPEN, final_part
from workbench.params import SamplingParams
from workbench.progress import ProgressBar
from workbench.prompt import Prompt
from workbench.runtime.core import Runtime
from workbench.runtime.query import Chat, Query, share_sources
from workbench.taps import Capture, Tap


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    runtime: Runtime
    query: Query
    prompt: Prompt
    params: SamplingParams  # as they take effect: with a seed, and a max_tokens that fits
    taps: tuple[Tap, ...]
    id: str
    prepare_seconds: float
    completions: tuple[Completion, ...] = ()  # one per sample, once answered
    constraint: Constraint | None = None

    @classmethod
    def prepare(cls, runtime: Runtime, query: Query, seed: int | None = None) -> Run:
        """Validate, load and resize, on this thread. `seed` serves if the query has none."""
        began = perf_counter()
        _check_token_settings(query.params, runtime.family.spec.vocab_size)
        prompt = runtime.prompts.build(query)
        room, params = runtime.capacity.context - len(prompt), query.params
        if params.min_tokens > room:
            raise InputError(f"min_tokens={params.min_tokens}, but max_model_len leaves {room}: lower it.")
        if params.seed is None:
            params = replace(params, seed=runtime.seeds.getrandbits(31) if seed is None else seed)
        params = replace(params, max_tokens=min(params.max_tokens or room, room))
        taps = tuple(tap for make in query.taps for tap in make(runtime.family, prompt))
        run, constraint = cls(runtime, query, prompt, params, taps, secrets.token_hex(8), 0.0), None
        if params.structured_outputs:
            grammar, reasons = grammar_of(params.structured_outputs), final_part("", run.given_start) is None
            constraint = Constraint.compile(grammar, runtime.vocabulary, reasons)
        return replace(run, constraint=constraint, prepare_seconds=perf_counter() - began)

    def requests(self, on_update: Callable[[Update], object] | None = None) -> list[Request]:
        """One per sample, for `runtime.engine.submit`."""
        params = self.params
        stops = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            stops |= self.runtime.family.stop_token_ids
        return [
            Request(
                self.prompt,
                params,
                max_tokens=params.max_tokens or 0,
                stop_token_ids=stops,
                seed=params.seed or 0,
                sample=sample,
                taps=self.taps,
                score_from=1 if sample == 0 and params.prompt_logprobs is not None else None,
                on_update=on_update,
                constraint=self.constraint,
            )
            for sample in range(params.n)
        ]

    def answered(self, completions: Sequence[Completion]) -> Run:
        return replace(self, completions=tuple(completions))

    @property
    def answer_ids(self) -> list[int]:
        """Of the first sample, which is the one that inspection looks at."""
        return self.completions[0].token_ids

    @property
    def given_start(self) -> str:
        """The beginning of the answer that the prompt holds: a prefill, or a template's `<think>`."""
        body, family, ids = self.query.body, self.runtime.family, self.prompt.token_ids
        if isinstance(body, Chat):
            if body.prefill is not None:
                return body.prefill
            tail = family.tokenizer.decode(ids[-8:])  # enough for the tag, however it is split
        else:
            tail = family.tokenizer.decode(ids).rpartition(family.turn_marker)[2]
            if tail.startswith("assistant\n"):
                return tail.removeprefix("assistant\n")
        return OPEN if tail.rstrip().endswith(OPEN) else ""

    @property
    def settings(self) -> dict[str, Any]:
        """What took effect. The first visual's settings are repeated at the top level."""
        media = [
            {
                "kind": span.visual.kind,
                "source_size": span.visual.source_size,
                "size": span.visual.pixels.shape[2:0:-1],
                "tokens": span.visual.num_tokens,
                **span.visual.settings,
            }
            for span in self.prompt.spans
        ]
        sampling = asdict(self.params)
        if self.params.temperature == 0:
            sampling["seed"] = self.query.params.seed  # a drawn one had no effect
        first = self.prompt.spans[0].visual.settings if media else {}
        body = self.query.body
        start = {"prefill": body.prefill if isinstance(body, Chat) else None, "thinking": self.query.thinking}
        return {**self.runtime.describe(), **sampling, **start, **first, "media": media}

    def replay(
        self,
        captures: Sequence[Capture] = (),
        *,
        answer: Sequence[int] | None = None,
        read_until: int | None = None,
        score_from: int | None = None,
        top: int = 0,
    ) -> Request:
        """A request that reads the prompt and the answer (or another) again, under the same edits.

        It starts from the prefix cache wherever the captures allow.
        """
        edits = tuple(tap for tap in self.taps if not isinstance(tap, Capture))
        # The scheduler would wait for ever for the pages of a sequence that can never fit.
        if answer is not None and len(answer) > (room := self.runtime.capacity.context - len(self.prompt)):
            raise InputError(
                f"The answer has {len(answer):,} tokens, but max_model_len leaves {room:,}: shorten it."
            )
        return Request(
            self.prompt,
            SamplingParams(prompt_logprobs=top),
            max_tokens=0,
            taps=(*edits, *captures),
            forced=tuple(self.answer_ids if answer is None else answer),
            read_until=read_until,
            score_from=score_from,
        )


def run_all(runtime: Runtime, queries: Sequence[Query], progress: bool = False) -> list[Run]:
    """Answer the queries as one batch. All are prepared first, so bad input costs no compute."""
    return answer_runs(runtime, prepare_all(runtime, queries), progress)


def answer_runs(
    runtime: Runtime,
    runs: Sequence[Run],
    progress: bool,
    has_room: HasRoom | None = None,
    memory: Callable[[Run], dict[int, int]] = lambda _: {},
    store: Callable[[int, Run], Run] = lambda _, run: run,
) -> list[Run]:
    """The runs, answered. `store` gets each with its index as it finishes, and returns what to keep."""
    pending = (PendingRequest(r, i, memory(run)) for i, run in enumerate(runs) for r in run.requests())
    answered = list(runs)
    samples: dict[int, dict[int, Completion]] = defaultdict(dict)
    bar = ProgressBar(None, "Generating", sum(run.params.n for run in runs), delay=1, disable=not progress)
    with closing(as_finished(runtime.engine.submit, pending, has_room)) as finished, bar:
        for done in finished:
            i = done.owner
            samples[i][done.request.sample] = done.result()
            if len(samples[i]) == runs[i].params.n:
                answered[i] = store(i, runs[i].answered([c for _, c in sorted(samples.pop(i).items())]))
            bar.update()
            del done  # it would keep the captures that `store` has written to a file
    return answered


def prepare_all(runtime: Runtime, queries: Sequence[Query]) -> list[Run]:
    queries = share_sources(queries)
    if len(queries) == 1:
        return [Run.prepare(runtime, queries[0])]

    def prepare(index: int, seed: int) -> Run:
        try:
            return Run.prepare(runtime, queries[index], seed)
        except InputError as error:
            raise InputError(f"Request {index + 1} of {len(queries)}: {error}") from error

    seeds = [runtime.seeds.getrandbits(31) for _ in queries]
    with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
        return list(pool.map(prepare, range(len(queries)), seeds))


def _check_token_settings(params: SamplingParams, vocabulary: int) -> None:
    for name in "stop_token_ids", "logit_bias":
        if (largest := max(getattr(params, name), default=0)) >= vocabulary:
            raise InputError(f"{name} names token {largest}, but ids are below {vocabulary}: remove it.")
    for name in "logprobs", "prompt_logprobs":
        if (getattr(params, name) or 0) > vocabulary:
            raise InputError(
                f"{name}={getattr(params, name)} exceeds the vocabulary: give at most {vocabulary}."
            )
