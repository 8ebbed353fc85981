"""Compare the trained SmolVLM2 and SmolVLM-500M with transformers. It downloads 2 GB.

transformers opens, samples and resizes the photo and the clip by itself.
"""

import tempfile
from pathlib import Path

import torch
import transformers
from PIL import Image
from transformers.video_utils import load_video

import workbench as wb

VIDEO_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
PARAMS = wb.SamplingParams(temperature=0, max_tokens=12, logprobs=5)


def compare(llm: wb.LLM, part: dict[str, str], question: str, **settings: bool) -> None:
    processor = transformers.AutoProcessor.from_pretrained(VIDEO_MODEL)
    model = transformers.AutoModelForImageTextToText.from_pretrained(VIDEO_MODEL, dtype=torch.float32)
    messages = [{"role": "user", "content": [part, {"type": "text", "text": question}]}]
    [result] = llm.chat(messages, PARAMS, use_tqdm=False, mm_processor_kwargs=settings)
    media: dict[str, object] = {"images": [[part.get("image")]], **settings}
    if part["type"] == "video":
        choose = processor.video_processor.sample_frames
        frames, metadata = load_video(part["video"], backend="pyav", sample_indices_fn=choose)
        media = {"videos": [frames], "video_metadata": [metadata]}
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    batch = processor(text=[text], return_tensors="pt", **media)
    theirs = model.generate(
        **batch, max_new_tokens=12, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    ours, logprobs = result.outputs[0], torch.cat(theirs.logits).log_softmax(-1)
    same = [*result.prompt_token_ids, *ours.token_ids] == theirs.sequences[0].tolist()
    errors = [abs(e.logprob - row[i]) for row, top in zip(logprobs, ours.logprobs) for i, e in top.items()]
    print(
        f"{part['type']}: {len(result.prompt_token_ids)} prompt tokens, same tokens: {same}, "
        f"largest logprob error {max(errors):.1e}, {result.text!r}",
        flush=True,
    )


def main() -> None:
    photo = str(wb.samples.photo("chelsea"))
    with wb.LLM(VIDEO_MODEL, device="cpu") as llm, tempfile.TemporaryDirectory() as folder:
        compare(llm, {"type": "image", "image": photo}, "What animal is this?", do_image_splitting=False)
        shots = [Image.open(wb.samples.photo(name)).resize((320, 240)) for name in ("chelsea", "rocket")]
        clip = wb.samples.write_clip(Path(folder, "clip.mp4"), [shots[0]] * 4 + [shots[1]] * 4, 4)
        compare(llm, {"type": "video", "video": str(clip)}, "Describe the video.")
    with wb.LLM(LARGER_MODEL, device="cpu") as llm:
        result = llm.ask(photo, "What animal is this?", max_tokens=12, do_image_splitting=False)
        print(repr(result.text), result.verify(), sep="\n")


if __name__ == "__main__":
    main()
