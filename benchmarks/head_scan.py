"""Patch each of SmolVLM's 270 heads: exactly, by the gradient's estimate, and with hooks on transformers.

Every side scores one logit difference, on one tile in float32. The loop of hooked passes is timed on a
sample of the heads, before and after the scan, and scaled up to all of them. Each of its passes runs the
vision tower, as a plain loop does. Run it from the repository root: python -m benchmarks.head_scan
"""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import fmean
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoProcessor

import workbench as wb

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What color is the circle? Answer with one word."
ANSWER, AGAINST = " Green", " Red"
POSITIONS = {"last": slice(-1, None), "prompt": slice(None)}


class HookedLoop:
    def __init__(self) -> None:
        self.processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=False)
        self.model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
        self.attentions = [layer.self_attn for layer in self.model.model.text_model.layers]
        self.donor: list[Tensor] = []
        hooks = [
            one.o_proj.register_forward_pre_hook(lambda _, args: self.donor.append(args[0]))
            for one in self.attentions
        ]
        self.difference(self.inputs("green"))
        for hook in hooks:
            hook.remove()
        self.red = self.inputs("red")

    def inputs(self, color: str) -> Any:
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
        text = self.processor.apply_chat_template([turn], add_generation_prompt=True)
        picture = wb.load_image(wb.samples.photo(f"shapes_{color}"))
        return self.processor(text=text, images=[picture], return_tensors="pt")

    @torch.no_grad()
    def difference(self, inputs: Any) -> float:
        [answer], [against] = self.processor.tokenizer([ANSWER, AGAINST], add_special_tokens=False).input_ids
        logits = self.model(**inputs, logits_to_keep=1, use_cache=False).logits[0, -1]
        return float(logits[answer] - logits[against])

    def patched(self, layer: int, head: int, where: str) -> float:
        attention = self.attentions[layer]
        part = 0, POSITIONS[where], slice(head * attention.head_dim, (head + 1) * attention.head_dim)

        def swap(_: Any, args: tuple[Tensor]) -> None:
            args[0][part] = self.donor[layer][part]

        with attention.o_proj.register_forward_pre_hook(swap):
            return self.difference(self.red)


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    began = perf_counter()
    return function(), perf_counter() - began


def compare(red: wb.Result, green: wb.Result, loop: HookedLoop, where: str, sample: int) -> None:
    def edit(layer: int, head: int) -> Any:
        return wb.patch(green, "head_out", layer=layer, heads=head, where=where)

    scan = partial(red.scan, edit, layers=range(30), heads=range(9), answer=ANSWER, against=AGAINST)
    estimate, estimate_seconds = timed(partial(scan, approximate=True))
    # The strongest heads, since agreement on a head with no effect would show nothing.
    heads = [divmod(index, 9) for index in estimate.effect.abs().flatten().topk(sample).indices.tolist()]
    hooked = [timed(partial(loop.patched, *head, where)) for head in heads[: sample // 2]]
    exact, seconds = timed(scan)
    hooked += [timed(partial(loop.patched, *head, where)) for head in heads[sample // 2 :]]
    loop_seconds = 270 * fmean(spent for _, spent in hooked)
    error = max(abs(value - float(exact.logprobs[head])) for head, (value, _) in zip(heads, hooked))
    correlation = np.corrcoef(exact.effect.flatten(), estimate.effect.flatten())[0, 1]
    print(f"where={where!r}")
    print(f"  hooked loop: {loop_seconds:.0f} s, scaled up from {sample} heads")
    print(f"  exact scan: {seconds:.1f} s, {loop_seconds / seconds:.1f}x as fast, within {error:.1e} nats")
    print(f"  approximate scan: {estimate_seconds:.1f} s, Pearson correlation {correlation:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--where", nargs="+", choices=POSITIONS, default=list(POSITIONS), help="tokens to patch"
    )
    parser.add_argument("--sample", type=int, default=4, help="heads that the hooked loop is timed on")
    args, loop = parser.parse_args(), HookedLoop()
    with wb.LLM(MODEL, device="cpu", dtype="float32") as llm:
        red, green = (
            llm.ask(wb.samples.photo(f"shapes_{color}"), QUESTION, do_image_splitting=False, max_tokens=1)
            for color in ("red", "green")
        )
        for where in args.where:
            compare(red, green, loop, where, args.sample)


if __name__ == "__main__":
    main()
