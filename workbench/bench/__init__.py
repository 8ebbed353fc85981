"""`workbench bench`: our engine beside others, turn about in one run."""
