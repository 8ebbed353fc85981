"""The number that is differentiated: an answer's log-probability, less that of another answer."""

from dataclasses import dataclass

from workbench.errors import InputError
from workbench.inspect.selector import TextTokens, select_in_text
from workbench.inspect.tensors.score import encode_answer
from workbench.runtime.answer import TokenOffsets
from workbench.runtime.run import Run


@dataclass(frozen=True)
class Term:
    """`sign` times the summed logprob of some tokens of an answer."""

    ids: tuple[int, ...]
    chosen: tuple[int, ...]  # ascending indices into `ids`
    sign: int = 1

    @property
    def given(self) -> tuple[int, ...]:
        """The answer's tokens that the model has to read to predict the chosen ones."""
        return self.ids[: self.chosen[-1]]


@dataclass(frozen=True)
class Objective:
    text: str  # the chosen tokens of the answer
    terms: tuple[Term, ...]  # the answer's, and then any rival's

    @classmethod
    def parse(
        cls, run: Run, token: TextTokens = None, answer: str | None = None, against: str | None = None
    ) -> "Objective":
        """`token` is looked up in the answer, and chooses the same places of `against`."""
        ids = run.answer_ids if answer is None else encode_answer(run, answer)
        offsets = TokenOffsets(run.runtime.tokenizer, ids)
        chosen = tuple(select_in_text(offsets, token))
        terms = [Term(tuple(ids), chosen)]
        if against is not None:
            rival = tuple(encode_answer(run, against))
            if token is not None and chosen[-1] >= len(rival):
                raise InputError(
                    f"token={token!r} reaches token {chosen[-1]}, but against={against!r} has {len(rival)}: "
                    "give the whole other answer, from its first word."
                )
            terms.append(Term(rival, tuple(range(len(rival))) if token is None else chosen, -1))
        room = run.runtime.capacity.context - len(run.prompt)
        if (longest := max(len(term.ids) for term in terms)) > room:
            raise InputError(
                f"The answer has {longest:,} tokens, but max_model_len leaves {room:,}: shorten it."
            )
        return cls("".join(offsets.pieces[n] for n in chosen), tuple(terms))

    def passes(self) -> list[tuple[Term, ...]]:
        """The terms that one pass can score, which is both if the rival departs only at its last token."""
        first, last = self.terms[0], self.terms[-1]
        if first.ids[: len(last.given)] == last.given:
            return [self.terms]
        return [(term,) for term in self.terms]
