"""The notebook API, on the trained shapes model."""

import gc
import json
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.agreement import stats
from tests.support.cases import user
from tests.support.oracle import Oracle
from tests.support.scenes import find_task
from workbench import LLM, EngineError, InputError, iou, samples
from workbench.cli import main
from workbench.samples import scenes


def test_boxes_reach_a_mean_iou_of_0_8_in_original_pixels(shapes):
    tasks = [find_task(seed, 1200, 900) for seed in range(40)]
    scores = [iou(shapes.ask(p, prompt).boxes[0], shape.xyxy(1200, 900)) for p, prompt, shape in tasks]
    print(f"mean IoU {np.mean(scores):.3f}")
    assert np.mean(scores) >= 0.8


@pytest.mark.parametrize("backend", ["pyav", "decord"])
def test_it_tells_which_way_a_shape_moves_in_an_mp4(shapes, tmp_path, backend):
    for seed in range(8):
        path, move = scenes.random_clip(random.Random(seed), 6)
        clip = samples.write_clip(tmp_path / "clip.mp4", [scenes.render([s], 320, 320) for s in path], 2)
        result = shapes.ask(clip, "Which way does it move?", backend=backend)
        assert result.text == move
    assert result.attention(move).grid.shape == (3, 8, 8)


def test_a_result_describes_itself(shapes):
    picture, prompt, shape = find_task(1)
    result = shapes.ask(picture, prompt, max_pixels=36 * 28 * 28, logprobs=0, skip_special_tokens=False)
    [box], output = result.boxes, result.outputs[0]
    assert box.label == shape.name
    assert "".join(result.tokens) == result.text + "<|im_end|>"
    first, last = result.tokens.index("<|box_start|>") + 1, result.tokens.index("<|box_end|>")
    inside = [output.logprobs[i][output.token_ids[i]].logprob for i in range(first, last)]
    assert box.logprob == pytest.approx(sum(inside), abs=1e-2)
    assert (result.settings["max_pixels"], result.settings["temperature"]) == (36 * 28 * 28, 0)
    assert {"prepare", "encode", "prefill", "decode", "total"} <= result.timings.keys()
    drawn = result.draw()
    changed = np.argwhere((np.array(drawn) != np.array(picture)).any(-1))
    assert drawn.size == picture.size
    assert changed[:, 0].max() == pytest.approx(box.xyxy[3], abs=6)


def test_attention_equals_transformers_eager_attention_and_encodes_nothing(shapes):
    picture, prompt, shape = find_task(2)
    result = shapes.ask(picture, prompt)
    oracle = Oracle(samples.shapes_model())
    oracle.model.set_attn_implementation("eager")
    batch = oracle.inputs([user({"type": "image", "image": picture, "max_pixels": 50176}, prompt)])
    steps = oracle.model.generate(
        **batch, max_new_tokens=4, output_attentions=True, return_dict_in_generate=True
    )
    encoded = stats(shapes).visuals_encoded
    for index, layers in enumerate(steps.attentions):
        expected = torch.stack([layer[0, :, -1] for layer in layers])
        torch.testing.assert_close(result.attention(index).weights, expected, atol=1e-4, rtol=0)
    assert stats(shapes).visuals_encoded == encoded

    looked = result.attention(shape.kind, layers=[0, -1], heads=1, method="raw")
    on_picture = looked.weights[..., : len(result.prompt_token_ids)][..., batch["mm_token_type_ids"][0] == 1]
    assert looked.weights.shape[:2] == (2, 1)
    torch.testing.assert_close(looked.grid, on_picture.mean((0, 1)).view(6, 9))
    assert looked.image_share == pytest.approx(float(looked.grid.sum()))
    assert looked.draw().size == picture.size
    with pytest.raises(InputError, match="'mug' is not in the answer"):
        result.attention("mug")


def test_plan_runs_nothing_and_tells_the_truth(shapes):
    picture, prompt, _ = find_task(3)
    before = stats(shapes).tokens_computed
    plan = shapes.plan(picture, prompt, max_pixels=16 * 28 * 28)
    assert stats(shapes).tokens_computed == before
    assert (plan.size, plan.grid, plan.tokens) == ((112, 84), (3, 4), 12)
    assert plan.prompt_tokens == len(shapes.ask(picture, prompt, max_pixels=16 * 28 * 28).prompt_token_ids)


def test_a_setting_without_effect_is_reported(shapes):
    with pytest.warns(UserWarning, match="fps: no effect on images"):
        shapes.ask(*find_task(3)[:2], fps=1)


def test_explain_names_a_back_end_for_each_op(shapes):
    assert "linear            cpu" in shapes.explain()


def test_html_keeps_text_as_text(shapes):
    page = shapes.ask(find_task(0)[0], "<script>alert(1)</script>", max_tokens=2)._repr_html_()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page


def test_a_large_photo_is_not_held_decoded_and_survives_its_file(shapes, tmp_path):
    picture, prompt, _ = find_task(0, 1603, 1201)
    picture.save(path := tmp_path / "photo.png")
    result = shapes.ask(path, prompt)
    path.unlink()
    assert [o for o in gc.get_objects() if type(o) is Image.Image and o.size == picture.size] == [picture]
    assert result.draw() == shapes.ask(picture, prompt).draw()
    assert result.but(max_pixels=16 * 28 * 28).boxes


def test_a_result_outlives_its_model():
    with LLM("shapes") as llm:
        result = llm.ask(*find_task(0)[:2])
    assert result.draw().size == (640, 480)
    with pytest.raises(EngineError, match="closed"):
        result.attention(0)


def test_the_command_line(tmp_path, capsys):
    picture, prompt, shape = find_task(4)
    picture.save(path := tmp_path / "scene.png")
    command = ["ask", str(path), prompt, "--model", "shapes", "--max-pixels", "36*28*28"]
    assert main([*command, "--json", "--out", str(tmp_path / "boxes.png")]) == 0
    assert iou(json.loads(capsys.readouterr().out)["boxes"][0]["xyxy"], shape.xyxy(640, 480)) > 0.7
    assert Image.open(tmp_path / "boxes.png").size == (640, 480)
    assert main([*command, "--out", str(tmp_path / "answer.html")]) == 0
    assert (tmp_path / "answer.html").read_text().count("<img") == 2
    assert main(["ask", "gone.png", prompt]) == 2
    assert capsys.readouterr().err.startswith("error: Cannot open 'gone.png'")


def test_importing_and_asking_for_help_load_no_torch():
    script = "import sys, workbench.cli as c\ntry: c.main(['--help'])\nfinally: print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.endswith(
        "False\n"
    )
