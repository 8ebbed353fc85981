"""The independent reference: transformers in float32, fed by qwen-vl-utils. It imports nothing of ours."""

from dataclasses import dataclass
from pathlib import Path

import torch
import transformers as hf
from packaging.version import Version
from transformers.image_utils import load_image


@dataclass(frozen=True)
class Reference:
    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: torch.Tensor  # float32 [steps, vocabulary]


class Oracle:
    def __init__(self, folder_or_hub_name):
        name = str(folder_or_hub_name)
        self.processor = hf.AutoProcessor.from_pretrained(name)
        # SDPA never builds the query-by-key matrix, so memory grows linearly with the prompt.
        self.model, report = hf.AutoModelForImageTextToText.from_pretrained(
            name, dtype=torch.float32, attn_implementation="sdpa", output_loading_info=True
        )
        # transformers fills a missing tensor with random numbers and carries on.
        assert not any(report.values()), report
        self.stop_token_ids = self.model.generation_config.eos_token_id
        # generate() takes whatever it is not told from here, the checkpoint's penalties included.
        self.model.generation_config = hf.GenerationConfig(pad_token_id=self.processor.tokenizer.pad_token_id)

    def inputs(self, messages, **processor_kwargs):
        """The processor's batch for one conversation.

        For Qwen, qwen-vl-utils alone resizes. So a pixel budget goes in the message's part.
        """
        text = self.processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        qwen = self.model.config.model_type.startswith("qwen")
        if qwen and (unused := processor_kwargs.keys() & {"min_pixels", "max_pixels", "size"}):
            raise TypeError(f"{sorted(unused)} would be ignored: set the budget in the message's part")
        media = self._qwen_media(messages) if qwen else self._pictures(messages)
        return self.processor(text=[text], return_tensors="pt", **media, **processor_kwargs)

    @torch.inference_mode()
    def generate(self, messages, max_tokens, *, stop_at_eos=False, **processor_kwargs):
        """Plain greedy decoding. With `stop_at_eos`, the stop token is the last of `token_ids`."""
        batch = self.inputs(messages, **processor_kwargs)
        output = self.model.generate(
            **batch,
            max_new_tokens=max_tokens,
            do_sample=False,
            eos_token_id=self.stop_token_ids if stop_at_eos else None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        prompt = batch["input_ids"][0].tolist()
        logprobs = torch.cat(output.logits).log_softmax(-1)
        return Reference(prompt, output.sequences[0, len(prompt) :].tolist(), logprobs)

    def with_limits(self, messages):
        """The messages with the checkpoint's pixel limits on each picture, for qwen-vl-utils has its own."""
        size = self.processor.image_processor.size

        def limited(part):
            if "image" not in part:
                return part
            high = part.get("max_pixels", max(size["longest_edge"], part.get("min_pixels", 0)))
            return {"min_pixels": min(size["shortest_edge"], high), "max_pixels": high} | part

        return [
            turn
            if isinstance(turn["content"], str)
            else turn | {"content": list(map(limited, turn["content"]))}
            for turn in messages
        ]

    def _qwen_media(self, messages):
        if all(isinstance(m["content"], str) or all("text" in p for p in m["content"]) for m in messages):
            return {}  # so that text needs no qwen-vl-utils
        from qwen_vl_utils import process_vision_info

        images, videos, sampling = process_vision_info(
            self.with_limits(messages),
            image_patch_size=self.processor.image_processor.patch_size,
            return_video_kwargs=True,
            return_video_metadata=True,
        )
        media = {"images": images, "do_resize": False}
        if videos:
            if Version(hf.__version__) < Version("5.27"):
                raise RuntimeError(
                    f"transformers {hf.__version__} may misplace text after a video: use 5.27 or later"
                )
            frames, metadata = zip(*videos)
            media |= {"videos": list(frames), "video_metadata": list(metadata), **sampling}
        return media

    @staticmethod
    def _pictures(messages):
        parts = [
            part for turn in messages if not isinstance(turn["content"], str) for part in turn["content"]
        ]
        sources = [part["image"] for part in parts if part["type"] == "image"]
        images = [load_image(str(source) if isinstance(source, Path) else source) for source in sources]
        return {"images": [images]} if images else {}
