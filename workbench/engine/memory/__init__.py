"""The KV cache, how large it may grow, and whether a model will fit."""
