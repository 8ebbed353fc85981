"""Each release's real config, built on the meta device, against the tensors that the release holds."""

import re
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.published import PUBLISHED, needs_published
from workbench.layers.weights.loading import weight_loaders_of
from workbench.models import family as family_module
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.loading.loader import build_model
from workbench.models.loading.quantization import read_scheme
from workbench.models.loading.weights import Stored, check_weights
from workbench.models.registry import family_of

pytestmark = needs_published
RELEASES = {
    "Qwen-VL-Chat": 853,
    "Qwen2-VL-2B-Instruct": 729,
    "Qwen2-VL-7B-Instruct": 730,
    "Qwen2.5-VL-3B-Instruct": 824,
    "Qwen2.5-VL-7B-Instruct": 729,
    "Qwen3-VL-2B-Instruct": 625,
    "Qwen3-VL-4B-Instruct": 713,
    "Qwen3-VL-30B-A3B-Instruct": 882,
    "Qwen3.5-0.8B": 488,
    "Qwen3.5-9B": 775,
    "Qwen3.5-35B-A3B": 1811,
    "Qwen3.5-35B-A3B-FP8": 64196,
    "Qwen3.6-27B": 1199,
    "Qwen3.6-35B-A3B": 1045,
}


def listed_tensors(folder):
    """Name to shape, which is None where the list gives none."""
    text = (folder / "tensor_names.txt").read_text()
    counts = {stem: int(last) + 1 for stem, last in re.findall(r"((?:\w+\.)?\{\w\}): 0\.\.(\d+)", text)}
    found, experts = {}, counts.pop("{e}", 0)
    for line in (line for line in text.splitlines() if line and not line.startswith("#")):
        name, _, sizes = line.partition(" ")
        count = next((count for stem, count in counts.items() if f".{stem}" in name), 1)
        for index in range(count):
            if (
                "linear_attn elsewhere" in text
                and ("linear_attn" if index % 4 == 3 else "self_attn") in name
                and "{i}" in name
            ):
                continue
            shape = [int(n) for n in re.findall(r"\b\d+", sizes)] or None
            for expert in range(experts if "{e}" in name else 1):
                found[name.format(i=index, j=index, e=expert)] = shape
    return found


@pytest.mark.parametrize("release", RELEASES)
def test_the_model_wants_exactly_the_listed_tensors(release, monkeypatch, tmp_path):
    listed = listed_tensors(PUBLISHED / release)
    assert len(listed) == RELEASES[release]
    # Any shape will do where none is listed, so long as it can be split and transposed.
    headers = [
        Stored(name, Path(), torch.Size(shape or [48, 48]), torch.bfloat16, None)
        for name, shape in listed.items()
    ]
    monkeypatch.setattr(family_module, "list_weights", lambda _: headers)
    folder = PUBLISHED / release
    if release.endswith("-FP8"):  # which has only a config
        folder = shutil.copytree(
            PUBLISHED / release.removesuffix("-FP8"), tmp_path / release, copy_function=shutil.copyfile
        )
        shutil.copyfile(next((PUBLISHED / release).glob("config*.json")), folder / "config.json")
    family = family_of(Checkpoint.find(folder))
    stored = family.stored_tensors()
    slots = weight_loaders_of(build_model(family, stored, read_scheme(family.checkpoint)))
    assert stored.keys() == slots.keys()
    assert {one.name for tensor in stored.values() for one in getattr(tensor.read, "members", [tensor])} == {
        name for name in listed if not name.startswith("mtp.")
    }
    if all(listed.values()):
        check_weights(stored, slots)
