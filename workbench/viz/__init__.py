"""Pictures and HTML from plain data. Nothing here needs torch or a model."""

from workbench.viz.boxes import draw_boxes
from workbench.viz.heat import draw_heat
from workbench.viz.sheet import contact_sheet

__all__ = ["contact_sheet", "draw_boxes", "draw_heat"]
