"""quantization="int8" and "int4"."""

from functools import cache

import pytest
import torch

import workbench as wb
from tests.support.adapters import adapted
from tests.support.cases import texture
from tests.support.families import BUILDERS
from tests.support.quantized import quantize
from workbench.cli import main
from workbench.errors import InputError
from workbench.layers.linear import Linear
from workbench.layers.quantized.linear_integer import IntegerLinear
from workbench.layers.weights.parameter import allocate
from workbench.layers.weights.shard_range import ShardRange
from workbench.samples.scenes import Shape, render
from workbench_kernels.integer import round_inputs

SCENE = render(
    [Shape("red", "circle", (0.1, 0.15, 0.4, 0.45)), Shape("blue", "square", (0.55, 0.55, 0.85, 0.85))],
    224,
    224,
)
FIND = "Find the red circle."


@pytest.fixture(scope="module")
def shapes():
    return cache(lambda quantization: wb.LLM("shapes", device="cpu", quantization=quantization))


def rounded(weight, bits, rows=None, columns=None):
    layer = IntegerLinear(Linear(columns or weight.shape[1], rows or len(weight), bias=False), bits)
    allocate(layer, torch.device("cpu"), torch.bfloat16, torch.float32)
    layer.weight_loaders("w")["w.weight"].fill(weight)
    return layer.matrix.dequantize()


def plain(weight, bits, size):
    """To the nearest of equal steps from a group's lowest weight to its highest."""
    groups = weight.reshape(-1, size)
    low, step = groups.amin(1, True), (groups.amax(1, True) - groups.amin(1, True)) / (2**bits - 1)
    return (((groups - low) / step).round() * step + low).view(weight.shape)


@pytest.mark.parametrize(("bits", "size", "most"), [(4, 32, 0.9), (8, 64, 1.05)])
def test_the_error_is_no_more_than_that_of_plain_rounding(bits, size, most):
    torch.manual_seed(0)
    weight = torch.distributions.StudentT(5).sample((300, 2048)) * torch.logspace(-6, 3, 300)[:, None]
    ours, theirs = (
        (found - weight).square().sum(1) for found in (rounded(weight, bits), plain(weight, bits, size))
    )
    assert (ours / theirs).mean() < most


@pytest.mark.parametrize("bits", [4, 8])
def test_zeros_constants_and_groups_of_one_sign_survive(bits):
    weight = torch.linspace(1, 2, 128).repeat(5, 1)
    weight[0], weight[1], weight[2], weight[3, :64] = 0, -3, -weight[2], 0
    found = rounded(weight, bits)
    assert not found[weight == 0].any()
    assert ((found - weight).abs().amax(1) <= weight.abs().amax(1) / 2**bits).all()


