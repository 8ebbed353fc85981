"""Decode a picture into upright 8-bit RGB."""
