"""Tell an answer's final part from the reasoning before it."""

from typing import NamedTuple

OPEN, CLOSE = "<think>", "</think>"
UNFINISHED = "The answer ended inside its reasoning, so it has no final part: raise max_tokens."


class AnswerParts(NamedTuple):
    reasoning: str | None  # None if there is none
    final: str | None  # None if the reasoning never ends


def final_part(answer: str, start: str = "") -> str | None:
    """What follows the last `</think>`, or the whole answer if it has no reasoning.

    `start` is the beginning of the answer that the prompt gave. None if `<think>` is never closed.
    """
    final = (start + answer).rpartition(CLOSE)[2]
    return None if OPEN in final else final[max(0, len(final) - len(answer)) :]


def split_reasoning(answer: str, start: str = "") -> AnswerParts:
    """Both parts, without the tags and the blank lines that set them apart."""
    whole, final = start + answer, final_part(answer, start)
    if final == answer:
        return AnswerParts(None, answer)
    reasoning = whole if final is None else whole.rpartition(CLOSE)[0]
    return AnswerParts(reasoning.strip().removeprefix(OPEN).lstrip(), final and final.lstrip("\n"))


class ReasoningSplitter:
    """Splits an answer as it is written. What has been sent cannot be recalled, so the first tag counts."""

    def __init__(self, start: str = "") -> None:
        # None until the text shows whether it opens with the tag.
        self.reasoning: bool | None = True if final_part("", start) is None else False if start else None
        self._held = ""
        self._skipped = "\n " if start.rstrip().endswith(OPEN) else ""  # at the start of the present part

    def add(self, piece: str, last: bool = False) -> tuple[str, str]:
        """The reasoning and the final text that are now settled."""
        text, self._held, thought = self._held + piece, "", ""
        if self.reasoning is None:
            if text.lstrip().startswith(OPEN):
                self.reasoning, self._skipped, text = True, "\n ", text.lstrip().removeprefix(OPEN)
            elif OPEN.startswith(text.lstrip()) and not last:
                self._held = text
                return "", ""
            else:
                self.reasoning = False
        if self.reasoning:
            thought, closed, text = text.lstrip(self._skipped).partition(CLOSE)
            if not closed:
                sizes = () if last else range(1, len(CLOSE))
                begun = max((size for size in sizes if thought.endswith(CLOSE[:size])), default=0)
                settled = thought[: len(thought) - begun].rstrip()
                self._held, self._skipped = thought[len(settled) :], "" if settled else self._skipped
                return settled, ""
            self.reasoning, self._skipped = False, "\n"
        if text := text.lstrip(self._skipped):
            self._skipped = ""
        return thought.rstrip(), text
