"""The work that every engine in a comparison is given."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL.Image import Image

CASES = ("first-token", "decode", "sampling", "long-context", "staggered", "attention-map")
BATCHES = (1, 8, 64, 256)
# The whole set would take hours on a CPU, at the 2B's size.
CPU_CASES, CPU_BATCHES = CASES[:2], BATCHES[:2]

QUESTION, SECOND_QUESTION = "Describe this picture.", "What color is the suit?"
GREEDY = {"temperature": 0.0}
SAMPLED = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.05}
ARRIVAL_GAP = 0.02  # seconds between staggered requests
MAP_ANSWER_TOKENS = 200
# The clock starts after this many decode steps of the whole batch, in which graphs are recorded.
UNTIMED_STEPS = 2
# A batch is prefilled over several steps of this many tokens, so its first sequences get ahead of its last.
STEP_TOKENS = 8192
# The first sequences may therefore write this many more, which keeps the batch whole while it is timed.
SPARE_TOKENS = 512

Figures = dict[str, float]


@dataclass(frozen=True)
class Work:
    """One timed call: a method that every engine has, with its arguments."""

    name: str
    method: str
    arguments: tuple[Any, ...]
    only_ours: bool = False


@dataclass(frozen=True)
class Workload:
    cases: Sequence[str]
    batches: Sequence[int]
    steps: int
    text_tokens: int  # of each prompt in the decode and sampling cases
    long_tokens: int
    requests: int  # staggered ones
    answer_tokens: int  # of each staggered request
    map_tokens: int = MAP_ANSWER_TOKENS

    def shortened(self) -> Workload:
        """Enough to compile every kernel on a CPU."""
        return Workload(self.cases, self.batches, 2, 4, 4, 2, 2, 2)

    def decodes(self) -> Iterator[tuple[str, str, int, int]]:
        """The row's label, the work's name, the batch and the prompts' length of each timed decode."""
        for case in "decode", "sampling":
            for batch in self.batches if case in self.cases else ():
                yield f"{case.title()}, batch {batch}", f"{case} at batch {batch}", batch, self.text_tokens
        if "long-context" in self.cases:
            yield f"Decode after {self.long_tokens:,} tokens", "long context", 1, self.long_tokens

    def works(self, photo: Image, turn: int) -> Iterator[Work]:
        """Work that fills the KV cache comes early, because growing the cache drops recorded graphs."""
        if "first-token" in self.cases:
            picture = _uncached(photo, turn, 0)
            yield Work("first token", "first_token", (picture, QUESTION))
            yield Work("second question", "first_token", (picture, SECOND_QUESTION, False), only_ours=True)
        for _, name, batch, length in self.decodes():
            sampling = SAMPLED if name.startswith("sampling") else GREEDY
            yield Work(name, "decode", (random_prompts(batch, length), self.steps, sampling))
        if "staggered" in self.cases:
            # With a system prompt of its own, a request shares not even its first page with another.
            requests = [(_uncached(photo, turn, n + 2), f"{n:02}") for n in range(self.requests)]
            yield Work("staggered", "staggered", (requests, self.answer_tokens))
        if "attention-map" in self.cases:
            yield Work("attention map", "attention_map", (_uncached(photo, turn, 1), self.map_tokens), True)


def random_prompts(count: int, length: int) -> list[list[int]]:
    """Ids that are plain text in every vocabulary here, and share no prefix."""
    rng = random.Random(length)
    return [rng.choices(range(20, 250), k=length) for _ in range(count)]


def staggered_figures(first_tokens: Sequence[float], seconds: float, written: int, read: int) -> Figures:
    """`first_tokens` are seconds since the first arrival, in order of arrival. The counts are of tokens."""
    import numpy as np

    waits = [at - index * ARRIVAL_GAP for index, at in enumerate(first_tokens)]
    p50, p95 = np.percentile(waits, [50, 95]).tolist()
    return {"token": seconds / written, "p50": p50, "p95": p95, "prompt_tokens": read}


def _uncached(photo: Image, turn: int, index: int) -> Image:
    """A picture that no cache has seen. vLLM keeps encoded pictures whatever its settings."""
    marked = photo.copy()
    marked.putpixel((0, 0), (turn % 256, turn // 256, index))
    return marked
