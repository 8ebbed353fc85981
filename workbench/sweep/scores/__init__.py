"""Score a sweep's answers."""
