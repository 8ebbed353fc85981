import errno
import json
import shutil
import signal
import subprocess
import sys
import warnings
from dataclasses import astuple
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

import workbench as wb
from tests.support.agreement import stats
from workbench.models.loading.checkpoint import Checkpoint
from workbench.samples import shapes_model
from workbench.sweep import driver
from workbench.sweep.storage.provenance import fingerprint

BUDGETS = [16 * 28 * 28, 36 * 28 * 28]
AXES = {"max_pixels": BUDGETS, "temperature": [0, 1.0], "max_tokens": 30}
SAMPLED = {"temperature": 2, "seed": 1, "max_tokens": 3, "ignore_eos": True}
# Written by release 0.1.0. Never regenerate it: every later release must open these very bytes.
VERSION_1 = Path(__file__).with_name("saved-v1")


@pytest.fixture
def computed(monkeypatch):
    """The ids of the cells that were sent to the engine."""
    ids, answer_all = [], driver.answer_all

    def spy(runtime, tasks, *others):
        return answer_all(runtime, (ids.append(task.id) or task for task in tasks), *others)

    monkeypatch.setattr(driver, "answer_all", spy)
    return ids


def lines(folder):
    return [json.loads(line) for line in (folder / "cells.jsonl").read_bytes().splitlines()]


def test_a_loaded_run_equals_the_live_one_without_its_files(shapes, rows, tmp_path):
    live = shapes.sweep(dataset=rows, out=tmp_path / "run", **AXES)
    shutil.rmtree(rows.parent)
    loaded = wb.load_run((tmp_path / "run").rename(tmp_path / "moved"))
    pd.testing.assert_frame_equal(loaded.df, live.df)
    assert [(c.boxes, c.settings, c.tokens) for c in loaded] == [
        (c.boxes, c.settings, c.tokens) for c in live
    ]
    assert loaded[0].draw().size == (320, 240)
    [origin] = loaded.provenance
    assert origin["model"]["dtype"] == "float32" and origin["sessions"][0]["kernels"]
    assert origin["sessions"][0]["versions"]["workbench"] == wb.__version__


def test_the_first_format_still_opens_and_needs_no_torch():
    script = (
        "import sys, workbench as wb; s = wb.load_run(sys.argv[1]); s.df; s[0].draw(); s._repr_html_();"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, VERSION_1], check=True)
    sweep = wb.load_run(VERSION_1)
    assert sweep.axes == {"row": [1, 2, 3], "max_pixels": BUDGETS}
    assert [cell.text for cell in sweep[::2]] == ["green triangle(41,38),(345,346)", "green", ""]
    assert sweep[0].boxes[0].xyxy == pytest.approx((6.56, 4.56, 55.2, 41.52))
    assert sweep[0].scores == pytest.approx({"iou": 0.802544, "accuracy": 1})
    assert sweep[0].captured["resid_post"][0, :2].tolist() == pytest.approx([-2.8912, 1.4628], abs=1e-4)
    assert (sweep[0].settings["seed"], sweep[0].draw().size) == (449333488, (160, 120))
    assert (sweep.df["note"][0], sweep[2].expected) == ("猫", "green") and "gone.png" in sweep[4].error


