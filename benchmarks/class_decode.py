"""Decode a batch of eight on SmolVLM: transformers' class inside our engine, against its own `generate`.

    python benchmarks/class_decode.py [--rounds 3] [--steps 24] [--cpu-time]

Both sides hold float32 weights and compute in float32, and take turns. A step's time is that of a long
answer, less that of one token. It also checks that our own family gives the same tokens.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import transformers
from PIL import Image

import workbench as wb

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SUBJECTS = ("cat", "eyes", "fur", "ears", "nose", "colours", "light", "background")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    picture = Image.open(wb.samples.photo("chelsea")).convert("RGB")
    parts = (
        [{"type": "image", "image": picture}, {"type": "text", "text": f"Describe the {s}."}]
        for s in SUBJECTS
    )
    chats = [[{"role": "user", "content": content}] for content in parts]
    settings = {"device": "cpu", "dtype": "float32", "mm_processor_kwargs": {"do_image_splitting": False}}

    def answers(llm: wb.LLM, steps: int) -> list[list[int]]:
        params = wb.SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True)
        return [result.outputs[0].token_ids for result in llm.chat(chats, params, use_tqdm=False)]

    with wb.LLM(MODEL, model_impl="native", **settings) as native:
        expected = answers(native, args.steps + 1)
    llm = wb.LLM(MODEL, model_impl="transformers", **settings)
    print("The same tokens by both routes:", answers(llm, args.steps + 1) == expected)

    processor = transformers.AutoProcessor.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    texts = processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    inputs = processor(
        text=texts, images=[[picture]] * 8, do_image_splitting=False, padding=True, return_tensors="pt"
    )
    # The picture is encoded once. Eight passes of the tower would only add noise to the difference.
    with torch.no_grad():
        ids, embed = inputs["input_ids"], model.get_input_embeddings()
        features = torch.cat(list(model.model.get_image_features(inputs["pixel_values"][:1]).pooler_output))
        embeddings = embed(ids).index_put(
            (ids == model.config.image_token_id,), features.flatten(0, -2).repeat(8, 1)
        )

    def ours() -> float:
        return (timed(lambda: answers(llm, args.steps + 1)) - timed(lambda: answers(llm, 1))) / args.steps

    def theirs() -> float:
        marks: list[float] = []
        model.generate(
            inputs_embeds=embeddings,
            attention_mask=inputs["attention_mask"],
            max_new_tokens=args.steps + 1,
            do_sample=False,
            eos_token_id=None,
            logits_processor=[lambda _, scores: marks.append(clock()) or scores],
        )
        return (marks[-1] - marks[0]) / args.steps

    def timed(call: Callable[[], object]) -> float:
        began = clock()
        call()
        return clock() - began

    a, b = map(statistics.median, zip(*((ours(), theirs()) for _ in range(args.rounds))))
    print(f"A step: {a * 1e3:.0f} ms in the engine, {b * 1e3:.0f} ms in generate: {b / a:.2f} times as fast")


if __name__ == "__main__":
    main()
