"""The same settings in sweeps, the command and the magics."""

import json

import pytest
from IPython.core.interactiveshell import InteractiveShell

import workbench as wb
from tests.answers.test_constraints import Thing
from workbench.cli import main
from workbench.notebook.magics import WorkbenchMagics


def test_flat_choices_are_one_value_and_nested_ones_an_axis(qwen):
    [cell] = qwen.sweep(None, "a", choices=["p", "q"])
    assert cell.text in ("p", "q")
    s = qwen.sweep(None, "a", choices=[["p"], ["q", "qq"], None], max_tokens=3)
    assert [cell.text[0] for cell in s][:2] == ["p", "q"] and len(s.summary()) == 3


def test_a_schema_is_saved_and_resumed(qwen, tmp_path):
    first = qwen.sweep(None, "a", json_schema=Thing, out=tmp_path)
    steps = qwen._runtime.engine.stats().steps
    again = qwen.sweep(None, "a", json_schema=Thing.model_json_schema(), out=tmp_path)
    for bad in {"json_schema": [Thing, {"type": "thing"}]}, {"thinking": [None, True]}:
        with pytest.raises(wb.InputError):
            qwen.sweep(None, "a", **bad)
    assert qwen._runtime.engine.stats().steps == steps
    assert Thing.model_validate_json(again.df["text"][0]) and again[0].text == first[0].text


def test_thinking_is_an_axis_and_scores_use_what_follows(thinker, closing, tmp_path):
    settings = closing | {"max_tokens": [1, 200], "thinking": [True, False], "choices": ["p"]}
    thinker.sweep(None, "a", expected="p", score="exact_match", out=tmp_path / "run", **settings)
    s = wb.load_run(tmp_path / "run")
    assert [cell.reasoning is None for cell in s] == [False, True, False, True]
    assert [cell.scores["exact_match"] for cell in s] == [0, 1, 1, 1]
    page = s.to_html(tmp_path / "s.html").read_text()
    assert page.count('<details class="wb-reasoning"') == 2 and "ended inside its reasoning" in page


def test_the_command_reads_a_schema_file(qwen_folder, picture, tmp_path, capsys):
    picture.resize((56, 56)).save(tmp_path / "a.png")
    (tmp_path / "thing.json").write_text(json.dumps(Thing.model_json_schema()), encoding="utf-8-sig")
    words = [str(tmp_path / "a.png"), "a", "--json-schema", str(tmp_path / "thing.json")]
    main(["ask", *words, "--model", str(qwen_folder), "--device", "cpu"])
    assert Thing.model_validate_json(capsys.readouterr().out)


def test_the_magics(qwen):
    shell = InteractiveShell.instance()
    shell.user_ns["llm"] = qwen
    magics = WorkbenchMagics(shell)
    try:
        assert magics.wb_ask("--choices p,q --prefill So --into r", "a").text in ("p", "q")
        assert len(magics.wb_ask("--after $r --regex z", "b").messages) == 4
        assert len(magics.wb_sweep("--choices p q", "a")) == 1
    finally:
        InteractiveShell.clear_instance()
