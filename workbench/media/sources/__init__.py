"""Fetch a file's bytes, within the limits on what may be read."""