def test_the_first_format_still_resumes(shapes, tmp_path, computed):
    out = shutil.copytree(VERSION_1, tmp_path / "run")
    asked = {"max_pixels": BUDGETS, "temperature": 0.5, "capture": wb.capture("resid_post", 1, "last")}
    prompts = ["Find the green triangle.", "What color is the triangle?"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*saved under other conditions")
        sweep = shapes.sweep(VERSION_1 / "scene.png", prompts, out=out, **asked)
    assert not computed and sweep[0].text == "green triangle(41,38),(345,346)"


def test_a_killed_sweep_resumes_with_no_cell_lost_or_repeated(shapes, rows, tmp_path, computed):
    script = f"""
import itertools, os, signal, sys, workbench as wb
count = itertools.count()
def score(cell):
    if next(count) == 5:
        os.kill(os.getpid(), signal.SIGKILL)
wb.LLM("shapes", device="cpu").sweep(dataset=sys.argv[1], out=sys.argv[2], score=score, **{AXES})
"""
    out = tmp_path / "run"
    assert subprocess.run([sys.executable, "-c", script, rows, out]).returncode == -signal.SIGKILL
    before = {line["id"]: line["answer"] for line in lines(out)}
    with (out / "cells.jsonl").open("ab") as file:
        file.write('{"id": "ab", "prompt": "é'.encode()[:-1])
    with pytest.warns(UserWarning, match="holds 5 of its 16 cells"):
        assert len(wb.load_run(out)) == 5

    sweep = shapes.sweep(dataset=rows, out=out, **AXES)
    after = lines(out)
    assert sorted(line["index"] for line in after) == list(range(16))
    assert sorted([*before, *computed]) == sorted(line["id"] for line in after)
    assert all(line["answer"] == before[line["id"]] for line in after if line["id"] in before)
    # A row has one seed, whichever sitting its cells were answered in.
    assert list(sweep.df.groupby("row")["seed"].nunique()) == [1] * 4
    assert len(sweep.provenance[0]["sessions"]) == 2
    cell = sweep[1]
    alone = shapes.ask(
        rows.with_name("0.png"), cell.question, **{n: cell.settings[n] for n in [*AXES, "seed"]}
    )
    assert alone.text == cell.text


def test_a_run_grows_and_keeps_its_seed(shapes, scene, tmp_path, computed):
    asked = {"media": scene[0], "prompt": scene[1], "out": tmp_path / "run"}
    first = shapes.sweep(max_pixels=BUDGETS[1], temperature=1, **asked)
    second = shapes.sweep(max_pixels=BUDGETS, temperature=1.0, **asked)
    assert len(computed) == 2 and second[1].timings == first[0].timings
    assert set(second.df["seed"]) == set(first.df["seed"])
    assert list(wb.load_run(tmp_path / "run").df["max_pixels"]) == BUDGETS


def test_another_sweep_is_refused_and_nothing_is_touched(shapes, qwen, scene, tmp_path):
    asked = {
        "media": scene[0],
        "prompt": "a",
        "max_pixels": BUDGETS,
        "max_tokens": 2,
        "out": tmp_path / "run",
    }
    shapes.sweep(**asked)
    saved = {path: path.read_bytes() for path in (tmp_path / "run").glob("*.json*")}
    for llm, changes, message in [
        (shapes, {"max_tokens": 3}, "it has max_tokens=2"),
        (shapes, {"max_pixels": BUDGETS[0]}, f"it has max_pixels={BUDGETS[1]}"),
        (shapes, {"temperature": 1}, "it has no temperature"),
        (shapes, {"prompt": "b"}, "the prompt 'a'"),
        (shapes, {"capture": wb.capture("embed")}, "capture="),
        (qwen, {}, "the model 'shapes'"),
    ]:
        with pytest.raises(wb.InputError, match=message):
            llm.sweep(**asked | changes)
    with (
        wb.LLM("shapes", device="cpu", mm_processor_kwargs={"min_pixels": 1}) as other,
        pytest.raises(wb.InputError, match="mm_processor_kwargs"),
    ):
        other.sweep(**asked)
    Image.new("RGB", (640, 480)).save(scene[0])
    with pytest.raises(wb.InputError, match=r"scene\.png has changed"):
        shapes.sweep(**asked)
    assert {path: path.read_bytes() for path in saved} == saved


def test_weights_that_were_retrained_in_place_are_noticed(tmp_path):
    folder = shutil.copytree(shapes_model(), tmp_path / "model")
    asked = {"prompt": "a", "max_tokens": 1, "out": tmp_path / "run"}
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors")  # so that only the values will differ
    with wb.LLM(folder, device="cpu") as llm:
        llm.sweep(**asked)
    next(tensor for name, tensor in weights.items() if "down_proj" in name).mul_(1.5)
    save_file(weights, folder / "model.safetensors")
    with wb.LLM(folder, device="cpu") as llm, pytest.raises(wb.InputError, match="before its files changed"):
        llm.sweep(**asked)


def test_other_kernels_resume_with_a_warning(shapes, tmp_path):
    shapes.sweep(prompt="a", max_tokens=1, out=tmp_path)
    with wb.LLM("shapes", device="cpu", kernels="reference") as llm, pytest.warns(match="is now reference"):
        assert len(llm.sweep(prompt=["a", "b"], max_tokens=1, out=tmp_path)) == 2


def test_failed_and_damaged_cells_run_again(shapes, rows, tmp_path, computed):
    out, hidden = tmp_path / "run", rows.with_name("2.png").rename(tmp_path / "2.png")
    with pytest.warns(UserWarning, match="1 of 4 cells failed"):
        shapes.sweep(dataset=rows, out=out, max_pixels=BUDGETS[0])
    hidden.rename(rows.with_name("2.png"))
    saved = (out / "cells.jsonl").read_bytes().splitlines(True)
    (out / "cells.jsonl").write_bytes(b"".join([saved[0], b"\0" * 40 + b"\n", *saved[2:]]))
    with pytest.warns(UserWarning, match="Line 2 of .* is damaged"):
        sweep = shapes.sweep(dataset=rows, out=out, max_pixels=BUDGETS[0])
    assert len(computed) == 3 + 2 and len(lines(out)) == 4 and all(cell.boxes for cell in sweep)


def test_a_full_disk_is_a_clear_error_and_costs_no_saved_cell(shapes, rows, tmp_path, computed):
    resource = pytest.importorskip("resource")
    out, limits = tmp_path / "run", resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(_):
        # Past this size the system writes part of a line and then refuses, as on a full disk.
        if len(lines(out)) == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, ((out / "cells.jsonl").stat().st_size + 100, limits[1]))

    try:
        with pytest.raises(OSError, match=r"Cannot save the sweep in .* saved so far are kept") as raised:
            shapes.sweep(dataset=rows, out=out, score=fill_the_disk, use_tqdm=False, **AXES)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    counters = stats(shapes)
    assert (counters.running, counters.waiting, counters.pages_held) == (0, 0, 0)
    computed.clear()
    assert len(shapes.sweep(dataset=rows, out=out, **AXES)) == len(lines(out)) == 16
    assert len(computed) == 13


