"""Decide which tokens each step computes, and which pages hold them. Nothing here needs torch."""
