"""The Study tab: a sweep over an uploaded dataset, and its results."""
