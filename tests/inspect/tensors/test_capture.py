"""Captures declared for a batch."""

import pickle

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.support.agreement import stats
from tests.support.cases import texture, user
from workbench import InputError, SamplingParams, capture
from workbench.inspect import sites
from workbench.inspect.tensors import capture_batch as capturing

SHORT = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
BATCH = [[user({"type": "image", "image": texture(56 + 28 * i, 56, i)}, f"Picture {i}?")] for i in range(4)]


def test_declared_tensors_equal_replayed_ones(qwen):
    declared = [
        capture("resid_post", tokens="picture", pool="mean"),
        capture("mlp_out", 1, "answer", pool="max"),
        capture("k", [1, 0], "last"),
        capture("embed", tokens=[-2, 1]),
        capture("vision.block", -1),
    ]
    for result in qwen.chat(BATCH, SHORT, capture=pickle.loads(pickle.dumps(declared))):
        expected = {
            "resid_post": result.activations("resid_post", tokens="picture").mean(1),
            "mlp_out": result.activations("mlp_out", 1, "answer").amax(0),
            "k": result.activations("k", [1, 0], "last"),
            "embed": result.activations("embed", tokens=[1, len(result.prompt_token_ids) - 2]),
            "vision.block": result.activations("vision.block", -1),
        }
        torch.testing.assert_close(result.captured, expected, atol=1e-4, rtol=0)


def test_each_sample_has_its_own_tensor(qwen):
    declared = capture("embed", tokens="answer")
    result = qwen.ask(None, "Hi", n=2, temperature=5, seed=0, max_tokens=3, ignore_eos=True, capture=declared)
    table = result._run.runtime.engine.call(lambda runner: runner.model.model.embed_tokens.weight.float())
    assert result.outputs[0].token_ids != result.outputs[1].token_ids
    for name, output in zip(["embed", "embed#1"], result.outputs):
        assert torch.equal(result.captured[name], table[output.token_ids])


def test_streamed_tensors_go_to_files_in_order_and_leave_memory(qwen, tmp_path):
    kept = qwen.chat(BATCH, SHORT, capture=capture("resid_post"))
    for _ in range(2):
        streamed = qwen.chat(BATCH, SHORT, capture=capture("resid_post", out=tmp_path / "new"))
    files = sorted((tmp_path / "new").iterdir())
    assert [file.name[:6] for file in files] == [f"{number:06d}" for number in range(8)]
    for file, result, reference in zip(files[4:], streamed, kept):
        assert not result._run.completions[0].recordings
        torch.testing.assert_close(load_file(file), reference.captured, atol=1e-4, rtol=0)
        torch.testing.assert_close(result.captured, load_file(file))
    with safe_open(files[2], "pt") as opened:
        assert opened.metadata()["prompt"] == "Picture 2?"


def test_large_captures_are_written_before_more_requests_start(qwen, tmp_path, monkeypatch):
    engine, written = qwen._runtime.engine, []
    submit = engine.submit

    def counting(requests):
        written.append(len(list(tmp_path.iterdir())))
        return submit(requests)

    monkeypatch.setattr(engine, "submit", counting)
    monkeypatch.setattr(capturing, "_BYTES_IN_FLIGHT", 1)
    qwen.chat(BATCH, SHORT, capture=capture("resid_post", out=tmp_path))
    assert written == [0, 1, 2, 3]


def test_a_batch_too_large_to_keep_is_refused_but_can_stream(qwen, tmp_path, monkeypatch):
    total = sum(r.captured["mlp_act"].nbytes for r in qwen.chat(BATCH, SHORT, capture=capture("mlp_act")))
    monkeypatch.setattr(sites, "room", lambda: total - 1)
    before = stats(qwen).tokens_computed
    with pytest.raises(InputError, match=rf"would take {total / 1e6:.1f} MB.*out="):
        qwen.chat(BATCH, SHORT, capture=capture("mlp_act"))
    assert stats(qwen).tokens_computed == before
    qwen.chat(BATCH, SHORT, capture=capture("mlp_act", out=tmp_path))
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "resid_post", "give wb.capture"),
        (lambda: [capture("q"), capture("q", 1)], "Two captures are named 'q'"),
        (lambda: capture("q", pool="sum"), "Unknown pool"),
        (lambda: capture("q", tokens="image"), "picture"),
        (lambda: capture("q", 7), "layer=7"),
        (lambda: capture("q", tokens="picture"), "no picture"),
        (lambda: capture("q", media=0), "no effect"),
        (lambda: capture("q", out=__file__), "Cannot write"),
    ],
)
def test_bad_declarations_name_their_fault(qwen, make, message):
    with pytest.raises(InputError, match=message):
        qwen.ask(None, "Hello", max_tokens=1, capture=make())
