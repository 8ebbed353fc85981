"""A sweep as a table, a grid, a page or a plot."""
