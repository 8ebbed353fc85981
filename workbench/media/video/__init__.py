"""Choose a video's frames, and decode them."""
