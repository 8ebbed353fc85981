"""Gradients against transformers' autograd, and against the slope of the engine's own scores."""

import pytest
import torch
import transformers as hf

import workbench as wb
from tests.support import other_models, quantized
from tests.support.cases import moving_texture, texture
from tests.support.families import BUILDERS
from tests.support.oracle import Oracle
from workbench.errors import InputError
from workbench.inspect.gradients import backward, memory
from workbench.inspect.gradients.autograd import differentiable_ops
from workbench.inspect.gradients.objective import Objective
from workbench.inspect.gradients.probes import Probe
from workbench.taps import SITES
from workbench_kernels import select_ops
from workbench_kernels.fp8 import Fp8Matrix

PICTURE, QUESTION = texture(128, 96), "What is this?"
MESSAGES = [
    {"role": "user", "content": [{"type": "image", "image": PICTURE}, {"type": "text", "text": QUESTION}]}
]


def assert_near(ours, theirs, tolerance=1e-3):
    assert ours.shape == theirs.shape and theirs.abs().max() > 0
    assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


def autograd(oracle, answer):
    """transformers' gradients of the answer's logprob: at its pixel values, and at layer 0 of three sites."""
    model, batch = oracle.model, dict(oracle.inputs(MESSAGES))
    start = batch["input_ids"].shape[1]
    batch["input_ids"] = torch.cat([batch["input_ids"], torch.tensor([answer])], 1)
    del batch["attention_mask"]
    if "mm_token_type_ids" in batch:
        batch["mm_token_type_ids"] = torch.nn.functional.pad(batch["mm_token_type_ids"], (0, len(answer)))
    seen = {"pixels": batch["pixel_values"].requires_grad_()}
    inner = model.model
    idefics = isinstance(inner, hf.Idefics3Model)
    block = inner.vision_model.encoder.layers[0] if idefics else inner.visual.blocks[0]
    layer = (inner.text_model if idefics else inner.language_model).layers[0]

    mixer = layer.linear_attn.norm if hasattr(layer, "linear_attn") else layer.self_attn.o_proj

    def keep(site):
        def hook(module, args, out):
            seen[site] = out
            return out.clone()  # DeepStack may add to it in place

        return hook

    with (
        block.register_forward_hook(keep("vision.block")),
        layer.register_forward_hook(keep("resid_post")),
        mixer.register_forward_pre_hook(lambda _, args: seen.update(head_out=args[0])),
    ):
        logprobs = model(**batch, use_cache=False).logits[0, start - 1 : -1].log_softmax(-1)
    score = logprobs[range(len(answer)), answer].sum()
    return dict(zip(seen, torch.autograd.grad(score, list(seen.values()))))


def as_pixels(gradient, result):
    """From transformers' normalised pixel values to levels of [frames, height, width, 3]."""
    tower = result._run.runtime.family.tower_spec
    _, height, width, _ = result.pixels().shape
    if gradient.ndim == 5:
        laid_out = gradient[0].permute(0, 2, 3, 1)
    else:
        merge, patch = tower.merge, tower.patch
        squares = gradient.view(height // patch // merge, -1, merge, merge, 3, tower.frames, patch, patch)
        laid_out = squares.sum(5).permute(0, 2, 5, 1, 3, 6, 4).reshape(1, height, width, 3)
    return laid_out / (255 * torch.tensor(tower.std))


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "idefics3"])
def test_gradients_equal_transformers(family, tmp_path):
    folder = BUILDERS[family](tmp_path)
    with wb.LLM(folder, device="cpu") as llm:
        result = llm.ask(PICTURE, QUESTION, max_tokens=3, ignore_eos=True)
        theirs = autograd(Oracle(folder), result.outputs[0].token_ids)
        assert_near(result.gradients("pixels"), as_pixels(theirs["pixels"], result))
        assert_near(result.gradients("resid_post", 0), theirs["resid_post"][0])
        assert_near(result.gradients("head_out", 0).flatten(), theirs["head_out"].flatten())
        ours, block = result.gradients("vision.block", 0), theirs["vision.block"].flatten(0, -2)
        if family == "qwen2_5_vl":  # transformers keeps the patches in the order of their windows
            nearest = torch.cdist(ours, block).argmin(1)
            assert len(set(nearest.tolist())) == len(block)
            block = block[nearest]
        assert_near(ours, block)


