"""Sentences on cells that may not have been scored as they were meant."""

from workbench.sweep.cell import Cell
from workbench.sweep.scores.text import contains, says_yes
from workbench.sweep.storage.saved import SavedRun

_OVERHANG = 0.05  # of a side: annotators often draw a little past the edge


def box_notes(run: SavedRun) -> list[str]:
    return [*_unread_coordinates(run), *_expected_outside(run)]


def yes_no_notes(run: SavedRun) -> list[str]:
    answers = [Cell(r, run.folder).final_text.strip() for r in run.records if "yes_no" in r.get("scores", {})]
    if not (unclear := [text for text in answers if says_yes(text) and not contains(text, ["yes"])]):
        return []
    return [
        f"By POPE's rule, {len(unclear):,} of {len(answers):,} answers count as yes without saying yes. "
        f"The first: {unclear[0][:80]!r}."
    ]


def _unread_coordinates(run: SavedRun) -> list[str]:
    found = [warning for record in run.records if (warning := record.get("answer", {}).get("box_warning"))]
    if not found:
        return []
    return [f"Boxes may be missing from {len(found):,} of {len(run.records):,} cells. The first: {found[0]}"]


def _expected_outside(run: SavedRun) -> list[str]:
    """A sentence if expected boxes leave their pictures, as those in other units than pixels do."""
    found = {}
    for record in run.records:
        if "answer" in record and (media := record["answer"]["settings"]["media"]):
            size = media[-1]["source_size"]
            for box in Cell(record, run.folder).expected_boxes:
                if any(edge > side * (1 + _OVERHANG) for edge, side in zip(box[2:], size)):
                    found[record["row"]] = "({:g}, {:g}, {:g}, {:g}) on {}x{}".format(*box, *size)
    if not found:
        return []
    row, first = next(iter(found.items()))
    more = f", and so do {len(found) - 1:,} more" if len(found) > 1 else ""
    return [
        f"The expected box of row {row} reaches past its picture{more}: {first}. "
        "Write pixels of the upright original, not thousandths."
    ]
