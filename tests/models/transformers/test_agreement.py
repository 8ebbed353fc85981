"""transformers' classes inside our engine, against the same classes by themselves."""

import pytest
import torch

from tests.support.agreement import GREEDY, STEPS, assert_agrees, logprob_error
from tests.support.cases import texture
from workbench import LLM

WIDE, TALL = texture(90, 50, seed=1), texture(70, 120, seed=2)
QUESTIONS = [
    ([WIDE], "What is in the picture? Añil 猫"),
    ([TALL], "\n the red circle"),
    ([WIDE], "What is in the picture? Say more."),
    ([TALL, WIDE], "What is red?"),
]


def chats(questions):
    def content(pictures, text):
        return [
            *({"type": "image", "image": picture} for picture in pictures),
            {"type": "text", "text": text},
        ]

    return [[{"role": "user", "content": content(*question)}] for question in questions]


def test_answers_agree_alone_batched_chunked_and_cached(served):
    references = [served.generate(*question, STEPS) for question in QUESTIONS]
    served.llm.reset_prefix_cache()
    alone = served.llm.chat(chats(QUESTIONS[:1]), GREEDY)
    batched, cached = (served.llm.chat(chats(QUESTIONS), GREEDY) for _ in range(2))
    with LLM(served.folder, max_num_batched_tokens=7) as small:
        chunked = small.chat(chats(QUESTIONS), GREEDY)
    for results in alone, batched, cached, chunked:
        for result, reference in zip(results, references):
            assert_agrees(result, reference)
    assert alone[0].num_cached_tokens == 0
    # Every key of PaliGemma's prompt depends on its last token, which always has to be computed.
    assert (cached[0].num_cached_tokens == 0) == (served.model.config.model_type == "paligemma")


def test_attention_rows_and_residuals_equal_the_eager_pass(served):
    [result] = served.llm.chat(chats(QUESTIONS[:1]), GREEDY)
    layers, residuals = served.model.get_decoder().layers, []
    hooks = [layer.register_forward_hook(lambda _, __, out: residuals.append(out[0])) for layer in layers]
    with torch.no_grad():
        theirs = served.model(**served.inputs(*QUESTIONS[0]), output_attentions=True).attentions
    for hook in hooks:
        hook.remove()
    length = len(result.prompt_token_ids)
    rows = torch.cat(theirs).transpose(1, 2)
    ours = result.activations("pattern", tokens="prompt")[..., :length]
    torch.testing.assert_close(ours, rows, atol=1e-5, rtol=0)
    ours = result.activations("resid_post", tokens="prompt")
    torch.testing.assert_close(ours, torch.stack(residuals), atol=2e-4, rtol=0)
    # One row from the middle of a picture, whose keys may lie after it or in the cache.
    middle = result.layout.tokens((45, 25, 45, 25))[0]
    ours = result.activations("pattern", tokens=[middle])[:, 0, :, :length]
    torch.testing.assert_close(ours, rows[:, middle], atol=1e-5, rtol=0)


def test_verify_passes(served):
    report = served.llm.ask(*QUESTIONS[3], max_tokens=3).verify()
    assert report.ok, report
    assert {"token ids", "embeddings", "decoder layer 1", "answer"} <= {stage.name for stage in report.stages}


@pytest.mark.parametrize("name", ["gemma3", "llava"])
def test_weights_in_bfloat16_stay_narrow_and_compute_in_float32(load, name, tmp_path):
    from tests.support import other_models

    folder = other_models.save(tmp_path, *other_models.MODELS[name](), dtype=torch.bfloat16)
    with LLM(folder) as llm:
        assert "bfloat16 weights, computing in float32" in llm.explain()
        assert llm.ask(*QUESTIONS[0], max_tokens=3).verify().ok


@pytest.mark.parametrize(("name", "dtype"), [("llava", "float16"), ("gemma3", "bfloat16")])
def test_half_precision_stays_near_transformers_in_float32(load, name, dtype):
    with LLM(load(name).folder, dtype=dtype) as llm:
        [result] = llm.chat(chats(QUESTIONS[:1]), GREEDY)
    assert logprob_error(result, load(name).generate(*QUESTIONS[0], STEPS)) < 0.1
