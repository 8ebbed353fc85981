"""Everything above the model layer, on a tiny checkpoint of each family."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from functools import cache

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import workbench as wb
from tests.kernels.triton_launches import recorded_launches
from tests.support.cases import moving_texture, texture
from tests.support.families import BUILDERS
from tests.support.oracle import Oracle
from workbench.layers.weights.parameter import allocate
from workbench.media import MediaOptions
from workbench.models.registry import FAMILIES
from workbench.taps import LAYERLESS_SITES, SITES
from workbench_kernels import select_ops

PICTURE, OTHER, QUESTION = texture(300, 200), texture(300, 200, seed=1), "What is this?"
SHORT = {"max_tokens": 4, "ignore_eos": True}
CORNER = (0, 0, 100, 80)
GRIDS = {
    "qwen2_vl": (7, 11),
    "qwen2_5_vl": (7, 11),
    "qwen3_vl": (7, 10),
    "qwen3_vl_moe": (7, 10),
    "qwen3_5": (7, 10),
    "qwen3_5_moe": (7, 10),
    "qwen": (32, 32),
    "idefics3": (12, 16),
    "smolvlm": (12, 16),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: BUILDERS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module", params=BUILDERS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def llm(name, folder_of):
    with wb.LLM(folder_of(name), device="cpu") as loaded:
        yield loaded


@pytest.fixture(scope="module")
def result(llm):
    return llm.ask(PICTURE, QUESTION, **SHORT)


def total(result):
    return result.outputs[0].cumulative_logprob


def softmax_rows(name, weights):
    """Without a hybrid's delta nets, and the zeros that pad its attention to their number of heads."""
    return weights[1::2, :4] if name.startswith("qwen3_5") else weights


def same(a, b):
    return a.tokens == b.tokens and abs(total(a) - total(b)) < 1e-4


def test_no_family_is_left_out():
    assert BUILDERS.keys() == FAMILIES.keys()


def test_every_site_can_be_read_and_the_logits_are_the_answers(name, result):
    for site in SITES.keys() - {"mlp_act" if name.endswith("moe") else "router"}:
        values = result.activations(site, None if site in LAYERLESS_SITES else 1)
        assert values.isfinite().all() and values.any(), site
    start = len(result.prompt_token_ids) - 1
    best = result.activations("logits")[start : start + 4].log_softmax(-1).max(-1)
    assert best.indices.tolist() == result.outputs[0].token_ids
    assert float(best.values.sum()) == pytest.approx(total(result), abs=1e-4)


def test_the_towers_output_is_what_the_decoder_reads(result):
    [span], embedded = result._run.prompt.spans, result.activations("embed")
    features = result.activations("vision.out")[:, : embedded.shape[1]]
    torch.testing.assert_close(embedded[span.indices], features)


def test_maps_cover_the_picture_and_keep_their_mass(name, result):
    raw = result.attention(2, method="raw")
    assert raw.grid.shape == GRIDS[name]
    assert float(raw.grid.sum()) == pytest.approx(raw.image_share, abs=1e-5)
    sums = softmax_rows(name, raw.weights).sum(-1)
    torch.testing.assert_close(sums, torch.ones_like(sums))
    assert ("resampler" in repr(raw)) == (name == "qwen")
    for method in "relative", "heads":
        assert result.attention(2, method=method).grid.isfinite().all()
    assert result.attention(2).draw().width >= PICTURE.width


def test_attention_is_transformers_own(name, folder_of, result):
    if name == "qwen":
        pytest.skip("transformers lacks this family")
    oracle = Oracle(folder_of(name))
    oracle.model.set_attn_implementation("eager")
    content = [{"type": "image", "image": PICTURE}, {"type": "text", "text": QUESTION}]
    with torch.inference_mode():
        layers = oracle.model(**oracle.inputs([{"role": "user", "content": content}]), output_attentions=True)
    expected = torch.stack([layer[0, :, -1] for layer in layers.attentions])
    torch.testing.assert_close(softmax_rows(name, result.attention(0).weights), expected, atol=1e-4, rtol=0)


def test_a_box_and_its_tokens_lead_to_each_other(result):
    tokens = result.layout.tokens(CORNER)
    assert 0 < len(tokens) < len(result._run.prompt.spans[0].indices) / 2
    assert all(wb.iou(result.layout.box(token), CORNER) > 0 for token in tokens)


def test_edits_change_the_answer_and_leave_no_trace(llm, result):
    width = llm._runtime.family.spec.width
    for edit in (
        wb.occlude(CORNER),
        wb.knockout(CORNER),
        wb.ablate(heads=[0], layers=[0]),
        wb.steer("resid_post", torch.ones(width), layer=0),
        wb.hook("vision.block", torch.neg, layer=0, where=CORNER),
    ):
        assert not same(result.but(edit), result), edit
    assert same(result.but(wb.hook("vision.block", torch.clone, layer=0)), result)
    assert same(llm.ask(PICTURE, QUESTION, **SHORT), result)