def test_an_interrupt_frees_the_engine_and_the_folder(shapes, rows, tmp_path):
    def interrupt(_):
        with pytest.raises(wb.InputError, match="Another sweep is writing"):
            shapes.sweep(dataset=rows, out=tmp_path / "run")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        shapes.sweep(
            dataset=rows, out=tmp_path / "run", score=interrupt, max_tokens=[1, 400], ignore_eos=True
        )
    counters = stats(shapes)
    assert (counters.running, counters.waiting, counters.pages_held) == (0, 0, 0)
    assert len(shapes.sweep(dataset=rows, out=tmp_path / "run", max_tokens=1)) == 4


def test_what_is_not_a_readable_run_is_refused(shapes, tmp_path):
    with pytest.raises(wb.InputError, match=r"Cannot read .*run\.json"):
        wb.load_run(tmp_path / "nowhere")
    newer = shutil.copytree(VERSION_1, tmp_path / "newer")
    header = json.loads((newer / "run.json").read_text())
    for changes, message in ({"version": 2}, "upgrade vlm-workbench"), ({"format": "x"}, "not written by"):
        (newer / "run.json").write_text(json.dumps(header | changes))
        with pytest.raises(wb.InputError, match=message):
            wb.load_run(newer)
        with pytest.raises(wb.InputError, match=message):
            shapes.sweep(prompt="a", out=newer)
    with pytest.raises(wb.InputError, match="is a file"):
        shapes.sweep(prompt="a", out=newer / "run.json")


def test_a_header_or_an_answer_that_lacks_a_key_is_reported(tmp_path):
    run = shutil.copytree(VERSION_1, tmp_path / "run")
    (run / "cells.jsonl").write_bytes((run / "cells.jsonl").read_bytes().replace(b'"timings"', b'"t"', 1))
    with pytest.warns(UserWarning, match="holds 5 of"), pytest.warns(UserWarning, match="Line 3 .* damaged"):
        assert len(wb.load_run(run).df) == 5
    (run / "run.json").write_text((run / "run.json").read_text().replace('"axes"', '"a"'))
    with pytest.raises(wb.InputError, match="damaged: it has no 'axes'"):
        wb.load_run(run)


def test_a_file_that_has_gone_keeps_its_answer_and_stops_no_other(shapes, rows, tmp_path, computed):
    asked = {"dataset": rows, "out": tmp_path / "run", "max_tokens": 30}
    first = shapes.sweep(max_pixels=BUDGETS[0], **asked)
    away = rows.with_name("1.png").rename(tmp_path / "1.png")
    with pytest.warns(UserWarning, match="1 of 8 cells failed"), pytest.warns(match="no longer be read"):
        second = shapes.sweep(max_pixels=BUDGETS, **asked)
    assert (second[2].timings, second[2].scores) == (first[1].timings, first[1].scores)
    assert not isinstance(second[2], wb.Result) and "1.png" in second[3].error
    away.rename(rows.with_name("1.png"))
    assert shapes.sweep(max_pixels=BUDGETS, **asked).df["error"].isna().all()
    assert len(computed) == len(set(computed)) == 8


def test_mending_a_row_leaves_the_others_their_ids(shapes, scene, tmp_path, computed):
    asked = {"prompt": "a", "max_tokens": 1, "max_pixels": BUDGETS[0], "out": tmp_path / "run"}
    with pytest.warns(UserWarning, match="1 of 2 cells failed"):
        shapes.sweep(dataset=[{"media": "gone.png"}, {"media": []}], **asked)
    shapes.sweep(dataset=[{"media": scene[0]}, {"media": []}], **asked)
    assert len(computed) == 2


def test_a_template_that_was_edited_in_the_tokenizers_config_is_noticed(tmp_path):
    checkpoint, found = Checkpoint("model", tmp_path), set()
    for template in "ab":
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
        found.add(fingerprint(checkpoint))
    assert len(found) == 2


def test_a_loaded_cell_has_its_outputs_and_says_how_to_look_inside(shapes, tmp_path):
    shapes.sweep(prompt="a", logprobs=[None, 0, 3], out=tmp_path, **SAMPLED)
    for cell, count in zip(wb.load_run(tmp_path), [None, 0, 3], strict=True):
        [saved], [alone] = cell.outputs, shapes.ask(None, "a", logprobs=count, **SAMPLED).outputs
        assert (saved.text, saved.token_ids, saved.finish_reason) == (alone.text, alone.token_ids, "length")
        assert (saved.logprobs is None) == (count is None)
        for ours, theirs in zip(saved.logprobs or [], alone.logprobs or [], strict=True):
            assert {k: astuple(v) for k, v in ours.items()} == {
                k: (pytest.approx(v.logprob, abs=1e-4), v.rank, v.decoded_token) for k, v in theirs.items()
            }
    with pytest.raises(AttributeError, match="call the sweep again"):
        cell.attention("a")
