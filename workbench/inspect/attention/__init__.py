"""Attention maps: reading the rows, combining them, and testing whether a map matters."""
