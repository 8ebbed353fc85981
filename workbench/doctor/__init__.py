"""`workbench doctor`: the environment and its kernels, in a form to paste into a bug report."""
