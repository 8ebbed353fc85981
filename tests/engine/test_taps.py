"""The tap sites, against forward hooks on transformers' modules."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.agreement import GREEDY
from tests.support.cases import one_picture
from workbench import LLM
from workbench.taps import Capture, Edit


@pytest.fixture(scope="module")
def asked(qwen_folder, tmp_path_factory):
    messages = one_picture(tmp_path_factory.mktemp("taps"))
    with LLM(qwen_folder, max_num_batched_tokens=37) as llm:
        yield llm, messages, llm.chat(messages, GREEDY)[0]._run


def test_captures_equal_transformers_activations(asked, qwen_oracle):
    llm, messages, run = asked
    model = qwen_oracle.model.model
    layer = model.language_model.layers[1]
    modules = {
        "vision.block": model.visual.blocks[1],
        "attn_out": layer.self_attn.o_proj,
        "mlp_out": layer.mlp,
        "resid_post": layer,
    }
    seen = {}
    hooks = [m.register_forward_hook(lambda _, __, y, s=s: seen.update({s: y})) for s, m in modules.items()]
    with torch.no_grad():
        qwen_oracle.model(**qwen_oracle.inputs(messages))
    for hook in hooks:
        hook.remove()
    captures = [Capture(site=site, layers=frozenset({1})) for site in modules]
    [done] = llm._runtime.engine.run([run.replay(captures, answer=[])])
    for capture in captures:
        torch.testing.assert_close(
            done.recordings[capture].values[1], seen[capture.site].squeeze(0), atol=1e-3, rtol=0
        )


def test_a_capture_changes_nothing_and_covers_the_last_token(asked):
    llm, _, run = asked
    capture = Capture(site="resid_mid")
    [done] = llm._runtime.engine.run(replace(run, taps=(capture,)).requests())
    assert done.token_ids == run.answer_ids
    assert done.recordings[capture].tokens.tolist() == list(range(len(run.prompt) + len(run.answer_ids)))


@pytest.mark.parametrize("site", ["vision.block", "embed", "k", "resid_post"])
def test_an_edit_takes_effect_and_stays_out_of_the_caches(asked, site):
    llm, messages, run = asked
    llm.reset_prefix_cache()
    edit = Edit(site=site, tokens=np.arange(20, 90), function=lambda x, *_: -x)
    [edited] = llm._runtime.engine.run(replace(run, taps=(edit,)).requests())
    before = run.completions[0].tokens[0].logprob
    assert abs(edited.tokens[0].logprob - before) > 1e-3
    assert llm.chat(messages, GREEDY)[0]._run.completions[0].tokens[0].logprob == pytest.approx(
        before, abs=1e-5
    )
