"""Edits on `ask`, and as an axis of a sweep."""

import pickle
import threading
from dataclasses import replace

import pytest
import torch

import workbench as wb
from tests.inspect.edits.test_edits import BOX, QUESTION, SETTINGS, logprobs, noise
from workbench.sweep.executors.local import answer_all
from workbench.sweep.plan import plan_sweep

ROWS = [{"image": noise(0), "bbox": BOX}, {"image": noise(1), "bbox": (0, 0, 28, 28)}]


def same(a, b):
    torch.testing.assert_close(logprobs(a), logprobs(b), atol=1e-4, rtol=0)


def test_ask_takes_edits_beside_captures(qwen, pair):
    edits = [wb.occlude(BOX), wb.ablate(1, 0)]
    asked = qwen.ask(noise(0), QUESTION, edits=edits, capture=wb.capture("head_out", 0), **SETTINGS)
    same(asked, pair[0].but(*edits))
    same(asked.control, pair[0].but(*edits).control)
    [heads] = asked.captured.values()
    assert not heads[..., 1, :].any() and heads[..., 0, :].any()


@pytest.mark.filterwarnings("error")
def test_each_cell_is_the_edited_request_and_is_saved(qwen, pair, tmp_path):
    edits = {"none": None, "blind": wb.knockout("picture"), "covered": lambda row: wb.occlude(row["box"])}
    options = {
        "dataset": ROWS,
        "prompt": QUESTION,
        "edits": edits,
        "controls": True,
        "out": tmp_path,
        **SETTINGS,
    }
    sweep = qwen.sweep(**options)
    assert list(sweep.df["edits"]) == ["none", "blind", "covered", "covered control"] * 2
    expected = []
    for result, row in zip(pair, ROWS):
        covered = result.but(wb.occlude(row["bbox"]))
        expected += [result, result.but(edits["blind"]), covered, covered.control]
    saved = wb.load_run(tmp_path)
    for cell, result in zip(saved, expected, strict=True):
        same(cell, result)
    assert torch.equal(sweep[3].pixels(), expected[3].pixels())
    assert saved[0].draw().tobytes() != saved[2].draw().tobytes()
    steps = qwen._runtime.engine.stats().steps
    qwen.sweep(**options)
    assert qwen._runtime.engine.stats().steps == steps


def defined(source):
    """As a notebook's cell defines it: a new function each time."""
    exec(source, names := {"torch": torch, "__name__": "__main__"})
    return wb.hook("mlp_out", names["f"], 0)


HOOKS = {
    "code": "f = lambda x: x * {}",
    "global": "k = torch.tensor({}.0)\nf = lambda x: x * k",
    "closure": "f = (lambda k: lambda x: x * k)({})",
    "default": "f = lambda x, k={}: x * k",
    "helper": "def g(x, n): return g(x, 0) if n else x * {}\nf = lambda x: g(x, 1)",
    "decorated": "@torch.no_grad()\ndef f(x): return x * {}",
    "method": "class C:\n def __call__(self, x): return x * {}\nf = C()",
    "module": "f = torch.nn.LeakyReLU({})",
}


@pytest.mark.parametrize("kind", [*HOOKS, "vector", "donor", "edited donor", "box"])
def test_the_same_edit_resumes_and_a_changed_one_does_not(qwen, pair, tmp_path, kind):
    width = qwen._runtime.family.spec.width
    make = {
        "vector": lambda n: wb.steer("embed", torch.full([width], n / 9)),
        "donor": lambda n: wb.patch(qwen.ask(noise(n), QUESTION, max_tokens=1), "embed"),
        "edited donor": lambda n: wb.patch(pair[1].but(wb.ablate(n, 0), max_tokens=1), "resid_post", 0),
        "box": lambda n: wb.occlude((0, 0, 28 + n / 1000, 28)),
    }.get(kind, lambda n: defined(HOOKS[kind].format(n)))

    def sweep(n):
        return qwen.sweep(noise(0), QUESTION, edits={"e": make(n)}, max_tokens=1, out=tmp_path)[0]

    assert sweep(2).timings == sweep(2).timings
    with pytest.raises(wb.InputError, match="the edit 'e' has changed"):
        sweep(3)


def test_a_hook_that_cannot_be_compared_never_resumes(qwen, tmp_path):
    lock = threading.Lock()
    options = {"edits": wb.hook("embed", lambda x: lock and x), "max_tokens": 1, "out": tmp_path}
    with pytest.warns(UserWarning, match="cannot be resumed"):
        qwen.sweep(None, QUESTION, **options)
        with pytest.raises(wb.InputError, match="has changed"):
            qwen.sweep(None, QUESTION, **options)


def test_edits_reach_a_worker_with_their_donors_activations(qwen, pair):
    cloudpickle = pytest.importorskip("ray").cloudpickle
    edits = [wb.patch(pair[1], "resid_post", 0, BOX), wb.hook("mlp_out", lambda x: 2 * x), wb.prune(0.5, 1)]
    _, tasks = plan_sweep(
        noise(0), QUESTION, None, None, {"edits": {"e": edits}, "controls": True, **SETTINGS}
    )
    for task, expected in zip(tasks, [edited := pair[0].but(*edits), edited.control], strict=True):
        sent = task.edits.without_donors(qwen._runtime, task.query([task.inputs[0].open()]))
        [outcome] = answer_all(qwen._runtime, [replace(task, edits=pickle.loads(cloudpickle.dumps(sent)))])
        torch.testing.assert_close(
            torch.tensor(outcome.answer["logprobs"]), logprobs(expected), atol=1e-4, rtol=0
        )


def test_a_bad_row_fails_alone_and_bad_arguments_are_refused(qwen, pair):
    options = {"dataset": [ROWS[0], {"image": noise(1)}], "prompt": QUESTION, "max_tokens": 1}
    with pytest.warns(UserWarning, match="1 of 2 cells failed.*'patched'.*0 boxes"):
        qwen.sweep(edits={"patched": lambda row: wb.patch(pair[1], "embed", where=row["bbox"])}, **options)
    with pytest.raises(wb.InputError, match="compared or applied together"):
        qwen.sweep(edits=[wb.prune(), wb.prune(0.5)], **options)
    with pytest.raises(wb.InputError, match="no edit has a box"):
        qwen.sweep(edits={"pruned": wb.prune()}, controls=True, **options)
