import csv

import pytest

from tests.support.scenes import find_task


@pytest.fixture
def scene(tmp_path):
    """A picture's file, a prompt that asks for one of its shapes, and that shape's box."""
    picture, prompt, shape = find_task(3)
    picture.save(tmp_path / "scene.png")
    return tmp_path / "scene.png", prompt, shape.xyxy(*picture.size)


@pytest.fixture
def rows(tmp_path):
    """A CSV file of four scenes with their boxes."""
    folder = tmp_path / "data"
    folder.mkdir()
    with (folder / "rows.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "prompt", "box", "kind"])
        for seed in range(4):
            picture, prompt, shape = find_task(seed, 320, 240)
            picture.save(folder / f"{seed}.png")
            writer.writerow([f"{seed}.png", prompt, list(shape.xyxy(320, 240)), shape.kind])
    return folder / "rows.csv"
