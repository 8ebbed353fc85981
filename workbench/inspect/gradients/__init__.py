"""Gradients of an answer's score, and maps of what the answer depended on."""
