"""What a step needs for layers that keep a state instead of pages."""
