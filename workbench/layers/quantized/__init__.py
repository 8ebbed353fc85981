"""Projections whose weights are stored in fewer than 16 bits."""
