"""Boxes and points in pixels of the upright original, and the parser that reads them from answers."""

from workbench.grounding.parser import Coordinates, Reading, parse_regions
from workbench.grounding.reasoning import final_part
from workbench.grounding.regions import Box, Point, iou

__all__ = ["Box", "Coordinates", "Point", "Reading", "final_part", "iou", "parse_regions"]
