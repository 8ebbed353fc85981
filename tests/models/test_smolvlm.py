"""SmolVLM2 against transformers, whose processor opens, samples and resizes the video by itself."""

import pytest
from num2words import num2words
from transformers.video_utils import load_video

from tests.support import checkpoints
from tests.support.agreement import GREEDY, STEPS, assert_agrees
from tests.support.cases import picture_part, user, video_part
from tests.support.oracle import Oracle
from workbench import LLM
from workbench.models.smolvlm.numbers import in_words


class VideoOracle(Oracle):
    def inputs(self, messages):
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        path, choose = messages[0]["content"][0]["video"], self.processor.video_processor.sample_frames
        frames, metadata = load_video(str(path), backend="pyav", sample_indices_fn=choose)
        return self.processor(text=[text], videos=[frames], video_metadata=[metadata], return_tensors="pt")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.build_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, device="cpu") as loaded:
        yield loaded


def test_a_picture_agrees_with_transformers(llm, folder, tmp_path):
    messages = [user(picture_part(tmp_path, 150, 90), "What is this?")]
    assert_agrees(llm.chat(messages, GREEDY)[0], Oracle(folder).generate(messages, STEPS))


# An odd count of frames, a single frame, and a video so long that it loses its first and last second.
@pytest.mark.parametrize(("seconds", "rate", "frames"), [(3, 10, 3), (1, 4, 1), (70, 2, 6)])
def test_a_clip_agrees_with_transformers(llm, folder, tmp_path, seconds, rate, frames):
    messages = [user(video_part(tmp_path, 96, 64, seconds, rate), "What moves?")]
    [result] = llm.chat(messages, GREEDY)
    assert_agrees(result, VideoOracle(folder).generate(messages, STEPS))
    assert result.attention(0).grid.shape == (frames, 4, 4)


def test_verify_reads_a_clip_between_texts_and_pictures(llm, tmp_path):
    clip = video_part(tmp_path, 96, 64, 4, 5, nframes=3, video_start=1)
    [result] = llm.chat([user("See.", clip, "\nAnd", picture_part(tmp_path, 40, 30), "?")], GREEDY)
    assert "three frames from a 0:00:03 [H:MM:SS] video.\n\nFrame from 00:01:" in result.prompt
    report = result.verify()
    assert report.ok and "the token ids" not in report.shared


def test_a_raw_prompt_marks_a_video_as_transformers_does(llm, tmp_path):
    clip = video_part(tmp_path, 64, 64, 2, 2)
    prompt = "<|im_start|>User: <video>What?<end_of_utterance>\nAssistant:"
    [raw] = llm.generate({"prompt": prompt, "multi_modal_data": {"video": clip["video"]}}, GREEDY)
    assert raw.prompt_token_ids == llm.chat([user(clip, "What?")], GREEDY)[0].prompt_token_ids


def test_the_default_frames_fit_the_context(folder, tmp_path):
    with LLM(folder, device="cpu", max_model_len=256) as small:
        assert 1 <= small.plan(video_part(tmp_path, 64, 64, 20, 2)["video"]).media[0].frames < 6


def test_counts_are_spelt_as_by_transformers():
    counts = [*range(1, 1300), 2000, 12_034, 100_100]
    assert [in_words(count) for count in counts] == [num2words(count) for count in counts]
