"""Find a checkpoint, and read its weights into a model."""
