"""Read a user's table or folder into rows with pictures, prompts and expected answers."""
