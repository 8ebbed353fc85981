"""Answer a sweep's tasks, on the caller's engine or on Ray."""
