"""What the Probe tab holds for a visitor. Nothing here knows Gradio."""

import threading
from collections.abc import Callable, Sequence

from markupsafe import Markup

from workbench.errors import InputError
from workbench.inspect.attention.picture_map import PictureMap
from workbench.inspect.edits.region_probe import Outcome, RegionProbe
from workbench.inspect.layout import backdrops
from workbench.inspect.overlay import draw_maps, shrunk
from workbench.result import Result
from workbench.viz import html
from workbench.webui.exchange import Answer, Question, Word
from workbench.webui.tab import Tab

MAPS = ("attention", "saliency")  # methods of Result
KEPT_PROBES = 16
_SIDE = 800


class Card:
    """One outcome, with its picture and its maps."""

    def __init__(self, question: Question, outcome: Outcome) -> None:
        self.outcome = outcome
        self.word: Word | None = None  # what its map explains. None is the whole answer.
        self._question = question
        self._answer: Answer | None = None
        self._maps: dict[str, tuple[Word | None, PictureMap]] = {}  # the last of each kind
        self._figure: tuple[object, Markup] = None, Markup()  # after what it was drawn from

    @property
    def answer(self) -> Answer | None:
        """None until it has ended, and if it was stopped before its first token."""
        run = self.outcome.run
        if self._answer is None and run.completions and run.answer_ids:
            self._answer = Answer(self._question, Result(run))
        return self._answer

    def map(self, kind: str) -> PictureMap | None:
        word, made = self._maps.get(kind, (None, None))
        return made if word == self.word else None

    def make_map(self, kind: str) -> None:
        if self.answer and not self.map(kind):
            word = self.word
            self._maps[kind] = word, getattr(self.answer.result, kind)(word and slice(word.start, word.stop))

    def figure(self, kind: str, step: int) -> Markup:
        made, run = self.map(kind), self.outcome.run
        if self._figure[0] != (made, step, run):
            self._figure = (made, step, run), self._draw(made, step)
        return self._figure[1]

    def _draw(self, made: PictureMap | None, step: int) -> Markup:
        outcome, media = self.outcome, self.outcome.media
        file, run = self._question.seen[media], outcome.run
        if made is not None:
            backdrop = draw_maps(run, made._by_media(), made.sinks, only=(media, step))
        elif outcome.edit is None and file.kind == "image" and not outcome.regions(step):
            return file.preview  # which spares decoding a large picture after every answer
        else:
            backdrop = shrunk(backdrops(run.prompt.spans[media].visual)[step], _SIDE)
        return html.figure(outcome.draw(backdrop, step))


class Board:
    """One picture of one answer, and the last probe of it."""

    def __init__(self, answer: Answer, media: int) -> None:
        self.answer, self.media = answer, media
        self.file, self.visual = answer.question.seen[media], answer.visuals[media]
        self.cards = [Card(answer.question, Outcome("Original", answer.result._run, media))]
        self.probe: RegionProbe | None = None
        self.map_kind = ""  # one of MAPS, or none
        self.step = 0  # of a video
        self.running = False
        self._stopped = False
        self._mapping = threading.Lock()

    def begin(self) -> None:
        self.running, self._stopped = True, False

    def write(self, how: str, box: Sequence[int], unwanted: Callable[[], bool]) -> None:
        """Follows `begin`. If the region is refused, the last probe stays."""
        try:
            self.probe = probe = RegionProbe(self.answer.result._run, how, box, self.media)
            self.cards[0].outcome = probe.original
            self.cards[1:] = [Card(self.answer.question, outcome) for outcome in probe.outcomes[1:]]
            if self._stopped:
                probe.stop()
            for _ in probe.answer():
                if unwanted():
                    probe.stop()
        finally:
            self.running = False
        self.make_maps()

    def stop(self) -> None:
        self._stopped = True
        if self.running and self.probe:
            self.probe.stop()

    def make_maps(self) -> None:
        """If one fails, no kind stays chosen, so that the page does not promise a map."""
        with self._mapping:
            try:
                for card in list(self.cards):
                    if kind := self.map_kind:
                        card.make_map(kind)
            except Exception:
                self.map_kind = ""
                raise


class Boards:
    """The tab turns to each answer that the chat turns to, and keeps the probes of the others."""

    def __init__(self) -> None:
        self._boards: dict[tuple[Answer, int], Board] = {}  # the one last shown comes last
        self._followed: Answer | None = None
        self.answer: Answer | None = None
        self.media = 0

    def current(self, tab: Tab) -> Board | None:
        """None if there is no answer, or if it saw no picture."""
        latest = tab.answer or next(iter(tab.compared), None)
        if latest is not self._followed or self.answer not in answers_of(tab):
            self._followed = latest
            self.choose(latest)
        return self.open(self.answer, self.media) if self.answer and self.answer.visuals else None

    def choose(self, answer: Answer | None, media: int | None = None) -> None:
        """By default the picture that was last shown for that answer, or else its last picture."""
        if media is None:
            shown = (own for other, own in reversed(self._boards) if other is answer)
            media = next(shown, len(answer.visuals) - 1 if answer else 0)
        self.answer, self.media = answer, media

    def open(self, answer: Answer, media: int) -> Board:
        board = self._boards.pop((answer, media), None) or Board(answer, media)
        probed = [item for item in self._boards.items() if item[1].probe or item[1].running]
        self._boards = {**dict(probed[1 - KEPT_PROBES :]), (answer, media): board}
        return board

    def check_idle(self) -> None:
        if any(board.running for board in self._boards.values()):
            raise InputError("A probe is still being written: wait for it, or stop it.")

    def stop(self) -> None:
        for board in self._boards.values():
            board.stop()

    @property
    def nbytes(self) -> int:
        """Of the painted copies. The tab counts the answers' own pictures."""
        painted = (
            card.outcome.run.prompt.spans[board.media].visual
            for board in list(self._boards.values())
            for card in board.cards[1:]
        )
        return sum(visual.nbytes for visual in painted)


def answers_of(tab: Tab) -> list[Answer]:
    return [*tab.chat, *tab.compared]
