"""Ray on cards. The cards are Ray's logical ones, and every engine computes on the CPU."""

import os
import socket
import threading
from collections import deque

import pytest
import torch

ray = pytest.importorskip("ray")

from workbench.sweep.executors import cluster, distributed, worker  # noqa: E402


@pytest.fixture
def on_card_5(monkeypatch):
    """The caller sees cards 7 and 5, and its model is on the second."""
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5")
    monkeypatch.setattr(
        torch.cuda, "device_count", lambda: len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    )
    for module in distributed, worker:
        monkeypatch.setattr(module, "cards_of", lambda _: [(socket.gethostname(), "5")])


def answers(sweep):
    return [(cell.token_ids, cell.error) for cell in sweep]


def test_the_only_card_gets_no_second_copy(shapes, rows, on_card_5, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    with pytest.warns(UserWarning, match="own engine answers every cell"):
        swept = shapes.sweep(dataset=rows, executor="ray")
    assert answers(swept) == answers(shapes.sweep(dataset=rows))


def test_a_local_cluster_is_given_only_the_other_cards(shapes, rows, on_card_5, monkeypatch):
    def init(*_, num_gpus, **__):
        raise LookupError(f"{num_gpus} card: {os.environ['CUDA_VISIBLE_DEVICES']}")

    monkeypatch.setattr(ray, "init", init)
    with pytest.raises(LookupError, match=r"^1 card: 7$"):
        shapes.sweep(dataset=rows, executor="ray")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "7,5"


def test_a_cluster_that_counts_the_callers_card_loads_on_the_others(shapes, rows, on_card_5, monkeypatch):
    expected = answers(shapes.sweep(dataset=rows))
    assign, take_from, seen, own = (
        distributed._Pool._assign_batches,
        distributed._CallerEngine.take_from,
        {},
        [],
    )

    def take_one(engine, queue):
        if not own:
            own.append(queue.popleft())
            take_from(engine, deque(own))

    def assign_once_all_are_placed(pool):
        if any(actor.loading for actor in pool._actors):
            return
        for actor in () if seen else (*pool._actors, *pool._idle):
            call = actor.handle.__ray_call__.remote(lambda w: (ray.get_gpu_ids()[0], w._runtime is not None))
            seen.update([ray.get(call)])
        yield from assign(pool)

    monkeypatch.setattr(distributed._CallerEngine, "take_from", take_one)
    monkeypatch.setattr(distributed._Pool, "_assign_batches", assign_once_all_are_placed)
    with cluster.connected(2, ["7", "5"]):
        assert answers(shapes.sweep(dataset=rows, executor="ray")) == expected
    assert {str(card): loaded for card, loaded in seen.items()} == {"5": False, "7": True}
    assert not any(thread.name.startswith("workbench-batch") for thread in threading.enumerate())


def test_the_callers_engine_leaves_what_killed_a_worker_and_stops_when_closed(shapes):
    endless = {"max_tokens": 2000, "ignore_eos": True}
    deadly, harmless = (
        distributed.TaskBatch([distributed.Task(name, (), "Hello", endless)], crashes)
        for name, crashes in (("deadly", 1), ("harmless", 0))
    )
    engine, queue = distributed._CallerEngine(shapes._runtime, ()), deque([deadly, harmless])
    engine.take_from(queue)
    engine.close()
    assert (list(queue), list(engine.collect(0)), engine.running) == ([deadly], [], set())
