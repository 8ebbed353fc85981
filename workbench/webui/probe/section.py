"""The Probe tab's actions."""

import re
from pathlib import Path

from markupsafe import Markup

from workbench.checks import check_int, check_names
from workbench.errors import InputError
from workbench.viz.region import PICKER_SCRIPT
from workbench.webui.controls import Controls
from workbench.webui.probe import parts
from workbench.webui.probe.board import MAPS, Board, Boards, answers_of
from workbench.webui.probe.script import probe_script
from workbench.webui.section import Press, Section, action
from workbench.webui.visits import Visit


class Probe(Section):
    """Each button names the answer and the picture that it was drawn for, and acts on those."""

    name, title = "probe", "Probe"
    assets = (Path(__file__).with_name("probe.css"), PICKER_SCRIPT, Path(__file__).with_name("probe.js"))

    def lay_out(self, controls: Controls) -> None:
        controls.html("probe", parts.LAYOUT)

    def draw(self, visit: Visit) -> dict[str, Markup]:
        boards = visit.state(Boards)
        board = boards.current(visit.tab)
        return parts.draw(visit.tab, boards.answer, board)

    def python(self, visit: Visit) -> str:
        board = visit.state(Boards).current(visit.tab)
        return probe_script(self.llm._runtime, board) if board else ""

    @action
    def choose(self, visit: Visit, press: Press) -> None:
        """Another answer or picture, under the same kind of map."""
        boards, answer = visit.state(Boards), visit.tab.answer_with(press.data["key"])
        before = boards.current(visit.tab)
        boards.choose(answer, _board(visit, press).media if "media" in press.data else None)
        if before and (board := boards.current(visit.tab)):
            _show_map(visit, board, before.map_kind)

    @action
    def step(self, visit: Visit, press: Press) -> None:
        board = _board(visit, press)
        board.step = check_int("step", int(press.data["step"]), 0, board.visual.views[0].frames - 1)

    @action
    def map(self, visit: Visit, press: Press) -> None:
        check_names("map", [press.data["kind"]], ("", *MAPS))
        _show_map(visit, _board(visit, press), press.data["kind"])

    @action
    def look(self, visit: Visit, press: Press) -> None:
        """A word's map. A second press goes back to the whole answer's."""
        board = visit.state(Boards).current(visit.tab)
        for card in board.cards if board else ():
            if board and card.answer and card.answer.key == press.data["key"]:
                word = card.answer.word_at(int(press.data["start"]))
                card.word = None if word == card.word and board.map_kind else word
                _show_map(visit, board, board.map_kind or MAPS[0])

    @action
    def run(self, visit: Visit, press: Press) -> None:
        board, how = _board(visit, press), press.data["how"]
        box = _read_region(press.fields.get(parts.region_field(board), ""))
        visit.state(Boards).check_idle()
        board.begin()

        def unwanted() -> bool:
            return visit.abandoned or board.answer not in answers_of(visit.tab)

        visit.start("Asking again", lambda: board.write(how, box, unwanted), board.stop)

    @action
    def stop(self, visit: Visit, press: Press) -> None:
        visit.state(Boards).stop()


def _board(visit: Visit, press: Press) -> Board:
    answer = visit.tab.answer_with(press.data["key"])
    media = check_int("media", int(press.data["media"]), 0, len(answer.visuals) - 1)
    return visit.state(Boards).open(answer, media)


def _show_map(visit: Visit, board: Board, kind: str) -> None:
    board.map_kind = kind
    if kind:
        visit.start(f"Making the {kind} maps", board.make_maps)


def _read_region(text: str) -> list[int]:
    if not text.strip():
        raise InputError("No region is chosen: drag one on the original picture, or type its corners.")
    sides = re.split(r"[\s,]+", text.strip("()[] "))
    if len(sides) != 4 or not all(re.fullmatch("[0-9]{1,9}", side) for side in sides):
        raise InputError(f"The region is {text!r}: give four whole numbers of pixels, x1, y1, x2, y2.")
    return [int(side) for side in sides]
