import ipaddress
import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import replace
from unittest.mock import Mock

import psutil
import pytest
import torch

import workbench as wb

ray = pytest.importorskip("ray")

from workbench.sweep.datasets.inputs import Input  # noqa: E402
from workbench.sweep.executors import distributed  # noqa: E402
from workbench.sweep.executors.cluster import connected  # noqa: E402


def test_two_workers_equal_one_process_and_survive_a_kill(shapes, rows, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    # Like other machines, the workers find neither the checkpoint nor the pictures where we have them.
    config = replace(distributed.WorkerConfig.of(shapes._runtime), folder=str(tmp_path / "elsewhere"))
    monkeypatch.setattr(distributed.WorkerConfig, "of", lambda _: config)
    monkeypatch.setattr(Input, "__getstate__", state_without_paths, raising=False)
    others = set(psutil.Process().children(recursive=True))
    cluster, killed, requeued, listening = {}, [], [], []
    requeue, assign = distributed._Pool._requeue_dead_worker, distributed._Pool._assign_batches

    def counting_requeue(pool, actor, error):
        requeued.append(len(actor.batches))
        return requeue(pool, actor, error)

    def assign_then_kill(pool):
        """Once both workers are up, kill one just as it has been given cells."""
        if not killed and any(actor.loading for actor in pool._actors):
            return
        if killed:
            yield from assign(pool)
            return
        pid = ray.get(pool._actors[0].handle.__ray_call__.remote(lambda _: psutil.Process().pid))
        started = set(psutil.Process().children(recursive=True)) - others
        cluster.update({process: " ".join(process.cmdline()) for process in started})
        listening.extend(c.laddr.ip for p in started for c in p.net_connections() if c.status == "LISTEN")
        [victim] = (process for process in started if process.pid == pid)
        victim.suspend()
        yield from assign(pool)
        victim.kill()
        killed.append(pid)

    monkeypatch.setattr(distributed._Pool, "_requeue_dead_worker", counting_requeue)
    monkeypatch.setattr(distributed._Pool, "_assign_batches", assign_then_kill)
    asked = {
        "dataset": rows,
        "max_pixels": [16 * 28 * 28, 36 * 28 * 28],
        "temperature": [0, 1],
        "seed": 7,
        "max_tokens": 30,
        "capture": wb.capture("resid_post", 1, "answer"),
    }
    shapes.sweep(executor="ray", workers=2, out=tmp_path / "run", **asked)

    here, there = shapes.sweep(**asked), wb.load_run(tmp_path / "run")
    assert requeued == [2]
    assert [(c.token_ids, c.settings, c.error) for c in there] == [
        (c.token_ids, c.settings, None) for c in here
    ]
    for ours, theirs in zip(here, there):
        torch.testing.assert_close(theirs.captured, ours.captured, atol=1e-4, rtol=1e-4)
    saved = (tmp_path / "run" / "cells.jsonl").read_bytes().splitlines()
    assert sorted(json.loads(line)["index"] for line in saved) == list(range(16))
    assert there[0].draw().size == (320, 240)

    addresses = map(ipaddress.ip_address, listening)
    assert listening and all((getattr(a, "ipv4_mapped", None) or a).is_loopback for a in addresses)
    assert not any("dashboard.py" in command for command in cluster.values())
    assert not ray.is_initialized()
    _, alive = psutil.wait_procs(list(cluster), timeout=60)
    assert [cluster[process] for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def state_without_paths(known):
    assert isinstance(known.content.content, bytes)
    return vars(known)


def test_a_cluster_that_exists_is_used_and_left_running(shapes, rows, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    expected = [cell.token_ids for cell in shapes.sweep(dataset=rows)]
    with connected(cpus=1):
        address = ray.get_runtime_context().gcs_address
        options = ["--model", "shapes", "--device", "cpu", "--executor", "ray", "--out", tmp_path / "run"]
        subprocess.run(
            [sys.executable, "-m", "workbench", "sweep", "--dataset", rows, *options],
            # The second keeps the command on loopback, like the cluster.
            env=os.environ | {"RAY_ADDRESS": address, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"},
            check=True,
            timeout=600,
        )
        assert [cell.token_ids for cell in wb.load_run(tmp_path / "run")] == expected

        deadline = time.monotonic() + 60
        while not ray.available_resources().get("CPU"):
            assert time.monotonic() < deadline, "the command's worker kept its CPU"
            time.sleep(0.1)
        assert [cell.token_ids for cell in shapes.sweep(dataset=rows, executor="ray")] == expected
        assert ray.is_initialized()
        assert len({actor["JobID"] for actor in ray._private.state.actors().values()}) == 2


@pytest.mark.parametrize("address", ["127.0.0.1:{closed}", "auto", "127.0.0.1:http", "no-port", "typo://"])
def test_a_wrong_address_is_refused_and_the_run_resumes(shapes, rows, tmp_path, monkeypatch, address):
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)  # stay on loopback
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        closed = unheard.getsockname()[1]
        # `auto` must find only the file that a crashed cluster leaves behind, and no cluster that is running.
        monkeypatch.setattr("ray._private.services.find_gcs_addresses", Mock(return_value=set()))
        monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
        (tmp_path / "ray").mkdir()
        (tmp_path / "ray" / "ray_current_cluster").write_text(f"127.0.0.1:{closed}")
        monkeypatch.setenv("RAY_ADDRESS", address := address.format(closed=closed))
        with pytest.raises(wb.InputError, match=f"RAY_ADDRESS='{address}'"):
            shapes.sweep(dataset=rows, executor="ray", out=tmp_path / "run")
    assert not ray.is_initialized()
    assert [cell.error for cell in shapes.sweep(dataset=rows, out=tmp_path / "run")] == [None] * 4


def test_a_cell_that_kills_every_worker_fails_alone(shapes, monkeypatch):
    monkeypatch.setattr(ray, "kill", lambda _: None)
    tasks = [distributed.Task(name, (), name, {}) for name in ("harmless", "deadly", "mild")]
    pool = distributed._Pool(shapes._runtime, (), 1, 0, [distributed.TaskBatch(tasks)])
    answered, failed = [], []
    while pool._queue:
        batch = pool._queue.popleft()
        if tasks[1] in batch.tasks:
            pool._actors.append(actor := distributed._Actor(None, None, {"call": batch}))
            failed += [outcome.id for outcome in pool._requeue_dead_worker(actor, RuntimeError())]
        else:
            answered += [task.id for task in batch.tasks]
    assert (answered, failed) == (["harmless", "mild"], ["deadly"])
