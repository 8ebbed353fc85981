"""What only Qwen2.5-VL or Qwen3-VL does. The cases that they share with Qwen2-VL are in the parity file."""

import numpy as np
import pytest
import torch
from transformers import vision_utils

from tests.support.agreement import GREEDY, STEPS, assert_agrees
from tests.support.cases import moving_texture, one_picture, texture, user, video_part
from tests.support.checkpoints import build_qwen2_5_vl, build_qwen3_vl
from tests.support.oracle import Oracle
from workbench import LLM, Video
from workbench.media import MediaOptions


def oracle_of(llm):
    return Oracle(llm._runtime.family.checkpoint.folder)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_the_same_frames_at_1_and_30_fps_are_different_requests(tiny_llm, name):
    llm, frames, answers = tiny_llm(name), moving_texture(200, 130, 8), []
    oracle = oracle_of(llm)
    for fps in 1, 30, 1:
        clip = {
            "type": "video",
            "video": frames,
            "sample_fps": fps,
            "resized_height": 120,
            "resized_width": 180,
        }
        messages = [user(clip, "How fast?")]
        [result] = llm.chat(messages, GREEDY)
        assert_agrees(result, oracle.generate(messages, STEPS))
        answers.append(result)
    assert answers[0].outputs[0].cumulative_logprob != answers[1].outputs[0].cumulative_logprob
    assert (
        answers[1].num_cached_tokens <= answers[1]._run.prompt.spans[0].start < answers[2].num_cached_tokens
    )


@pytest.mark.parametrize("fps", [0.3, 1, 2, 2.4, 20 / 3, 29.97, 30, 40 / 3, 60])
def test_time_positions_are_floored_as_transformers_floors_them(tiny_llm, fps):
    family = tiny_llm("qwen2_5_vl")._runtime.family
    video = Video(np.zeros((400, 56, 56, 3), np.uint8), fps=fps)
    times = family.expand(family.fit_video(video, MediaOptions(), 10**4, presized=True)).positions[0, ::4]
    assert times.tolist() == (torch.arange(200) * (2 * torch.tensor(2 / fps))).long().tolist()


def test_timestamps_are_the_frames_own(tiny_llm):
    video = Video(moving_texture(64, 64, 6), timestamps=[0, 0.2, 5, 6, 61.5, 62.7])
    prompt = tiny_llm("qwen3_vl").ask(video, "When?", max_pixels=4096, max_tokens=1).prompt
    pair = f"<|vision_start|>{'<|video_pad|>' * 4}<|vision_end|>"
    assert f"user\n<0.1 seconds>{pair}<5.5 seconds>{pair}<62.1 seconds>{pair}When?" in prompt


def test_a_videos_defaults_leave_room_for_its_timestamps(tmp_path):
    clip = video_part(tmp_path, 64, 64, 100, 2)
    with LLM(build_qwen3_vl(tmp_path / "model"), max_model_len=600) as llm:
        result = llm.ask(clip, "What moves?", max_tokens=60, ignore_eos=True, min_pixels=4096)
    assert len(result.tokens) == 60
    assert result.settings["nframes"] > 20


def test_taps_in_windowed_blocks_are_in_the_pictures_order(tiny_llm, tmp_path):
    llm, messages = tiny_llm("qwen2_5_vl"), one_picture(tmp_path)
    oracle, seen = oracle_of(llm), []
    batch, tower = oracle.inputs(messages), oracle.model.model.visual
    tower.blocks[0].register_forward_hook(lambda *args: seen.append(args[2]))
    with torch.inference_mode():
        tower(batch["pixel_values"], batch["image_grid_thw"])
    order, _ = vision_utils.get_vision_window_index(batch["image_grid_thw"], 2, 112, 14)
    expected = seen[0].unflatten(0, (-1, 4))[order.argsort()].flatten(0, 1)
    [result] = llm.chat(messages, GREEDY)
    torch.testing.assert_close(result.activations("vision.block", 0), expected, atol=1e-4, rtol=1e-4)

    windows = llm._runtime.family.build_tower().patch_cells(14, 22) // 8
    same_window = torch.from_numpy((windows[:, None] == windows).all(-1))
    windowed, full = (result.activations("vision.pattern", layer).sum(1) > 0 for layer in (0, 1))
    assert torch.equal(windowed, same_window)
    assert full.all()


def test_qwen3s_small_pictures_grow_to_its_own_minimum(tiny_llm):
    assert tiny_llm("qwen3_vl").plan(texture(40, 40)).media[0].tokens == 64


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (build_qwen2_5_vl, {"layout": "current"}),
        (build_qwen2_5_vl, {"tied": False}),
        (build_qwen3_vl, {"tied": False}),
    ],
)
def test_other_layouts_and_what_transformers_saves_today(tmp_path, build, options):
    folder, messages = build(tmp_path / "model", **options), one_picture(tmp_path)
    oracle = Oracle(folder)
    oracle.model.save_pretrained(tmp_path / "saved")
    oracle.processor.save_pretrained(tmp_path / "saved")
    reference = oracle.generate(messages, STEPS)
    for model in folder, tmp_path / "saved":
        with LLM(model, device="cpu") as llm:
            assert_agrees(llm.chat(messages, GREEDY)[0], reference)
