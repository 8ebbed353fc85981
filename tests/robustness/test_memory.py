"""Memory stays flat over a long session."""

import gc
import random
from contextlib import suppress

import psutil

from tests.support.agreement import stats
from tests.support.cases import user
from workbench import LLM, InputError, SamplingParams, Video
from workbench.engine.memory import capacity
from workbench.samples import scenes

ROUNDS, REQUESTS_PER_ROUND = 100, 10
SHORT = SamplingParams(temperature=0, max_tokens=3)


def mixed_round(llm, rng):
    """Every picture is new, so the caches turn over."""

    def picture():
        return scenes.render(scenes.random_scene(rng), rng.randint(90, 240), rng.randint(90, 240))

    def talk():
        return [user({"type": "image", "image": picture()}, "Find the red circle.")]

    closed = llm.stream(talk(), SamplingParams(ignore_eos=True))
    dropped = llm.stream(talk(), SamplingParams(ignore_eos=True))
    next(closed)
    closed.close()
    del dropped
    assert closed.result.outputs[0].finish_reason == "abort"
    llm.chat([talk(), talk(), talk(), [user(f"Count to {rng.random()}")]], SHORT, use_tqdm=False)
    path, _ = scenes.random_clip(rng, 4)
    clip = Video([scenes.render([shape], 112, 112) for shape in path])
    llm.ask(clip, "Which way does it move?", max_tokens=2, max_pixels=16 * 784)
    llm.ask([picture(), picture()], "What is there?", n=2, temperature=1, logprobs=3, max_tokens=2)
    llm.ask(picture(), "Find the blue square.", max_tokens=2).attention(0)
    with suppress(InputError):
        llm.ask([picture(), b"not a picture"], "What is there?")


def test_memory_is_flat_over_a_thousand_mixed_requests(monkeypatch):
    # Small caches are full early, so that whatever grows after that is a leak.
    monkeypatch.setattr(capacity, "_ENCODER_CACHE_TOKENS", 2048)
    rng, process, readings = random.Random(0), psutil.Process(), []
    with LLM("shapes", device="cpu", seed=0, kv_cache_memory_bytes=2**23, max_model_len=2048) as llm:
        for index in range(1, ROUNDS + 1):
            mixed_round(llm, rng)
            if index % 25 == 0:
                now = stats(llm)
                assert (now.running, now.waiting, now.pages_held) == (0, 0, 0)
                gc.collect()
                readings.append((process.memory_info().rss / 2**20, len(gc.get_objects())))
                print(f"{index * REQUESTS_PER_ROUND} requests: %.0f MiB, %d objects" % readings[-1])
    # Over these 750 requests, keeping each one's picture would add about 80 MiB.
    (memory_then, objects_then), (memory_now, objects_now) = readings[0], readings[-1]
    assert memory_now - memory_then < 20
    assert objects_now - objects_then < 100
