"""Activations, captures, and what can be read from the logits."""
