"""Print the lowest version that pyproject.toml allows of each dependency, as constraints for pip."""

import re
import tomllib
from pathlib import Path

# A constraint installs nothing by itself, so the extras to install are chosen in the Makefile.
# `reference` is left out because it raises the floor of transformers for the comparisons alone.
LEFT_OUT = {"dev", "reference"}

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
requirements = list(project["dependencies"])
for extra, listed in project["optional-dependencies"].items():
    if extra not in LEFT_OUT:
        requirements += listed

for requirement in requirements:
    found = re.match(r"([\w.-]+)>=([\d.]+)", requirement)
    if found is None:
        raise SystemExit(f"{requirement!r} has no lower bound. Write it as name>=version in pyproject.toml.")
    print(f"{found[1]}=={found[2]}")
