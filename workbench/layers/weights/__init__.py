"""How a module holds its parameters, and how they are filled from a checkpoint."""
