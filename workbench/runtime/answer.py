"""Read a run's answer: its tokens as text, the tokens of a word, and its boxes."""

import codecs
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from workbench.checks import check_int
from workbench.errors import InputError
from workbench.grounding import Box, Point, Reading
from workbench.grounding.reasoning import AnswerParts, split_reasoning
from workbench.models.tokenizer import Tokenizer
from workbench.runtime.run import Run


class TokenOffsets:
    """Tokens laid against their text, special tokens included."""

    def __init__(self, tokenizer: Tokenizer, token_ids: Sequence[int]) -> None:
        data = [tokenizer.token_bytes(token) for token in token_ids]
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # A character that spans tokens is spelt by its last, but all of them count as its tokens.
        self.pieces: list[str] = []
        unfinished = []
        for index, part in enumerate(data):
            self.pieces.append(decoder.decode(part, final=index == len(data) - 1))
            unfinished.append(bool(decoder.getstate()[0]))
        self.text = "".join(self.pieces)
        ends = list(accumulate(map(len, self.pieces)))
        self._starts = [0, *ends[:-1]]
        self._ends = [end + more for end, more in zip(ends, unfinished)]

    def tokens_of(self, start: int, stop: int) -> range:
        """The tokens that overlap those characters."""
        return range(bisect_right(self._ends, start), min(bisect_left(self._starts, stop), len(self.pieces)))

    def select(self, which: str, part: str = "answer") -> Sequence[int]:
        """The tokens of a word that must be there."""
        if not (found := self.find(which, part)):
            raise InputError(
                f"{which!r} is not in the {part} {self.excerpt(part)!r}: "
                "give one of its words, or a token index."
            )
        return found

    def find(self, word: str, part: str) -> range:
        """The tokens of a word, or none.

        A word is taken at its first occurrence in an answer, and at its last in a prompt, where that is
        the question and not the system message or an earlier turn.
        """
        # A whole word before part of one, and the exact case before another. Markup is the last resort.
        plain = re.sub(r"<\|\w+\|>|<\w+_\w+>", lambda match: "\0" * len(match[0]), self.text)
        escaped = re.escape(word)
        for text in plain, self.text:
            for pattern in (
                rf"(?<!\w){escaped}(?!\w)",
                rf"(?i)(?<!\w){escaped}(?!\w)",
                escaped,
                f"(?i){escaped}",
            ):
                if word and (matches := list(re.finditer(pattern, text))):
                    return self.tokens_of(*matches[-1 if part == "prompt" else 0].span())
        return range(0)

    def excerpt(self, part: str) -> str:
        """For an error message: the end of a long prompt, or the start of a long answer."""
        if len(self.text) <= 200:
            return self.text
        return "..." + self.text[-200:] if part == "prompt" else self.text[:200] + "..."


def answer_parts(run: Run) -> AnswerParts:
    return split_reasoning(run.completions[0].text, run.given_start)


def regions_of(run: Run, media: int = -1, sample: int = 0) -> list[Box | Point]:
    """The boxes and points of an answer, in the original pixels of one visual."""
    return read_regions(run, media, sample).regions


def read_regions(run: Run, media: int = -1, sample: int = 0) -> Reading:
    """The same, with a warning if the answer holds other coordinates."""
    spans, tokens = run.prompt.spans, run.completions[sample].tokens
    if not spans:
        return Reading([])
    media = check_int("media", media, -len(spans), len(spans) - 1) % len(spans)
    offsets = TokenOffsets(run.runtime.tokenizer, [token.token_id for token in tokens])

    def logprob(span: tuple[int, int]) -> float | None:
        """None for a region that lies wholly in the given start."""
        spelt = offsets.tokens_of(*span)
        return sum(tokens[index].logprob for index in spelt) if spelt else None

    found, warning = run.runtime.family.parse_boxes(offsets.text, spans[media].visual, run.given_start)
    return Reading([replace(region, media=media, logprob=logprob(region.span)) for region in found], warning)
