"""The scheduler and the block pool under random arrivals, aborts, failures and pressure."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.agreement import GREEDY, stats
from tests.support.cases import texture, user
from workbench import LLM
from workbench.engine.job import Job
from workbench.engine.request import Request
from workbench.engine.scheduling.blocks import SPARE_PAGES, BlockPool
from workbench.engine.scheduling.scheduler import Scheduler
from workbench.engine.scheduling.sequence import Sequence
from workbench.prompt import Prompt, Span, View, Visual
from workbench.runtime.parsing import from_messages
from workbench.runtime.run import Run
from workbench.taps import Capture, Edit

SEEDED = settings(derandomize=True, database=None, deadline=None)
PAGE, LONGEST = 4, 28
PICTURES = [
    Visual("image", np.full((1, 1, 1, 3), level, np.uint8), (View(1, 1, 3, (0, 0, 1, 1)),), (1, 1), {})
    for level in range(2)
]


@st.composite
def requests(draw):
    """Most prompts begin alike, and pictures differ only in their pixels, so false sharing is tempting."""
    ids = (0,) * draw(st.integers(1, 14)) + tuple(draw(st.lists(st.integers(0, 1), max_size=4)))
    spans = ()
    if len(ids) > 5 and draw(st.booleans()):
        spans = (Span(draw(st.sampled_from(PICTURES)), np.arange(3) + draw(st.integers(1, 2))),)
    at = np.array([draw(st.integers(0, len(ids) - 1))])
    edit, capture = Edit(site="k", tokens=at, function=print), Capture(site="k", tokens=at)
    taps = draw(st.sampled_from([(), (), (edit,), (capture,)]))
    prompt = Prompt(ids, np.zeros((3, len(ids))), len(ids), spans)
    return Request(prompt, GREEDY, max_tokens=draw(st.integers(1, 10)), taps=taps)


def true_keys(sequence):
    """A stand-in for each token's key and value: it depends on the token and on everything before it."""
    request, inputs = sequence.request, [(token,) for token in sequence.token_ids]
    for span in request.prompt.spans:
        for row, index in enumerate(span.indices):
            inputs[index] += (span.visual.digest, row)
    for tap in request.taps:
        if isinstance(tap, Edit):
            inputs[tap.tokens[0]] += (id(sequence),)
    return [tuple(inputs[: index + 1]) for index in range(len(inputs))]


