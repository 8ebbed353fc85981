"""What `batch_invariant=True` costs, on a seventh of Qwen2-VL-2B with random weights.

    python benchmarks/batch_invariance.py [--against CHECKOUT] [--weights bfloat16 awq] [--rounds 7]

The other side is `batch_invariant=False`. On a CPU both run the same kernels, but for one 4-bit product, so
`--against` takes the other side from another checkout of this repository. The sides take turns, each in a
process of its own. The cost is the median of the rounds' ratios.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import workbench as wb
from workbench.bench import shapes
from workbench.bench.isolation import Isolated

LAYERS, PROMPT_TOKENS, STEPS = 4, 282, 12
WORKS = {
    "Decode, batch 1": ("decode", 1),
    "Decode, batch 8": ("decode", 8),
    f"Prefill, {PROMPT_TOKENS} tokens": ("prefill",),
    "First token, 448x448 picture": ("first_token",),
}


class Timed:
    def __init__(self, folder: Path, settings: dict[str, Any], cpu_time: bool) -> None:
        self.llm = wb.LLM(folder, **settings)
        self.clock = time.process_time if cpu_time else time.perf_counter
        self.picture = wb.load_image(wb.samples.photo("chelsea")).resize((448, 448))

    def decode(self, batch: int) -> float:
        """The prompt is cached, and what is left of it is subtracted."""
        self._generate(1, 1)
        return (self._generate(batch, 1 + STEPS) - self._generate(batch, 1)) / STEPS

    def prefill(self) -> float:
        self.llm.reset_prefix_cache()
        return self._generate(1, 1, PROMPT_TOKENS)

    def first_token(self) -> float:
        self.llm.reset_prefix_cache()
        began = self.clock()
        self.llm.ask(self.picture, "What is this?", max_tokens=1)
        return self.clock() - began

    def _generate(self, batch: int, tokens: int, length: int = 289) -> float:
        """289 tokens are whole pages and one more, so a cached prompt costs one step."""
        prompts = [{"prompt_token_ids": [20 + index % 200 for index in range(length)]}] * batch
        params = wb.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        began = self.clock()
        self.llm.generate(prompts, params, use_tqdm=False)
        return self.clock() - began


def write_model(weights: str, folder: Path) -> None:
    """The layers keep their sizes. The tower's depth and the vocabulary shrink with their number."""
    shapes.write_metadata("qwen2-vl-2b" + shapes.PACKED * (weights == "awq"), folder)
    config = json.loads((folder / "config.json").read_text())
    text, tower = config["text_config"], config["vision_config"]
    share = LAYERS / text["num_hidden_layers"]
    text |= {"num_hidden_layers": LAYERS, "layer_types": text["layer_types"][:LAYERS]}
    text["vocab_size"], tower["depth"] = int(text["vocab_size"] * share), int(tower["depth"] * share)
    (folder / "config.json").write_text(json.dumps(config))
    shapes.write_random_weights(folder)


def compare(weights: str, folder: Path, args: argparse.Namespace) -> None:
    write_model(weights, folder)
    device, path = {"device": args.device}, list(sys.path)
    with Isolated("on", Timed, folder, device | {"batch_invariant": True}, args.cpu_time) as on:
        if args.against:  # a new process inherits this path
            sys.path[:0] = [str(args.against.resolve()), str(args.against.resolve() / "kernels")]
        settings = device if args.against else device | {"batch_invariant": False}
        with Isolated("off", Timed, folder, settings, args.cpu_time) as off:
            sys.path[:] = path
            for name, work in WORKS.items():
                rounds = [(on.call(*work), off.call(*work)) for _ in range(args.rounds + 1)][1:]
                ours, theirs = (1e3 * statistics.median(side) for side in zip(*rounds))
                cost = statistics.median(a / b for a, b in rounds) - 1
                print(f"| {weights} | {name} | {ours:.1f} | {theirs:.1f} | {cost:+.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--weights", nargs="+", choices=["bfloat16", "awq"], default=["bfloat16", "awq"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    if args.against and not (args.against / "kernels" / "workbench_kernels").is_dir():
        parser.error(f"{args.against} is not a checkout of this repository")
    print("| Weights | Work | Invariant, ms | Other side, ms | Cost |\n|---|---|---|---|---|")
    for weights in args.weights:
        with tempfile.TemporaryDirectory() as scratch:
            compare(weights, Path(scratch), args)


if __name__ == "__main__":
    main()
