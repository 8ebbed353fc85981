"""Continuous batching over a paged KV cache. `blocks`, `sequence` and `scheduler` use no torch."""