class FakeEngine:
    """Writes a step's keys into pages and then reads them back, as each layer of the real runner does."""

    def __init__(self, first_pages, spare_room, max_seqs, max_tokens, caching):
        limit = SPARE_PAGES + LONGEST // PAGE + spare_room
        self.new_pool = lambda: BlockPool(SPARE_PAGES + first_pages, limit)
        self.scheduler = Scheduler(self.new_pool(), PAGE, max_seqs, max_tokens, caching)
        self.slots = {}
        self.computed = {}  # by sequence, which this also keeps alive so that no id() is used twice

    @property
    def live(self):
        return [*self.scheduler.running, *self.scheduler.waiting]

    def arrive(self, request):
        self.scheduler.add(sequence := Sequence(request))
        self.computed[sequence] = set()

    def abort(self, which):
        if live := self.live:
            self.scheduler.remove(live[which % len(live)])

    def forget(self, _):
        self.scheduler.pool.forget()

    def fail(self, _):
        self.scheduler.restart(self.new_pool(), [chunk.sequence for chunk in self.scheduler.schedule()])
        self.slots.clear()

    def steps(self, count):
        for _ in range(count):
            if self.live:
                self.step()

    def step(self):
        scheduler, written = self.scheduler, set()
        chunks = scheduler.schedule()
        assert 0 < len(chunks) <= scheduler.max_seqs
        assert sum(chunk.stop - chunk.start for chunk in chunks) <= scheduler.max_tokens
        assert len(chunks) == 1 or not any(chunk.sequence.suspect for chunk in chunks)
        for chunk in chunks:
            sequence, keys = chunk.sequence, true_keys(chunk.sequence)
            assert chunk.start < chunk.stop
            if scheduler.caching and chunk.stop > sequence.shareable:  # an edited token is in the chunk
                assert chunk.start >= sequence.shareable // PAGE * PAGE
            own = {sequence.pages[index // PAGE] for index in range(chunk.start, chunk.stop)}
            assert not own & written and all(SPARE_PAGES <= page < scheduler.pool.size for page in own)
            written |= own
            for index in range(chunk.start, chunk.stop):
                self.slots[sequence.pages[index // PAGE], index % PAGE] = keys[index]
                self.computed[sequence].add(index)
        for sequence in scheduler.running:
            held = [self.slots[sequence.pages[i // PAGE], i % PAGE] for i in range(sequence.num_computed)]
            assert held == true_keys(sequence)[: sequence.num_computed]
        self.check_accounts()
        for sequence in (chunk.sequence for chunk in chunks if chunk.stop == len(chunk.sequence)):
            assert all(tap.tokens[0] in self.computed[sequence] for tap in sequence.request.taps)
            sequence.suspect = False
            sequence.token_ids.append(int(len(sequence) % 7 == 0))
            if len(sequence) - sequence.num_given == sequence.request.max_tokens:
                scheduler.remove(sequence)

    def check_accounts(self):
        pool = self.scheduler.pool
        holders = Counter(page for sequence in self.live for page in sequence.pages)
        assert holders == +Counter(dict(enumerate(pool._holders)))
        assert sorted([*holders, *pool._blank, *pool._idle]) == list(range(SPARE_PAGES, pool.size))
        assert pool.held == len(holders) and pool.size <= pool.limit


ARRIVAL, STEPS = st.tuples(st.just("arrive"), requests()), st.tuples(st.just("steps"), st.integers(1, 6))
MISHAP = st.tuples(st.sampled_from(["abort", "abort", "forget", "fail"]), st.integers(0, 7))
ROUNDS = st.tuples(st.lists(ARRIVAL, min_size=1, max_size=3), STEPS, st.lists(MISHAP, max_size=1))


@settings(SEEDED, max_examples=200)
@given(
    st.builds(
        FakeEngine,
        st.integers(1, 7),
        st.integers(0, 5),
        st.sampled_from([8, 3, 1]),
        st.sampled_from([64, 7, 4, 1]),
        st.sampled_from([True, True, True, False]),
    ),
    st.lists(ROUNDS, min_size=2, max_size=6),
)
def test_every_sequence_reads_its_own_keys_and_no_page_leaks(engine, rounds):
    for arrivals, steps, mishaps in rounds:
        for action, argument in *arrivals, steps, *mishaps:
            getattr(engine, action)(argument)
            engine.check_accounts()
    engine.steps(5000)
    assert not engine.live and engine.scheduler.pool.held == 0


@pytest.fixture(scope="module")
def tight(qwen_folder, qwen):
    """An engine with room for little more than one request, and requests with their lone answers."""
    size = 9 * 16 * qwen._runtime.family.kv_bytes_per_token(qwen._runtime.precision.compute)
    limits = {"max_model_len": 144, "kv_cache_memory_bytes": size, "max_num_batched_tokens": 29}
    with LLM(qwen_folder, device="cpu", **limits) as llm:
        cases = []
        for index in range(6):
            messages = [user({"type": "image", "image": texture(112, 112, index % 2)}, "Why? " * index)]
            params = replace(GREEDY, max_tokens=8 + 4 * index, temperature=index // 4, seed=index)
            [request] = Run.prepare(llm._runtime, replace(from_messages(messages), params=params)).requests()
            qwen.reset_prefix_cache()
            cases.append((request, qwen.chat(messages, params)[0]._run.completions[0]))
        yield llm, cases


# Which case, how many steps after the one before it, and after how many of its tokens it is aborted.
PLANS = st.tuples(st.integers(0, 5), st.integers(0, 4), st.none() | st.integers(0, 12))


def test_the_real_engine_answers_as_it_does_alone(tight):
    llm, cases = tight
    engine = llm._runtime.engine

    @settings(SEEDED, max_examples=12)
    @given(st.lists(PLANS, min_size=3, max_size=6))
    def check(plans):
        # Stepping by hand, on the engine's thread, makes each example repeat exactly.
        def play(_):
            jobs, limits = [], [limit for *_, limit in plans]

            def step():
                for job, limit in zip(jobs, limits):
                    if limit is not None and len(job.sampled) >= limit:
                        engine._abort(job.future)
                if engine._jobs:
                    engine._step()

            for case, delay, _ in plans:
                for _ in range(delay):
                    step()
                jobs.append(Job(cases[case][0], llm._runtime.tokenizer))
                engine._accept(jobs[-1:])
            while engine._jobs:
                step()
            return [job.future.result(0) for job in jobs]

        for (case, _, limit), done in zip(plans, engine.call(play)):
            alone = cases[case][1].tokens[:limit]
            assert done.token_ids == [token.token_id for token in alone]
            assert [t.logprob for t in done.tokens] == pytest.approx([t.logprob for t in alone], abs=1e-4)
        assert stats(llm).pages_held == 0

    check()
    assert stats(llm).preemptions > 0
