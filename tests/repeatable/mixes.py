"""Seeded random requests, answered one at a time and then in random mixes. A CPU and a card run the same."""

import random
from dataclasses import replace

import torch

import workbench as wb
from tests.support.cases import texture, user
from tests.support.checkpoints import WORDS
from workbench.inspect.edits.rerun import with_edits
from workbench.runtime.parsing import from_messages
from workbench_kernels import PAGE_SIZE


def random_requests(seed, count, longest=120, sides=(40, 220)):
    """(messages, params, edits) of each. Pictures and openings repeat, so that the caches are used."""
    rng = random.Random(seed)
    pictures = [texture(rng.randint(*sides), rng.randint(*sides), number) for number in range(3)]
    words, requests = rng.choices(WORDS, k=longest), []
    edits = [[], [], [wb.knockout("picture")], [wb.ablate(heads=[1], layers=[0])]]
    for number in range(count):
        shown = [{"type": "image", "image": one} for one in rng.sample(pictures, (number + 1) % 3)]
        text = " ".join(words[: rng.randint(1, longest)] + rng.choices(WORDS, k=2))
        params = wb.SamplingParams(
            temperature=rng.choice([0, 1.5]), top_p=0.9, repetition_penalty=rng.choice([1, 1.2]), seed=number,
            max_tokens=rng.randint(3, 40), ignore_eos=True, logprobs=rng.choice([0, 2, 20]),
            prompt_logprobs=1 if number % 4 == 1 else None,
        )  # fmt: skip
        requests.append(([user(*shown, text)], params, edits[number % 4] if shown else []))
    return requests


def answer(llm, requests):
    """As one batch. `chat` takes no edits."""
    queries = []
    for messages, params, edits in requests:
        query = replace(from_messages(messages), params=params)
        queries.append(with_edits(llm._runtime, query, edits) if edits else query)
    return llm._answer(queries)


def bits(result):
    """Floats compare exactly. The lists keep the order of each token's alternatives."""
    tables = [*(result.prompt_logprobs or [None])[1:], *result.outputs[0].logprobs]
    return result.outputs[0].token_ids, [list(table.items()) for table in tables]


def alone(llm, requests):
    return [(llm.reset_prefix_cache(), answer(llm, [request])[0])[1] for request in requests]


def use_threads(llm, count):
    llm._runtime.engine.call(lambda _: torch.set_num_threads(count))


def count_changed(folder, seed=0, count=8, mixes=2, **settings):
    """How many answers in the mixes differ from the same request alone, on a cold cache and one thread."""
    rng, requests, threads = random.Random(seed), random_requests(seed, count), torch.get_num_threads()
    changed = preemptions = cached = 0
    try:
        with wb.LLM(folder, enforce_eager=True, **settings) as llm:
            use_threads(llm, 1)
            results, page_bytes = alone(llm, requests), llm._runtime.capacity.page_bytes
        longest = max(len(r.prompt_token_ids) + len(r.outputs[0].token_ids) for r in results)
        for mix in range(mixes):
            tight = {
                "kv_cache_memory_bytes": (longest // PAGE_SIZE + 2) * page_bytes,
                "max_model_len": longest,
            }
            shape = {"max_num_batched_tokens": rng.randint(5, 70), **tight} if mix % 2 else {}
            with wb.LLM(folder, **shape, **settings) as llm:
                use_threads(llm, rng.choice([2, 3, 5]))
                for turn in range(12):  # the second finds what the first has cached
                    if turn >= 2 and (not shape or llm._runtime.engine.stats().preemptions):
                        break
                    order = rng.sample(range(count), count)
                    for index, result in zip(order, answer(llm, [requests[index] for index in order])):
                        changed += bits(result) != bits(results[index])
                        cached += result.num_cached_tokens
                preemptions += llm._runtime.engine.stats().preemptions
    finally:
        torch.set_num_threads(threads)
    assert cached and preemptions, "The mixes are too easy: choose another seed."
    return changed
