"""What the Probe tab shows, as a script."""

from workbench.runtime.core import Runtime
from workbench.webui import python
from workbench.webui.probe.board import Board, Card

_NAMES = "r", "edited", "control"
_FUNCTIONS = {"cover": "occlude", "hide": "knockout"}


def probe_script(runtime: Runtime, board: Board) -> str:
    if board.running:
        return ""
    cards = {name: card for name, card in zip(_NAMES, board.cards) if card.answer}
    lines = [*python.preamble(runtime), *python.chat_lines(board.answer, "[r] =")]
    if board.probe and (edited := cards.get("edited")):
        box = tuple(map(int, edited.outcome.box or ()))
        edit = f"wb.{_FUNCTIONS[board.probe.how]}({box}, media={board.media})"
        lines.append(f"edited = r.but({', '.join(filter(None, [edit, _as_far_as(edited)]))})")
    if control := cards.get("control"):
        limit = _as_far_as(control)
        lines.append("control = edited.control" + (limit and f".but({limit})"))
    lines += (f"print({name}.text)" for name in cards)
    for name, card in cards.items() if board.map_kind else ():
        tokens = f"slice({card.word.start}, {card.word.stop})" if card.word else ""
        lines.append(f"{name}_map = {name}.{board.map_kind}({tokens}).draw()")
    return "\n".join(lines)


def _as_far_as(card: Card) -> str:
    """The setting that ends an answer where the user stopped it."""
    run = card.outcome.run
    return f"max_tokens={len(run.answer_ids)}" if run.completions[0].finish_reason == "abort" else ""
