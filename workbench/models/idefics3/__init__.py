"""Idefics3, the architecture of SmolVLM: square tiles and an overview, and plain positions."""
