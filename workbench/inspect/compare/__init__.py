"""Compare a result with another result, or with transformers."""
