"""The workbench on transformers' classes, and what it refuses there."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from openai import OpenAI

import workbench as wb
from tests.support.agreement import GREEDY
from tests.support.cases import moving_texture, texture
from workbench.models.transformers.traits import TRAITS, Traits

PICTURE, QUESTION = texture(200, 120), "What is in the picture?"
SHORT = {"max_tokens": 3, "ignore_eos": True, "logprobs": 0}


def logprobs(result):
    return [row[token].logprob for row, token in zip(result.outputs[0].logprobs, result.outputs[0].token_ids)]


@pytest.mark.parametrize("name", ["llava_next", "gemma3", "paligemma"])
def test_the_tools_work(load, name):
    llm = load(name).llm
    r = llm.ask(PICTURE, QUESTION, **SHORT)
    messages = [
        {"role": "user", "content": [{"type": "image", "image": PICTURE}, {"type": "text", "text": QUESTION}]}
    ]
    assert "".join(llm.stream(messages, wb.SamplingParams(temperature=0, **SHORT))) == r.text
    assert r.attention().draw().width >= PICTURE.width <= r.lens(1, "picture").draw().width
    assert r.attention(QUESTION[:4], of="prompt").image_share > 0
    assert r.lens(-1).top_ids[0, -3:, 0].tolist() == r.outputs[0].token_ids
    assert wb.diff(r, r.but(wb.ablate(0, 1))).first_layer == "decoder layer 1"
    assert logprobs(r.but(wb.knockout((0, 0, 100, 60)))) != logprobs(r)
    assert logprobs(r.but(wb.occlude((0, 0, 100, 60)))) != logprobs(r)
    # No edit has reached the cache, and expanded ids are read as they are.
    given = {"prompt_token_ids": r.prompt_token_ids, "multi_modal_data": {"image": PICTURE}}
    [again] = llm.generate(given, wb.SamplingParams(temperature=0, **SHORT))
    assert logprobs(again) == pytest.approx(logprobs(r), abs=1e-4)
    assert "Served by transformers' " in llm.explain() and "plain PyTorch" in llm.explain()


def test_sweeps_and_the_server_give_the_same_answers(load):
    llm = load("llava").llm
    expected = [llm.ask(PICTURE, question, max_tokens=3).text for question in (QUESTION, "red")]
    assert llm.sweep(PICTURE, [QUESTION, "red"], max_tokens=3).df["text"].tolist() == expected
    with wb.serve(llm) as server, OpenAI(base_url=server.base_url, api_key="none") as client:
        messages = [{"role": "user", "content": "red"}]
        reply = client.chat.completions.create(
            model=server.model, messages=messages, temperature=0, max_tokens=3
        )
    assert reply.choices[0].message.content == llm.ask(None, "red", max_tokens=3).text


@pytest.mark.parametrize("name", ["llava", "gemma3"])
def test_the_residual_is_the_sum_of_its_parts_and_can_be_edited(load, name):
    r = load(name).llm.ask(PICTURE, QUESTION, **SHORT)
    before, (attn, mid, mlp, post) = (
        r.activations("resid_post", 0),
        (r.activations(site, 1) for site in ("attn_out", "resid_mid", "mlp_out", "resid_post")),
    )
    torch.testing.assert_close(before + attn, mid)
    torch.testing.assert_close(mid + mlp, post)
    vector = torch.linspace(-1, 1, 64)
    at_output, at_sum = (r.but(wb.steer(site, vector, 1)) for site in ("attn_out", "resid_mid"))
    assert logprobs(at_output) == pytest.approx(logprobs(at_sum), abs=1e-4)
    assert logprobs(at_output) != pytest.approx(logprobs(r), abs=1e-3)


def test_an_edit_late_in_a_picture_reaches_its_earlier_tokens_but_not_the_cache(load):
    llm = load("gemma3").llm
    r = llm.ask(PICTURE, QUESTION, **SHORT)
    *earlier, last = r.layout.tokens((0, 0, 200, 120))
    clean = r.activations("resid_post", 1, tokens=earlier[:1])
    llm.reset_prefix_cache()
    edited = r.but(wb.steer("embed", torch.linspace(-9, 9, 64), tokens=[last]))
    assert not torch.allclose(edited.activations("resid_post", 1, tokens=earlier[:1]), clean, atol=1e-3)
    assert logprobs(llm.ask(PICTURE, QUESTION, **SHORT)) == pytest.approx(logprobs(r), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        (
            "paligemma",
            "<loc0256><loc0128><loc0768><loc0512> cup ; <loc0000><loc0000><loc0512><loc0512><seg004> mat",
        ),
        (
            "gemma3",
            '[{"box_2d": [250, 125, 750, 500], "label": "cup"}, '
            '{"box_2d": [0, 0, 500, 500], "label": "mat"}]',
        ),
        (
            "internvl",
            "<ref>cup</ref><box>[[125, 250, 500, 750]]</box><ref>mat</ref><box>[[0, 0, 500, 500]]</box>",
        ),
    ],
)
def test_published_box_formats_are_read(load, name, answer):
    run = load(name).llm.ask(PICTURE, QUESTION, max_tokens=1)._run
    family = run.runtime.family
    text = family.tokenizer.decode(family.tokenizer.encode(answer))
    regions, warning = family.parse_boxes(text, run.prompt.spans[0].visual)
    assert [(box.label, box.xyxy) for box in regions] == [
        ("cup", (25, 30, 100, 90)),
        ("mat", (0, 0, 100, 60)),
    ]
    assert warning is None


@pytest.mark.parametrize(
    ("name", "prompt"), [("llava", "USER: <image>\nthe  red 猫"), ("paligemma", "<image>detect red")]
)
def test_a_raw_prompt_gets_the_tokens_that_the_processor_adds(load, name, prompt):
    served = load(name)
    [result] = served.llm.generate({"prompt": prompt, "multi_modal_data": {"image": PICTURE}}, GREEDY)
    assert result.prompt_token_ids == served.processor(text=prompt, images=PICTURE)["input_ids"][0]


def test_what_a_model_cannot_offer_is_refused_by_name(load):
    llm = load("llava").llm
    r = llm.ask(PICTURE, QUESTION, max_tokens=1)
    refused = {
        "no site 'vision.block'": lambda: r.activations("vision.block"),
        "no site 'vision.pattern'": lambda: r.patch_attention((100, 60)),
        "Video is not supported": lambda: llm.ask([list(moving_texture(32, 32, 4))], QUESTION),
        "no box format": lambda: llm.ground(PICTURE, "cup"),
        "no chat format": lambda: load("paligemma").llm.ask(PICTURE, QUESTION, system="Be brief."),
        "model_impl='native'": lambda: wb.LLM(load("llava").folder, model_impl="native"),
        "one device": lambda: wb.LLM(load("llava").folder, tensor_parallel_size=2),
    }
    for message, call in refused.items():
        with pytest.raises(wb.InputError, match=message):
            call()


def test_a_class_with_no_known_grid_answers_and_refuses_maps(load, monkeypatch):
    folder = load("llava").folder
    monkeypatch.setitem(TRAITS, "llava", Traits())
    with wb.LLM(folder) as llm:
        r = llm.ask(PICTURE, QUESTION, **SHORT)
        assert r.text == load("llava").llm.ask(PICTURE, QUESTION, **SHORT).text
        assert r.but(wb.occlude((0, 0, 50, 50))).control.text
        with pytest.raises(wb.InputError, match="no known token grid"):
            r.attention()


def test_the_check_at_load_refuses_a_mask_that_we_would_ignore(load, monkeypatch):
    folder = load("gemma3").folder
    monkeypatch.setitem(TRAITS, "gemma3", Traits())
    with pytest.raises(wb.InputError, match="layer 0 has an attention mask that we do not know"):
        wb.LLM(folder)


def test_the_check_at_load_refuses_tokens_that_meet_outside_attention(load, monkeypatch):
    folder, block = load("llava").folder, transformers.models.llama.modeling_llama.LlamaMLP
    forward = block.forward
    monkeypatch.setattr(block, "forward", lambda self, x: forward(self, x + x.roll(1, 1)))
    with pytest.raises(wb.InputError, match="away from those of its own pass"):
        wb.LLM(folder)


def test_no_code_from_the_checkpoint_is_run(load, tmp_path):
    folder = shutil.copytree(load("llava").folder, tmp_path / "model")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = ("AutoConfig", "AutoModelForImageTextToText", "AutoProcessor", "AutoImageProcessor")
    for file in folder / "config.json", folder / "processor_config.json":
        file.write_text(
            json.dumps(json.loads(file.read_text()) | {"auto_map": dict.fromkeys(classes, "custom.X")})
        )
    with wb.LLM(folder, trust_remote_code=True) as llm:
        assert llm.ask(PICTURE, QUESTION, max_tokens=1).verify().ok
    assert not (tmp_path / "ran").exists()


def test_a_lora_agrees_with_peft(load, tmp_path):
    served = load("llava")
    base = transformers.AutoModelForImageTextToText.from_pretrained(served.folder)
    torch.manual_seed(0)
    tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = tuned(**served.inputs([PICTURE], QUESTION)).logits[0, -1].log_softmax(-1).max()
    with wb.LLM(served.folder, adapter=tmp_path) as llm:
        assert logprobs(llm.ask(PICTURE, QUESTION, **SHORT))[0] == pytest.approx(float(expected), abs=1e-4)
    assert logprobs(served.llm.ask(PICTURE, QUESTION, **SHORT))[0] != pytest.approx(float(expected), abs=1e-3)


def test_the_shapes_model_answers_alike_by_both_routes():
    picture, results = wb.samples.photo("shapes_red"), []
    for route in "native", "transformers":
        with wb.LLM("shapes", model_impl=route) as llm:
            results.append(llm.ask(picture, "Find the red circle.", logprobs=0))
            results.append(results[-1].attention(method="raw").grid)
    ours, our_map, theirs, their_map = results
    assert (theirs.prompt_token_ids, theirs.text) == (ours.prompt_token_ids, ours.text)
    assert [box.xyxy for box in theirs.boxes] == [box.xyxy for box in ours.boxes]
    torch.testing.assert_close(their_map, our_map, atol=2e-3, rtol=0)


def test_a_model_with_no_chat_template_gives_its_tokenizer(load):
    served = load("paligemma")
    assert served.llm.get_tokenizer().encode("the red") == served.processor.tokenizer.encode("the red")
