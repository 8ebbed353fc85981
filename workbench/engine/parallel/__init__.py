"""Tensor parallelism: the caller's process is rank 0, and workers share its decoder layers."""
