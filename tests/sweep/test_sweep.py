import gc
import random
import warnings
import weakref
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image

import workbench as wb
from tests.support.agreement import stats
from tests.support.scenes import find_task
from workbench.inspect.tensors import capture_batch
from workbench.prompt import Visual
from workbench.samples import scenes, write_clip
from workbench.sweep import tasks

BUDGETS = [16 * 28 * 28, 64 * 28 * 28]


def test_each_cell_equals_its_request_run_alone(qwen, scene):
    path, prompts = scene[0], ["What is it?", "Say more."]
    sweep = qwen.sweep(path, prompts, temperature=[0, 0.9], max_pixels=BUDGETS, max_tokens=6, logprobs=2)
    grid = list(product(prompts, [0, 0.9], BUDGETS))
    assert list(sweep.df[["prompt", "temperature", "max_pixels"]].itertuples(index=False, name=None)) == grid
    for index, (prompt, temperature, budget) in enumerate(grid):
        cell, row = sweep[index], sweep.df.iloc[index]
        settings = {"temperature": temperature, "seed": row["seed"] if temperature else None}
        alone = qwen.ask(path, prompt, max_pixels=budget, max_tokens=6, logprobs=2, **settings)
        assert cell.outputs[0].token_ids == alone.outputs[0].token_ids
        assert (row["text"], cell.tokens, cell.settings) == (alone.text, alone.tokens, alone.settings)
        assert row["logprob"] == pytest.approx(alone.outputs[0].cumulative_logprob, abs=1e-4)
        assert list(cell.outputs[0].logprobs[0]) == list(alone.outputs[0].logprobs[0])
        assert row["prompt_tokens"] == len(alone.prompt_token_ids)
    assert sweep[0].text != sweep[2].text


def test_a_live_cell_is_a_result(shapes, scene):
    path, prompt, _ = scene
    cell = shapes.sweep(path, prompt, max_pixels=BUDGETS)[-1]
    alone = shapes.ask(path, prompt, max_pixels=BUDGETS[1])
    assert isinstance(cell, wb.Result)
    assert cell.boxes[0].xyxy == alone.boxes[0].xyxy
    assert cell.draw().tobytes() == alone.draw().tobytes()
    np.testing.assert_allclose(cell.attention(0).weights, alone.attention(0).weights, atol=1e-5)


def test_a_picture_is_decoded_once_and_encoded_once_per_budget(shapes, rows, monkeypatch):
    decoded, load = [], wb.load_image
    monkeypatch.setattr("workbench.media.load_image", lambda file: decoded.append(file) or load(file))
    shapes.reset_prefix_cache()
    before = stats(shapes).visuals_encoded
    files = sorted(rows.parent.glob("*.png"))
    shapes.sweep(files, ["a", "b"], seed=range(3), temperature=1, max_pixels=BUDGETS, max_tokens=2)
    assert (len(decoded), stats(shapes).visuals_encoded - before) == (4, 8)


def test_rows_that_share_a_picture_run_together_and_keep_their_places(shapes, rows, monkeypatch):
    decoded, load = [], wb.load_image
    monkeypatch.setattr("workbench.media.load_image", lambda file: decoded.append(file) or load(file))
    names = ["0.png", "1.png", "gone.png", "0.png", "1.png"]
    with pytest.warns(UserWarning, match="1 of 5 cells failed"):
        dataset = [{"image": name, "prompt": "a"} for name in names]
        sweep = shapes.sweep(dataset=dataset, media_root=rows.parent, max_tokens=1)
    assert len(decoded) == 2 and sweep.df["media"].tolist() == names


def test_the_first_answer_comes_before_the_later_cells_are_made(shapes, monkeypatch):
    def interrupt(cell):
        raise KeyboardInterrupt

    made, make = [], tasks._task
    monkeypatch.setattr(tasks, "_task", lambda index, *rest: made.append(index) or make(index, *rest))
    pictures = [find_task(seed, 56, 56)[0] for seed in range(30)]
    monkeypatch.setattr(capture_batch, "_BYTES_IN_FLIGHT", 1)
    with pytest.raises(KeyboardInterrupt):
        shapes.sweep(pictures, "a", max_tokens=1, expected="a", score=["exact_match", interrupt])
    assert 0 < len(made) < 15


