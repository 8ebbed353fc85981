"""A loaded model, and the way from what a caller asked to what the engine runs."""
