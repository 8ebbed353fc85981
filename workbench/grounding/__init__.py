"""Boxes and points in pixels of the upright original, and the parsers that read them from answers."""

from workbench.grounding.json_syntax import parse_json
from workbench.grounding.regions import Box, Point, iou
from workbench.grounding.tagged import parse_tagged

__all__ = ["Box", "Point", "iou", "parse_json", "parse_tagged"]