def test_few_pictures_are_held_while_it_runs_and_none_after(shapes, monkeypatch):
    monkeypatch.setattr(capture_batch, "_BYTES_IN_FLIGHT", 1)
    alive, init = weakref.WeakSet(), Visual.__post_init__
    monkeypatch.setattr(Visual, "__post_init__", lambda self: (alive.add(self), init(self)))
    pictures = [find_task(seed, 56, 56)[0] for seed in range(30)]
    sweep = shapes.sweep(pictures, "a", max_tokens=1, score={"held": lambda _: len(alive)})
    assert 1 <= sweep.df["held"].max() <= 10
    assert sweep[0].draw().size == (56, 56)
    gc.collect()
    assert not alive


def test_nested_lists_are_one_request(shapes):
    first, second = (find_task(seed, 112, 112)[0] for seed in range(2))
    sweep = shapes.sweep([first, [first, second], None], "What color is the circle?", max_tokens=3)
    assert [len(cell.settings["media"]) for cell in sweep] == [1, 2, 0]
    assert sweep[1].text == shapes.ask([first, second], "What color is the circle?", max_tokens=3).text


def test_stop_lists_and_arrays_are_axes(shapes, scene):
    path, prompt, _ = scene
    sweep = shapes.sweep(path, prompt, stop=[",", ["(", ","]], max_pixels=np.array(BUDGETS[:1]))
    assert [cell.settings["stop"] for cell in sweep] == [[","], ["(", ","]]
    assert "(" in sweep[0].text and "(" not in sweep[1].text
    assert sweep.axes == {"stop": [",", ("(", ",")], "max_pixels": BUDGETS[:1]}


def test_frame_rates_of_a_video(shapes, tmp_path):
    path, _ = scenes.random_clip(random.Random(0), 16)
    clip = write_clip(tmp_path / "clip.mp4", [scenes.render([shape], 112, 112) for shape in path], 8)
    sweep = shapes.sweep(clip, "Which way does it move?", fps=[2, 4], max_pixels=112 * 112, max_tokens=3)
    assert list(sweep.df["frames"]) == [4, 8]
    alone = shapes.ask(clip, "Which way does it move?", fps=4, max_pixels=112 * 112, max_tokens=3)
    assert (sweep[1].text, sweep[1].settings) == (alone.text, alone.settings)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"seed": [1, 2]}, "seed changed nothing: decoding was greedy"),
        ({"temperature": [0.5, 1], "top_k": 1}, "temperature changed nothing"),
        ({"max_pixels": [3136, 10**6, 10**7]}, "max_pixels changed nothing between 1000000 and 10000000"),
    ],
)
def test_an_axis_that_changed_nothing_warns(shapes, axes, message):
    with pytest.warns(UserWarning, match=message):
        sweep = shapes.sweep(find_task(0, 112, 112)[0], "a", max_tokens=1, **axes)
    assert any(message in note for note in sweep.notes)


