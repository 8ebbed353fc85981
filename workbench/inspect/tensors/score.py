"""The log-probability of answers that the model is made to give."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from workbench.cautions import caution
from workbench.errors import InputError
from workbench.grounding.reasoning import CLOSE, final_part
from workbench.inspect.erasing import blanked
from workbench.inspect.selection import as_list
from workbench.runtime.run import Run
from workbench.viz import html


class Scores(dict[str, float]):
    """{answer: the summed logprob of its tokens}, with no stop token and no penalty."""

    def __init__(self, run: Run, answers: Mapping[str, list[int]]) -> None:
        super().__init__(_logprobs(run, answers))
        self._run, self._answers = run, answers

    @cached_property
    def blank(self) -> dict[str, float]:
        """The same with every picture white: what the prompt alone suggests."""
        if not self._run.prompt.spans:
            raise InputError("The prompt has no picture to blank: the scores are their own baseline.")
        return _logprobs(replace(self._run, prompt=blanked(self._run.prompt)), self._answers)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain dict, since a model cannot be pickled."""
        return dict, (dict(self),)

    def _repr_html_(self) -> str:
        header = ["Answer", "Logprob", "Probability"]
        rows = [[repr(text), f"{value:.2f}", f"{math.exp(value):.3f}"] for text, value in self.items()]
        if self._run.prompt.spans and ("blank" in vars(self) or not self._run.runtime.engine.closed):
            header += ["Logprob on a blank picture", "Gain from the picture"]
            for row, (text, value) in zip(rows, self.items()):
                blank = self.blank.get(text, math.nan)
                row += [f"{blank:.2f}", f"{value - blank:+.2f}"]
        parts: list[str] = [html.table(header, rows)]
        if self._run.completions[0].text[:1] == " " and not any(text[:1] == " " for text in self):
            parts.append("The model's own answer starts with a space, and these do not.")
        return html.fragment(*parts)


def score(run: Run, answers: str | Iterable[str]) -> Scores:
    if not (listed := as_list(answers)):
        raise InputError("There is no answer to score: give some, as in ['red', 'blue'].")
    return Scores(run, {answer: encode_answer(run, answer) for answer in listed})


def encode_answer(run: Run, answer: str) -> list[int]:
    """Box markers are tokens, as in the model's own answers. Any other special token's name is text."""
    if not isinstance(answer, str) or not answer:
        raise InputError(f"Cannot score {answer!r}: give an answer as text that is not empty.")
    if CLOSE not in answer and final_part("", run.given_start) is None:
        caution(
            "The prompt ends inside <think>, so this text is scored as the first words of the reasoning, "
            "not as a final answer: ask with thinking=False."
        )
    tokenizer, ids, done = run.runtime.tokenizer, [], 0
    for match in tokenizer.special_pattern.finditer(answer):
        if match[0] in run.runtime.family.answer_markup:
            ids += [*tokenizer.encode_text(answer[done : match.start()]), tokenizer.special_ids[match[0]]]
            done = match.end()
    return ids + tokenizer.encode_text(answer[done:])


def _logprobs(run: Run, answers: Mapping[str, list[int]]) -> dict[str, float]:
    requests = [run.replay(answer=ids, score_from=len(run.prompt)) for ids in answers.values()]
    replays = run.runtime.engine.run(requests)
    return {text: sum(token.logprob for token in done.scores) for text, done in zip(answers, replays)}
