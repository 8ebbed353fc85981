"""The ways in which vLLM, OpenAI's client and the Qwen makers write an input."""

import base64
import io
import threading

import numpy as np
import pytest

from tests.support.agreement import GREEDY
from tests.support.cases import texture, user
from workbench import InputError
from workbench.media import parse_part
from workbench.processor_kwargs import from_media_io_kwargs, from_processor_kwargs
from workbench.runtime.parsing import from_messages, from_raw

SIZE = {"shortest_edge": 3136, "longest_edge": 12544}
FRAMES = np.zeros((40, 56, 56, 3), np.uint8)
METADATA = {"fps": 10, "frames_indices": list(range(40)), "total_num_frames": 40}


@pytest.mark.parametrize(
    ("given", "ours"),
    [
        ({"do_sample_frames": False, "fps": [2.0, 2.0]}, {"fps": 2.0}),
        ({"do_sample_frames": True, "fps": []}, {}),
        ({"size": SIZE}, {"min_pixels": 3136, "max_pixels": 12544}),
        ({"size": SIZE, "max_pixels": 9000}, {"min_pixels": 3136, "max_pixels": 9000}),
        ({"videos_kwargs": {"num_frames": 4}, "do_resize": True}, {"nframes": 4}),
    ],
)
def test_processor_spellings(given, ours):
    assert from_processor_kwargs(given) == ours


@pytest.mark.parametrize(
    ("video", "ours"),
    [
        ({"num_frames": 4}, {"nframes": 4}),
        ({"num_frames": -1, "fps": 1}, {"fps": 1}),
        ({"num_frames": 8, "fps": 1}, {"fps": 1, "max_frames": 8}),
    ],
)
def test_media_io_spellings(video, ours):
    assert from_media_io_kwargs({"video": video}) == ours


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"mm_processor_kwargs": {"size": {"longest_edge": 1024}}}, r"Give max_pixels.*1024\*1024"),
        ({"mm_processor_kwargs": {"size": {"height": 9, "width": 9}}}, "give resized_height"),
        ({"mm_processor_kwargs": {"do_resize": False}}, "do_resize=False is not supported"),
        ({"mm_processor_kwargs": {"num_frames": [2, 4]}}, "differs between videos"),
        ({"mm_processor_kwargs": {"images_kwargs": {"size": SIZE}}}, "on its message part"),
        ({"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}, "laid over white"),
        ({"multi_modal_data": {"image": [None]}, "multi_modal_uuids": {"image": ["a"]}}, "uuid cannot"),
        ({"multi_modal_data": {"video": [None]}}, "uuid cannot"),
        ({"multi_modal_data": {"image": {"image_embeds": FRAMES}}}, "give the image itself"),
        ({"multi_modal_data": {"audio": FRAMES}}, "transcript"),
        (
            {"multi_modal_data": {"video": FRAMES}, "mm_processor_kwargs": {"do_sample_frames": True}},
            "metadata",
        ),
        ({"prompt_embeds": FRAMES}, "prompt_embeds is not supported"),
    ],
)
def test_a_raw_prompt_s_refusals_say_what_to_use(extra, message):
    with pytest.raises(InputError, match=message):
        from_raw({"prompt": "a", **extra})


def test_size_and_cache_hints_in_a_raw_prompt(qwen):
    prompt = {"prompt": "<|image_pad|>", "multi_modal_data": {"image": texture(224, 224)}}
    hints = {"multi_modal_uuids": {"image": ["a"]}, "cache_salt": "b", "mm_processor_kwargs": {"size": SIZE}}
    [result] = qwen.generate(prompt | hints, GREEDY)
    assert len(result.prompt_token_ids) == 12544 // 28**2


@pytest.mark.parametrize(
    ("extra", "frames"),
    [
        ({"mm_processor_kwargs": {"do_sample_frames": False}}, 40),
        ({"mm_processor_kwargs": {"do_sample_frames": True}}, 8),
        ({"mm_processor_kwargs": {"do_sample_frames": True, "fps": [3.0]}}, 12),
        ({"media_io_kwargs": {"video": {"num_frames": 6}}}, 6),
    ],
)
def test_four_seconds_of_decoded_frames_are_sampled_on_request(qwen, extra, frames):
    prompt = {"prompt": "<|video_pad|>", "multi_modal_data": {"video": (FRAMES, METADATA)}}
    [span] = qwen._runtime.prompts.build(from_raw(prompt | extra)).spans
    assert len(span.visual.pixels) == frames


def test_what_clients_add_to_messages_changes_nothing():
    plain = [
        {"role": "system", "content": "a"},
        user("b"),
        {"role": "assistant", "content": "c", "reasoning": "r"},
        {"role": "assistant", "content": "no"},
        {"role": "tool", "content": "d"},
        user("e"),
    ]
    sent = [
        {"role": "developer", "content": [{"type": "text", "text": "a", "cache_control": {"type": "x"}}]},
        {"role": "user", "name": "n", "content": [{"type": "input_text", "text": "b"}]},
        {"role": "assistant", "content": "c", "reasoning_content": "r", "tool_calls": [], "audio": None},
        {"role": "assistant", "content": None, "refusal": "no"},
        {"role": "tool", "content": "d", "tool_call_id": "1"},
        {"role": "user", "content": "e", "id": "2"},
    ]
    assert from_messages(sent) == from_messages(plain)


@pytest.mark.parametrize("key", ["tool_calls", "images", "reasoning_content"])
def test_a_message_key_that_the_model_should_see_is_refused(key):
    with pytest.raises(InputError, match=f"'{key}'.*not supported.*content"):
        from_messages([user("a"), {"role": "assistant", "content": "b", key: ["c"]}])


def test_raw_fps_times_the_frames_that_the_server_fetched(qwen):
    pytest.importorskip("fastapi")
    from workbench.server.fetching import Fetcher
    from workbench.server.settings import Settings

    texture(56, 56).save(png := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    kind, source, _ = parse_part({"video": [url] * 3, "raw_fps": 30})
    fetched = Fetcher(Settings(), threading.Event()).fetch(kind, source)
    [span] = qwen._runtime.prompts.build(from_messages([user({"video": fetched})])).spans
    assert (span.visual.timestamps, span.visual.fps) == ((0, 1 / 30, 2 / 30, 3 / 30), 2)