def test_axes_that_took_effect_somewhere_do_not_warn(shapes, scene):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sweep = shapes.sweep(scene[0], "a", max_pixels=BUDGETS, temperature=[0, 1], seed=[1, 2], max_tokens=1)
    assert len(sweep) == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temprature": [0, 1]}, "Did you mean 'temperature'"),
        ({"temperature": [0, -1]}, "temperature=-1"),
        ({"seed": []}, "seed lists 0 values"),
        ({"seed": {1, 2}}, "give a list"),
        ({"seed": range(2000), "top_k": range(2000)}, "4,000,000 cells"),
        ({"n": 3}, r"seed=range\(3\)"),
        ({"prompt": None}, "no prompt"),
        ({"prompt": ["a", 3]}, "must be text"),
        ({"media": ["nowhere.png"]}, "nowhere.png"),
        ({"dataset": "rows.csv"}, "Both media and dataset"),
        ({"executor": "dask"}, "Unknown executor"),
        ({"workers": 2}, "needs executor='ray'"),
        ({"score": "iou"}, "needs an expected box"),
        ({"score": lambda a, b: 0}, "function of one cell"),
        ({"capture": "resid_post"}, "wb.capture"),
    ],
)
def test_bad_arguments_cost_no_compute_and_leave_no_folder(shapes, scene, tmp_path, arguments, message):
    before = stats(shapes).tokens_computed
    with pytest.raises(wb.InputError, match=message):
        shapes.sweep(**{"media": scene[0], "prompt": "a", "out": tmp_path / "run"} | arguments)
    assert stats(shapes).tokens_computed == before and not (tmp_path / "run").exists()


def test_a_damaged_picture_fails_alone_or_raises_if_it_is_all(shapes, scene, tmp_path):
    cut = tmp_path / "cut.png"
    cut.write_bytes(scene[0].read_bytes()[:300])
    with pytest.warns(UserWarning, match="1 of 2 cells failed"):
        sweep = shapes.sweep([cut, scene[0]], scene[1], max_pixels=BUDGETS[0])
    assert "cut.png cannot be decoded" in sweep[0].error and sweep[1].boxes
    with pytest.raises(wb.InputError, match="cannot be decoded"):
        shapes.sweep(cut, ["a", "b"])


def test_a_cell_refuses_to_replay_on_a_changed_file(shapes, scene):
    sweep = shapes.sweep(scene[0], scene[1], max_pixels=BUDGETS[0])
    Image.new("RGB", (640, 480)).save(scene[0])
    assert sweep[0].boxes
    with pytest.raises(wb.InputError, match="has changed"):
        sweep[0].attention()


def test_captures_are_saved_and_equal_those_of_a_single_request(shapes, scene, tmp_path):
    path, prompt, _ = scene
    wanted = [wb.capture("resid_post", [0, 1], "picture", pool="mean"), wb.capture("mlp_act", 1, "answer")]
    shapes.sweep(path, prompt, max_pixels=BUDGETS, capture=wanted, out=tmp_path / "run")
    for cell, budget in zip(wb.load_run(tmp_path / "run"), BUDGETS, strict=True):
        alone = shapes.ask(path, prompt, max_pixels=budget, capture=wanted)
        torch.testing.assert_close(cell.captured, alone.captured, atol=1e-4, rtol=1e-4)
    next((tmp_path / "run" / "activations").iterdir()).unlink()
    again = shapes.sweep(path, prompt, max_pixels=BUDGETS, capture=wanted, out=tmp_path / "run")
    assert [sorted(cell.captured) for cell in again] == [["mlp_act", "resid_post"]] * 2


def test_runs_of_two_models_join(shapes, qwen, scene):
    first = shapes.sweep(scene[0], scene[1], max_pixels=BUDGETS, max_tokens=3)
    second = qwen.sweep(scene[0], scene[1], max_pixels=BUDGETS, max_tokens=4)
    both = first.join(second, names=["toy", "random"])
    assert both.axes == {"model": ["toy", "random"], "max_pixels": BUDGETS, "max_tokens": [3, 4]}
    assert list(both.df["text"]) == [cell.text for cell in (*first, *second)]
    assert both[3].settings["model"] == second[1].settings["model"]
    assert len(set(first.join(first).df["model"])) == 2


def test_the_benchmark_does_the_same_work_on_both_sides(idefics_folder):
    from workbench.bench.sweeping import time_sweep

    figures = time_sweep(str(idefics_folder), {"device": "cpu"}, new_tokens=3)
    assert (figures["cells"], figures["greedy_cells"], figures["greedy_cells_equal"]) == (24, 8, 8)
