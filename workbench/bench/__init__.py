"""`workbench bench`: our engine beside others, taking turns in one run."""
