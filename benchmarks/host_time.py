"""The host's time for one decode step, as it would be beside a card that takes no time.

    python benchmarks/host_time.py [CHECKOUT ...]

It times `Engine._step` in thread CPU time, on the shapes model with 300-token prompts. The forward pass
only fills a graph's inputs, and the sampler gets 256 fixed logits, whose arithmetic is counted. Other
checkouts of the project take turns with this one, each in a process of its own.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

VOCABULARY, PROMPT_TOKENS, STEPS, ROUNDS = 256, 300, 100, 3
SETTINGS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "top-p": {"temperature": 0.7, "top_p": 0.9},
    "top-p and a penalty": {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.05},
}


def measure() -> dict[str, float]:
    """Median milliseconds for each case, with whichever `workbench` is first on the path."""
    import torch

    from workbench import LLM, SamplingParams
    from workbench.engine.graphs import DecodeGraphs

    torch.set_num_threads(1)
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(64, VOCABULARY, generator=generator)
    prompts = torch.randint(0, VOCABULARY, (64, PROMPT_TOKENS), generator=generator).tolist()
    llm = LLM("shapes", device="cpu")
    engine, width = llm._runtime.engine, llm._runtime.family.spec.width

    class IdleGraphs(DecodeGraphs):
        def _record(self, forward: Any, bucket: Any) -> torch.Tensor:
            bucket.recorded = torch.zeros(64, width), lambda: None
            return bucket.recorded[0]

    def install(runner: Any) -> None:
        runner.graphs = IdleGraphs(64, llm._runtime.capacity.context, runner.device)
        runner.model.logits = lambda hidden, ops: logits[: len(hidden)]
        runner.overlaps = True
        if hasattr(runner, "sampler"):
            runner.sampler = type(runner.sampler)(runner.ops, VOCABULARY, runner.device)

    step, times = engine._step, []

    def timed_step() -> None:
        tokens, began = engine.stats().tokens_computed, time.thread_time()
        step()
        times.append((time.thread_time() - began, engine.stats().tokens_computed - tokens))

    engine.call(install)
    engine._step = timed_step  # type: ignore[method-assign]
    found = {}
    for batch in 1, 64:
        for name, settings in SETTINGS.items():
            params = SamplingParams(max_tokens=STEPS, ignore_eos=True, seed=0, **settings)
            times.clear()
            llm.generate([{"prompt_token_ids": ids} for ids in prompts[:batch]], params, use_tqdm=False)
            found[f"Batch {batch}, {name}"] = 1000 * statistics.median(s for s, n in times if n == batch)
    return found


def main() -> None:
    checkouts = [Path(__file__).parents[1], *map(Path, sys.argv[1:])]
    rounds: list[list[dict[str, float]]] = [[] for _ in checkouts]
    for _ in range(ROUNDS):
        for checkout, found in zip(checkouts, rounds):
            path = os.pathsep.join([str(checkout), str(checkout / "kernels")])
            command = [sys.executable, __file__, "--measure"]
            found.append(json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path})))
    print("| Milliseconds a step |", " | ".join(checkout.name for checkout in checkouts), "|")
    for case in rounds[0][0]:
        medians = [statistics.median(one[case] for one in found) for found in rounds]
        print(f"| {case} |", " | ".join(f"{median:.3f}" for median in medians), "|")


if __name__ == "__main__":
    print(json.dumps(measure())) if sys.argv[1:] == ["--measure"] else main()