def test_a_shard_holds_its_own_rows_and_columns_and_zeros_past_the_end():
    weight = torch.randn(21, 100, generator=torch.Generator().manual_seed(0))
    found = rounded(weight, 8, ShardRange(5, 24, 21), ShardRange(30, 104, 100))
    torch.testing.assert_close(
        found, torch.nn.functional.pad(weight[5:, 30:], (0, 4, 0, 3)), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("name", BUILDERS)
def test_every_family_stays_near_its_unrounded_activations(name, tmp_path):
    """By the median token, since a near tie in a router may send one to another expert."""
    folder, ask = BUILDERS[name](tmp_path), {"max_tokens": 3, "ignore_eos": True}
    with wb.LLM(folder, device="cpu") as llm:
        base = llm.ask(texture(120, 90), "What is this?", **ask)
        exact = base.activations("resid_post", layer=0)
    errors = {}
    for quantization in "int8", "int4":
        with wb.LLM(folder, device="cpu", quantization=quantization) as llm:
            found = llm.ask(texture(120, 90), "What is this?", **ask).activations("resid_post", layer=0)
            errors[quantization] = float(((found - exact).norm(dim=1) / exact.norm(dim=1))[:-3].median())
    assert 0 < errors["int8"] < 0.03 and errors["int8"] < errors["int4"] < 0.3


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_the_shapes_model_keeps_its_box_and_says_how_it_ran(shapes, quantization):
    base, r = (shapes(q).ask(SCENE, FIND) for q in (None, quantization))
    assert r.boxes[0].xyxy == pytest.approx(base.boxes[0].xyxy, abs=2)
    assert (base.settings["quantization"], r.settings["quantization"]) == (None, quantization)
    assert f"quantization: None against {quantization!r}" in str(wb.diff(base, r))
    assert f"{quantization[-1]}-bit {quantization}" in shapes(quantization).explain()
    assert "Step replay: on" in shapes(quantization).explain()


def test_maps_gradients_and_edits_work_on_rounded_weights(shapes):
    base, r = (shapes(q).ask(SCENE, "What color is the square?") for q in (None, "int8"))
    assert r.text == base.text == "blue"
    assert torch.as_tensor(r.attention().grid).argmax() == torch.as_tensor(base.attention().grid).argmax()
    ours, exact = (result.gradients("pixels", against="red").flatten() for result in (r, base))
    assert torch.cosine_similarity(ours, exact, 0) > 0.99
    blind = shapes("int4").ask(SCENE, "What color is the square?", edits=[wb.occlude((110, 110, 200, 200))])
    assert blind.text != "blue"


def test_a_tied_4_bit_head_gives_exact_logits_for_the_likely_tokens(shapes):
    runtime = shapes("int4")._runtime
    model = runtime.engine.call(lambda runner: runner.model)
    hidden = torch.randn(5, model.spec.width, generator=torch.Generator().manual_seed(0))
    exact, found = hidden @ model.model.embed_tokens.weight.float().T, model.logits(hidden, runtime.ops)
    likely = exact.topk(5).indices
    torch.testing.assert_close(found.gather(1, likely), exact.gather(1, likely), atol=1e-5, rtol=1e-5)
    rough = round_inputs(hidden, 4) @ rounded(model.model.embed_tokens.weight, 4).T
    assert (~torch.isclose(found, rough, atol=1e-4)).sum(1).max() == 32


def test_a_run_is_not_resumed_at_another_width(shapes, tmp_path):
    shapes("int8").sweep(media=SCENE, prompt=FIND, out=tmp_path / "run")
    with pytest.raises(InputError, match="with quantization=int8, not None"):
        shapes(None).sweep(media=SCENE, prompt=FIND, out=tmp_path / "run")


def test_joined_runs_and_their_page_name_the_width(shapes, tmp_path):
    base, small = (shapes(q).sweep(media=SCENE, prompt=FIND) for q in (None, "int8"))
    assert list(base.join(small).df["model"]) == ["shapes", "shapes (int8)"]
    assert "with int8 weights" in small.to_html(tmp_path / "page.html").read_text(encoding="utf-8")
    assert repr(shapes("int8")).endswith("quantization='int8')")


def test_the_doctor_does_not_call_rounding_a_fault(capsys):
    assert main(["doctor", "--verify", "shapes", "--quantization", "int8"]) == 2
    assert "changes the answers on purpose" in capsys.readouterr().err


def test_what_cannot_be_rounded_is_refused(qwen_folder, tmp_path):
    packed = quantize(qwen_folder, tmp_path / "awq", "awq", group=32)[0]
    with pytest.raises(InputError, match="already quantised with awq"):
        wb.LLM(packed, quantization="int4")
    with pytest.raises(InputError, match="'int8' is for our own families"):
        wb.LLM("shapes", quantization="int8", model_impl="transformers")


def test_two_ranks_round_their_own_parts(shapes):
    one = shapes("int8").ask(SCENE, FIND)
    with wb.LLM("shapes", device="cpu", quantization="int8", tensor_parallel_size=2) as llm:
        two = llm.ask(SCENE, FIND)
    assert two.text == one.text
    assert two.outputs[0].cumulative_logprob == pytest.approx(one.outputs[0].cumulative_logprob, abs=0.05)


def test_an_adapter_stays_beside_the_rounded_weights(qwen, qwen_folder, qwen_oracle, tmp_path):
    adapted(qwen_oracle, tmp_path, target_modules=["q_proj", "down_proj"])

    def stream(llm):
        return llm.ask(None, "What is this?", max_tokens=1).activations("resid_post", layer=0)[:-1]

    tuned, small = (
        stream(wb.LLM(qwen_folder, device="cpu", adapter=tmp_path, quantization=q)) for q in (None, "int8")
    )
    assert (small - tuned).norm() < 0.1 * (stream(qwen) - tuned).norm()


def test_verify_says_that_the_reference_was_not_rounded(shapes):
    report = shapes("int4").ask(SCENE, FIND).verify()
    assert not report.ok and "quantization='int4' rounds the weights" in str(report)