def test_four_bit_weights_have_the_gradients_of_their_float32_twin(tmp_path):
    source = BUILDERS["qwen2_vl"](tmp_path / "source", **quantized.SIZES)
    folder, twin = quantized.quantize(source, tmp_path / "gptq", "gptq", act_order="own")
    with wb.LLM(folder, device="cpu") as llm:
        result = llm.ask(PICTURE, QUESTION, max_tokens=2, ignore_eos=True)
        theirs = autograd(Oracle(twin), result.outputs[0].token_ids)
        assert_near(result.gradients("pixels"), as_pixels(theirs["pixels"], result))


@pytest.fixture(scope="module")
def result(qwen):
    return qwen.ask(PICTURE, QUESTION, max_tokens=3, ignore_eos=True)


def assert_is_slope(result, site, layer, media=0, **score):
    """A small step along the gradient moves the engine's own score by what the gradient says."""
    place = {"media": media} if media else {}
    gradient = result.gradients(site, layer, **score, **place)
    assert gradient.shape == result.activations(site, layer, **place).shape
    step = torch.cat([gradient, torch.zeros(8, *gradient.shape[1:])]) * 0.01 / gradient.square().sum()

    def value(sign):
        moved = result.but(wb.hook(site, lambda x, tokens: x + sign * step[tokens], layer, **place))
        scores = moved.score(list(score.values()))
        return scores[score["answer"]] - scores.get(score.get("against"), 0)

    assert value(1) - value(-1) == pytest.approx(0.02, rel=0.01)


@pytest.mark.parametrize("site", [site for site in SITES if "pattern" not in site and site != "router"])
def test_every_site_under_the_results_own_edits(result, site):
    edited = result.but(
        wb.knockout((0, 0, 60, 40), layers=1),
        wb.ablate(heads=1, layers=0),
        wb.hook("mlp_act", lambda x: x.mul_(1.5), layer=1),
        wb.hook("vision.block", torch.tanh, layer=1),
        wb.hook("logits", lambda x: x / 2),
    )
    assert_is_slope(edited, site, 0, answer="red box")


@pytest.mark.parametrize("against", ["red", "blue box"], ids=["one pass", "two passes"])
def test_against(result, against):
    assert_is_slope(result, "resid_post", 0, answer="red box", against=against)


def test_a_resampler_and_a_second_video(qwen, tmp_path, monkeypatch):
    with wb.LLM(BUILDERS["qwen"](tmp_path), device="cpu") as llm:
        assert_is_slope(llm.ask(PICTURE, QUESTION, max_tokens=2), "vision.block", 0, answer="red")
    clip = {"type": "video", "video": moving_texture(56, 56, 4), "resized_height": 56, "resized_width": 56}
    both = qwen.ask([PICTURE, clip], QUESTION, max_tokens=2, ignore_eos=True)
    whole = both.gradients("pixels", media=1)
    assert whole.shape == both.pixels(1).shape
    monkeypatch.setattr("workbench.models.tower._PATCHES_PER_PASS", 16)
    monkeypatch.setattr(backward, "LOGIT_ROWS", 1)
    assert_near(both.gradients("pixels", media=1), whole)
    assert_is_slope(both, "vision.block", 0, media=1, answer="red box")


def test_delta_nets_under_a_knockout(tmp_path):
    with wb.LLM(BUILDERS["qwen3_5"](tmp_path), device="cpu") as llm:
        plain = llm.ask(PICTURE, QUESTION, max_tokens=3, ignore_eos=True)
        ours = (plain.gradients("pattern", 0) * plain.activations("pattern", 0)).sum(-1)
        assert_near(ours, (plain.gradients("head_out", 0) * plain.activations("head_out", 0)).sum(-1))
        assert all(plain.saliency(method=method).grid.any() for method in ("paths", "gradient_attention"))
        edited = plain.but(wb.knockout((0, 0, 60, 40)))
        assert_is_slope(edited, "embed", 0, answer="red box")
        with pytest.raises(InputError, match="Layer 0 is a delta net under a knockout"):
            edited.gradients("k", 0)
        with pytest.raises(InputError, match="Layer 0 is a delta net, where"):
            plain.scan(wb.knockout, regions=[(0, 0, 60, 40)], approximate=True)


def test_a_transformers_class_with_windows_and_a_two_way_picture(tmp_path):
    with wb.LLM(other_models.save(tmp_path, *other_models.gemma3()), device="cpu") as llm:
        result = llm.ask(PICTURE, "What is in the picture", max_tokens=3, ignore_eos=True)
        for site in "vision.out", "resid_mid", "head_out":
            assert_is_slope(result, site, 0, answer="red circle")
        assert result.saliency().grid.shape == result.attention().grid.shape
        with pytest.raises(InputError, match="own tower, which gradients do not enter"):
            result.gradients("pixels")


