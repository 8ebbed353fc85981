"""Model families on one shared decoder, and the loading of their checkpoints."""
