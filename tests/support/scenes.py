"""Questions for the shapes model, with their right answers."""

import random

from workbench.samples import scenes


def find_task(seed, width=640, height=480):
    """A picture, a prompt that asks for one of its shapes, and that shape."""
    shapes = scenes.random_scene(random.Random(seed))
    return scenes.render(shapes, width, height), f"Find the {shapes[0].name}.", shapes[0]
