"""transformers' own classes inside the engine, for models that have no family here."""
