"""Save a run, open it again, and resume it."""
