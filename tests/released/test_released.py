"""Programs written against a release keep working, and its saved runs open whole. See record.py."""

import json
import shutil
from pathlib import Path

import pytest

import workbench as wb
from tests.released import programs

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


def differences(old, new, path=""):
    """Where `new` departs from `old`. It may have more keys, and floats vary a little between CPUs."""
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(key, value, new.get(key, "<missing>")) for key, value in old.items()]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = zip(range(len(old)), old, new)
    else:
        same = new == (pytest.approx(old, rel=1e-4, abs=1e-4) if isinstance(old, float) else old)
        return [] if same else [f"{path}: {old!r} has become {new!r}"]
    return [line for key, before, after in pairs for line in differences(before, after, f"{path}/{key}")]


def as_json(value):
    return json.loads(json.dumps(value))


@pytest.fixture(scope="module")
def llm():
    """A model of its own, because calibrating heads changes it."""
    with wb.LLM("shapes", device="cpu") as llm:
        yield llm


@pytest.fixture(scope="module")
def surface():
    pytest.importorskip("gradio")
    from tests.released import surface

    return surface


@each_release
def test_every_name_argument_and_flag_is_still_there(release, llm, surface):
    current = surface.describe(llm)
    broken = [
        f"{owner}: {line}"
        for owner, members in recorded(release, "surface").items()
        for line in surface.breaks(members, current.get(owner, {}))
    ]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("current", "is_break"),
    [
        ({"f": "(a; b=1; *; c=2; **)", "g": ""}, False),
        ({"f": "(a=0; b=1; c=2; *; d=3; **)"}, False),
        ({}, True),
        ({"f": ""}, True),
        ({"f": "(a; b=2; *; c=2; **)"}, True),
        ({"f": "(a; c=2; b=1; **)"}, True),
        ({"f": "(a; *; b=1; c=2; **)"}, True),
        ({"f": "(a; b=1; **)"}, True),
        ({"f": "(a; b=1; *; c=2)"}, True),
        ({"f": "(a; b=1; *; c=2; d; **)"}, True),
    ],
)
def test_an_addition_passes_and_any_other_change_is_a_break(surface, current, is_break):
    assert bool(surface.breaks({"f": "(a; b=1; *; c=2; **)"}, current)) == is_break


@pytest.mark.parametrize(
    ("release", "name"),
    [
        pytest.param(release, name, id=f"{release.name}-{name}")
        for release in RELEASES
        for name in recorded(release, "results")
    ],
)
def test_a_program_gives_the_recorded_results(release, name, llm):
    assert differences(recorded(release, "results")[name], as_json(programs.PROGRAMS[name](llm))) == []


@each_release
def test_a_saved_run_opens_whole(release, tmp_path):
    folder = shutil.copytree(release / "run", tmp_path / "run")
    assert differences(recorded(release, "run"), as_json(programs.read_run(folder))) == []
    assert "green triangle" in wb.load_run(folder).to_html(tmp_path / "run.html").read_text("utf-8")


@each_release
@pytest.mark.filterwarnings("ignore:.*saved under other conditions", "ignore:.*cells failed")
def test_a_saved_run_resumes_and_computes_only_what_it_lacks(release, llm, tmp_path):
    folder = shutil.copytree(release / "run", tmp_path / "run")
    *kept, lost = (folder / "cells.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "cells.jsonl").write_bytes(b"".join(kept))
    programs.sweep(llm, folder)

    before, after = recorded(release, "run")["cells"], as_json(programs.read_run(folder))["cells"]
    answered = [index for index, cell in enumerate(before) if cell["error"] is None]
    computed = [index for index in answered if after[index]["timings"] != before[index]["timings"]]
    assert computed == [json.loads(lost)["index"]]
    for index in answered:
        assert differences(before[index] | {"timings": {}}, after[index]) == []
    assert [cell["error"] is None for cell in after] == [cell["error"] is None for cell in before]
