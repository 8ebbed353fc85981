"""Scores of an answer's boxes and points against the expected boxes, of which a cell has at least one."""

from workbench.grounding import iou
from workbench.sweep.cell import Cell

_MATCH = 0.5  # the IoU from which a box counts as found


def first_box_iou(cell: Cell) -> float:
    """Only the first box counts, so that guessing many earns nothing."""
    return max(iou(cell.boxes[0], truth) for truth in cell.expected_boxes) if cell.boxes else 0.0


def accuracy(cell: Cell) -> bool:
    return first_box_iou(cell) >= _MATCH


def box_f1(cell: Cell) -> float:
    """Boxes are matched as in COCO: the likeliest first, each to the free true box that it overlaps most."""
    boxes, free = cell.boxes, cell.expected_boxes[::-1]  # of equal overlaps, COCO takes the last
    total = len(free)
    for box in sorted(boxes, key=lambda box: -(box.logprob or 0)):
        overlaps = [iou(box, truth) for truth in free]
        if max(overlaps, default=0) >= _MATCH:
            del free[overlaps.index(max(overlaps))]
    return 2 * (total - len(free)) / (len(boxes) + total)


def pointing(cell: Cell) -> bool:
    """Whether the first point, or else the centre of the first box, lies in an expected box."""
    if cell.points:
        x, y = cell.points[0].xy
    elif cell.boxes:
        left, top, right, bottom = cell.boxes[0].xyxy
        x, y = (left + right) / 2, (top + bottom) / 2
    else:
        return False
    return any(x1 <= x <= x2 and y1 <= y <= y2 for x1, y1, x2, y2 in cell.expected_boxes)
