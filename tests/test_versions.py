"""The bounds on dependencies, and what happens when a private name that we use is gone."""

import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from workbench import LLM
from workbench.engine.parallel.group import check_backend
from workbench.errors import InputError

ROOT = Path(__file__).parents[1]
PRIVATE_NAMES_USED = ["gradio", "numba", "ray", "torch", "transformers"]


def bounds(name):
    """Each place's bounds on a library, by operator."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [
        line
        for part in (project["dependencies"], *project["optional-dependencies"].values())
        for line in part
    ]
    lines += re.findall(r"^ +- (\w.*>=.*)", (ROOT / "environment.yml").read_text(), re.MULTILINE)
    found = [wanted for wanted in map(Requirement, lines) if wanted.name == name]
    return [{bound.operator: bound.version for bound in wanted.specifier} for wanted in found]


@pytest.mark.parametrize("name", PRIVATE_NAMES_USED)
def test_a_library_whose_private_names_we_use_stops_at_one_minor_version_everywhere(name):
    [upper] = {place.get("<", "none") for place in bounds(name)}
    assert re.fullmatch(r"\d+\.[1-9]\d*", upper)


@pytest.mark.parametrize(("name", "floor"), [("gradio", (6, 24)), ("av", (14, 1))])
def test_floors_are_versions_that_work(name, floor):
    assert min(tuple(map(int, place[">="].split("."))) for place in bounds(name)) >= floor


@pytest.mark.parametrize("name", ["ray_constants.ENABLE_RAY_CLUSTER", "node.Node.start_api_server"])
def test_no_local_cluster_starts_unless_it_can_be_kept_private(name, monkeypatch):
    ray = pytest.importorskip("ray")
    from workbench.sweep.executors.cluster import start_local

    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("started"))
    monkeypatch.delattr(f"ray._private.{name}")
    with pytest.raises(InputError, match=f"off the network.*{name.split('.')[-1]}.*RAY_ADDRESS"):
        start_local(1, [])


def test_ranks_are_refused_without_gloos_options(monkeypatch):
    check_backend(torch.device("cpu"))
    monkeypatch.delattr(torch.distributed.ProcessGroupGloo, "_Options")
    with pytest.raises(InputError, match=r"_Options.*use one rank"):
        check_backend(torch.device("cpu"))


def test_the_engine_runs_without_the_tape(monkeypatch):
    def answer():
        with LLM("shapes", device="cpu") as llm:
            return llm.ask(None, "Hi", max_tokens=8, ignore_eos=True).outputs[0].token_ids, llm.explain()

    expected, _ = answer()
    monkeypatch.delitem(sys.modules, "workbench_kernels.cpu.tape")
    monkeypatch.delattr("torch.utils._python_dispatch.TorchDispatchMode")
    found, explanation = answer()
    assert found == expected and re.search(r"Step replay: off \(torch .*TorchDispatchMode", explanation)