def test_the_products_of_fp8_experts():
    cpu = torch.device("cpu")
    plain = select_ops(cpu, torch.float32, "reference")
    torch.manual_seed(0)
    weight = Fp8Matrix(torch.randn(3, 8, 32).to(torch.float8_e4m3fn).view(torch.uint8), torch.rand(3, 1, 1))
    x, experts = torch.randn(4, 32, requires_grad=True), torch.tensor([[2, 0], [0, 1], [2, 1], [1, 0]])
    ours = differentiable_ops(plain, cpu, torch.float32).grouped_linear_fp8(x, weight, experts)
    theirs = torch.einsum("ti,tcoi->tco", x, weight.dequantize()[experts]).flatten(0, 1)
    assert_near(ours, theirs)
    assert_near(*(torch.autograd.grad(out.square().sum(), x)[0] for out in (ours, theirs)))


def test_attention_probabilities(result, qwen_folder):
    """The output is linear in the probabilities, so pattern times gradient sums to output times gradient."""
    edited = result.but(wb.knockout((0, 0, 60, 40), layers=0))
    ours = (edited.gradients("pattern") * edited.activations("pattern")).sum(-1)
    assert_near(ours, (edited.gradients("head_out") * edited.activations("head_out")).sum(-1))

    oracle = Oracle(qwen_folder)
    oracle.model.set_attn_implementation("eager")
    softmax, seen = torch.nn.functional.softmax, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "torch.nn.functional.softmax", lambda *a, **k: seen.append(softmax(*a, **k)) or seen[-1]
        )
        logits = oracle.model(**oracle.inputs(MESSAGES), use_cache=False).logits
    theirs = torch.autograd.grad(logits[0, -1].log_softmax(-1)[result.outputs[0].token_ids[0]], seen)
    count = len(result.prompt_token_ids)
    assert_near(result.gradients("vision.pattern", 0, token=0), theirs[0][0].transpose(0, 1))
    assert_near(
        result.gradients("pattern", -2, "prompt", token=0)[..., :count], theirs[-2][0].transpose(0, 1)
    )


def test_choosing_layers_and_tokens(result):
    whole = result.gradients("resid_mid", token=1)
    assert whole.shape == result.activations("resid_mid").shape and not whole[:, -2:].any()
    assert_near(result.gradients("resid_mid", [1, 0], [-3, 5, 5], 1), whole[[1, 0]][:, [-3, 5, 5]])
    grid = result.gradients("resid_mid", layers=0, token=1, spatial=True)
    assert_near(grid.flatten(0, 1), whole[0, result.layout.tokens((0, 0, 128, 96))])


def test_one_pass_serves_several_sites(result):
    run, rows = result._run, torch.arange(3, 20).numpy()
    sites = ["head_out", "mlp_out", "pattern"]
    probes = [Probe(site, [0, 1], rows) for site in sites]
    value, found = backward.differentiate(run, probes, Objective.parse(run, answer="red box"))
    assert value == pytest.approx(result.score("red box")["red box"], abs=1e-3)
    for site, one in zip(sites, found):
        assert_near(one.activations, result.activations(site, tokens=rows))
        assert_near(one.gradients, result.gradients(site, tokens=rows, answer="red box"))


def test_no_weight_and_only_one_layer_is_kept(result):
    kept = []
    model = result._run.runtime.engine.call(lambda runner: runner.model)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x)
    result._run.runtime.engine.call(lambda _: hooks.__enter__())
    try:
        result.gradients("embed")
    finally:
        result._run.runtime.engine.call(lambda _: hooks.__exit__())
    assert kept and not any(model.spec.mlp_width in shape for shape in kept)
    assert (model.spec.vocab_size, model.spec.width) not in kept
    assert not any("forward" in vars(module) for module in model.modules())


def test_refusals(result, monkeypatch):
    with pytest.raises(InputError, match="tokens=3 has no effect at 'pixels'"):
        result.gradients("pixels", tokens=3)
    with pytest.raises(InputError, match="give the whole other answer"):
        result.gradients("embed", token=2, against="a")
    with pytest.raises(InputError, match="write the hook in torch alone"):
        result.but(wb.hook("mlp_out", lambda x: torch.from_numpy(x.numpy()))).gradients("embed")
    with monkeypatch.context() as patch, pytest.raises(InputError, match="tensor_parallel_size is 2"):
        patch.setattr(result._run.runtime, "shards", result._run.runtime.shards * 2)
        result.gradients("embed")
    monkeypatch.setattr(memory, "free_memory", lambda device: (10**6, 10**9))
    with pytest.raises(InputError, match=r"would take about [\d.]+ MB, and cpu has 1.0 MB free"):
        result.gradients("embed")
