"""Look inside a finished run, by replaying it with taps."""
