"""The Probe tab: take a region away from an answer's picture, and ask again."""
