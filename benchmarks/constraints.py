"""How much a constraint slows the decode steps of a batch of eight: python benchmarks/constraints.py

Each round writes eight constrained answers, and then eight free ones of the same lengths. The rounds are
timed by the CPU time of the process, so other work on the machine matters little.
"""

import argparse
from statistics import median
from time import process_time

import workbench as wb

ITEM = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "colour": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["name", "colour", "count"],
    "additionalProperties": False,
}
CONSTRAINTS = {
    "JSON schema": {"json": {"type": "array", "items": ITEM, "minItems": 8}},
    "Regex": {"regex": r"([A-Z][a-z]+( [a-z]+){3,9}\. ){8,}"},
}
PLACES = "kitchen", "garden", "school", "harbour", "forest", "office", "market", "station"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=48)
    args = parser.parse_args()
    llm = wb.LLM(args.model)
    asked = [[{"role": "user", "content": f"List the things in a {place}."}] for place in PLACES]

    def timed(params: list[wb.SamplingParams]) -> tuple[float, list[int]]:
        began = process_time()
        results = llm.chat(asked, params, use_tqdm=False)
        return process_time() - began, [len(result.tokens) for result in results]

    for name, constraint in CONSTRAINTS.items():
        bound = wb.SamplingParams(temperature=0, max_tokens=args.tokens, structured_outputs=constraint)
        _, lengths = timed([bound] * len(asked))  # which also fills the prefix cache
        free = [wb.SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in lengths]
        ratios = [timed([bound] * len(asked))[0] / timed(free)[0] - 1 for _ in range(args.rounds)]
        print(f"{name}: {median(ratios):+.1%} (from {min(ratios):+.1%} to {max(ratios):+.1%})")


if __name__ == "__main__":
    main()