@pytest.mark.parametrize(("site", "layer"), [("vision.out", None), ("vision.block", 0)])
def test_patching_in_another_picture_gives_its_answer(llm, result, site, layer):
    donor = llm.ask(OTHER, QUESTION, **SHORT)
    assert not same(donor, result)
    assert same(result.but(wb.patch(donor, site, layer)), donor)


def test_verify(name, llm, result):
    if name == "qwen":
        with pytest.raises(wb.InputError, match="transformers"):
            result.verify()
        return
    clip = {"type": "video", "video": moving_texture(64, 64, 5), "fps": 3}
    if name not in ("idefics3", "smolvlm"):
        clip["max_pixels"] = 4096
    parts = [{"type": "image", "image": PICTURE}, {"type": "text", "text": "And "}, clip]
    [mixed] = llm.chat([{"role": "user", "content": parts}], wb.SamplingParams(temperature=0, **SHORT))
    assert (report := mixed.verify()).ok, report


def test_a_sweep_gives_each_cell_its_own_answer(llm, tmp_path):
    prompts = [QUESTION, "Where is the stone?"]
    sweep = llm.sweep([PICTURE, OTHER], prompt=prompts, out=tmp_path / "run", **SHORT)
    alone = [llm.ask(picture, prompt, **SHORT).text for picture in (PICTURE, OTHER) for prompt in prompts]
    assert list(sweep.df["text"]) == list(wb.load_run(tmp_path / "run").df["text"]) == alone


def test_the_server_answers_as_the_library_does(llm, result):
    from tests.server.helpers import ask, client_of, image_part

    request = {"messages": ask(image_part(PICTURE), QUESTION), "temperature": 0, "max_tokens": 4}
    with wb.serve(llm) as server:
        client = client_of(server.url.removesuffix("/v1"))
        # Unlike `ask`, the server takes a penalty that is not given from the generation config.
        extra = {"ignore_eos": True, "repetition_penalty": 1}
        request |= {"model": client.models.list().data[0].id, "extra_body": extra}
        whole = client.chat.completions.create(**request, logprobs=True)
        pieces = [c.choices[0].delta.content for c in client.chat.completions.create(**request, stream=True)]
    assert whole.choices[0].message.content == "".join(filter(None, pieces)) == result.text
    assert whole.usage.prompt_tokens == len(result.prompt_token_ids)
    assert sum(t.logprob for t in whole.choices[0].logprobs.content) == pytest.approx(total(result), abs=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_stays_near_float32(name, folder_of, result, dtype):
    with wb.LLM(folder_of(name), device="cpu", dtype=dtype) as half:
        ours = half.ask(PICTURE, QUESTION, max_tokens=1).activations("vision.out")
    exact = result.activations("vision.out")
    assert 0 < (ours - exact).norm() / exact.norm() < 8 * torch.finfo(getattr(torch, dtype)).eps


@pytest.mark.parametrize("device", ["cuda", "meta"])
def test_the_tower_stays_on_a_fake_card_and_reads_nothing_back(llm, device):
    family, card = llm._runtime.family, torch.device(device, 0 if device == "cuda" else None)
    visual, tower = family.fit_image(PICTURE, MediaOptions()), family.build_tower()
    ops = select_ops(torch.device("cuda", 0), torch.bfloat16, self_check=False)
    fake = FakeTensorMode(allow_non_fake_inputs=True) if device == "cuda" else nullcontext()
    with fake, recorded_launches() as launches, torch.no_grad():
        allocate(tower, card, torch.bfloat16, torch.bfloat16)
        features = tower.encode(visual, ops, torch.bfloat16)
    assert launches and (features.device, features.dtype) == (card, torch.bfloat16)
    assert features.shape == (visual.num_tokens, family.spec.width * (1 + family.spec.deepstack))


_ANSWER = """
import json, sys
from tests.support.cases import texture
from workbench import LLM
for folder, settings in json.loads(sys.argv[1]):
    answers = []
    for kernels in "triton", "reference":
        with LLM(folder, device="cpu", dtype="float32", kernels=kernels) as llm:
            assert f"paged_attention   {kernels}" in llm.explain()
            out = llm.ask(texture(140, 56), "Hi", system="", max_tokens=2, **settings).outputs[0]
            answers.append([out.token_ids, out.cumulative_logprob])
    print(json.dumps(answers))
"""


def test_the_triton_kernels_agree_with_the_reference_ops_in_the_interpreter(folder_of, tmp_path):
    """One process for all, and small pictures: the interpreter is slow to start and to run."""
    runs = [
        (folder_of("qwen2_vl"), {}),
        (folder_of("qwen2_5_vl"), {}),
        (folder_of("qwen3_vl"), {"min_pixels": 0}),
        (folder_of("qwen3_5"), {"min_pixels": 0}),
        (BUILDERS["qwen"](tmp_path, image_size=56, seq_length=128), {}),
        (folder_of("idefics3"), {"do_image_splitting": False}),
    ]
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _ANSWER, json.dumps(runs, default=str)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    for (name, _), line in zip(runs, done.stdout.splitlines(), strict=True):
        (ids, logprob), (expected_ids, expected) = json.loads(line)
        assert (ids, logprob) == (expected_ids, pytest.approx(expected, abs=1e-4)), name
