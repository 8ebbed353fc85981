"""The magics, in a shell with no kernel."""

import socket
import subprocess
import sys
import urllib.request

import pytest
import torch
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

import workbench as wb
from tests.support.agreement import stats
from tests.support.scenes import find_task
from workbench.cli import main

PICTURE, PROMPT, SHAPE = find_task(3)


@pytest.fixture
def shell(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # a shell takes it over
    PICTURE.save("scene.png")
    started = InteractiveShell.instance()
    started.run_line_magic("load_ext", "workbench")
    started.push({"llm": shapes, "picture": PICTURE})
    yield started
    InteractiveShell.clear_instance()


def run(shell, source):
    done = shell.run_cell(source)
    done.raise_error()
    return done.result


def test_ask_streams_and_returns_what_the_library_does(shell, shapes, capsys):
    result = run(
        shell, f"%%wb_ask scene.png --max-pixels 16*28*28 --temperature=0.9 --seed 4 --into r\n{PROMPT}"
    )
    expected = shapes.ask("scene.png", PROMPT, max_pixels=16 * 28 * 28, temperature=0.9, seed=4)
    assert (result.tokens, result.settings) == (expected.tokens, expected.settings)
    assert capsys.readouterr().out.startswith(expected.text + "\n")
    assert shell.user_ns["r"] is result


def test_pieces_are_printed_as_they_come_and_an_interrupt_ends_the_request(shell, shapes, monkeypatch):
    printed = []

    def interrupt(piece, **options):
        printed.append(piece)
        raise KeyboardInterrupt

    whole = shapes.ask(PICTURE, PROMPT).text
    monkeypatch.setattr("workbench.notebook.magics.print", interrupt, raising=False)
    with pytest.raises(KeyboardInterrupt):
        shell.run_cell_magic("wb_ask", "$picture", PROMPT)
    assert whole.startswith(printed[0]) and printed[0] != whole
    assert stats(shapes).running == 0


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("my scene.png", '"my scene.png"'),
        ("my scene.png", "'my scene.png'"),
        ("my scene.png", "$path"),
        ("my scene.png", "{path}"),
        ("my scene.png", '"${stem}.png"'),
        ("my scene.png", "$stem.png  # a comment"),
        ("bob's.png", "bob's.png"),
        ("$path {x}.png", "'$path {x}.png'"),
        ("a\\b.png", "a\\b.png"),
        ("--seed.png", '"--seed.png"'),
        ("场景.png", "场景.png"),
    ],
)
def test_a_path_arrives_whole(shell, tmp_path, name, typed):
    PICTURE.resize((200, 100)).save(tmp_path / name)
    shell.push({"path": tmp_path / name, "stem": "my scene"})
    result = run(shell, f"%%wb_ask {typed} --max-tokens 1\n{PROMPT}")
    assert [media["source_size"] for media in result.settings["media"]] == [(200, 100)]


def test_variables_may_be_objects_and_lists(shell):
    shell.push({"two": [PICTURE.resize((90, 60)), "scene.png"], "n": 2, "rule": "Be 'brief' --now"})
    result = run(shell, "%%wb_ask $picture --max-tokens $n $two --system $rule\nWhat?")
    assert [media["source_size"] for media in result.settings["media"]] == [(640, 480), (90, 60), (640, 480)]
    assert result.settings["max_tokens"] == 2
    assert "Be 'brief' --now" in result.prompt


@pytest.mark.parametrize(
    ("typed", "asked"),
    [
        ("Find the $thing, or ${thing}s: $n.", "Find the mug, or mugs: 3."),
        ("找到$thing的位置", "找到mug的位置"),
        ("$$thing and $quoted", "$thing and $thing"),
        ("Is it $5, $$ or $USD? $exit $_ $In", None),
        ('{thing} {1 + 1} {"a": {}} ${1 + 1} {{', None),
        ("Solve $n$ and $$n$$.", None),
        ("=1+1 <b onclick='x()'>?\n\n%time !ls \\n", None),
    ],
)
def test_a_prompt_is_text_unless_it_names_a_variable(shell, typed, asked):
    shell.push({"thing": "mug", "n": 3, "quoted": "$thing"})
    result = run(shell, f"%%wb_ask --max-tokens 1\n{typed}\n")
    assert f"user\n{asked or typed}<|im_end|>" in result.prompt
    assert "<b " not in result._repr_html_()


@pytest.mark.parametrize(
    "budgets", ["16*28*28,64*28*28", "12544 50176", "12544, 50176", "12544 --max-pixels 50176", "$budgets"]
)
def test_sweep_takes_a_prompt_a_line_and_lists_of_values(shell, shapes, budgets):
    others = [f"What color is the {SHAPE.kind}?", f"What shape is {SHAPE.color}?"]
    shell.push({"budgets": (12544, 50176), "others": others})
    sweep = run(shell, f"%%wb_sweep $picture --max-pixels {budgets} --max-tokens 4\n{PROMPT}\n\n$others\n")
    assert sweep.axes == {"prompt": [PROMPT, *others], "max_pixels": [12544, 50176]}
    assert list(sweep.df.text[2:]) == [SHAPE.color] * 2 + [SHAPE.kind] * 2


def test_sweep_scores_and_saves(shell):
    shell.push({"box": SHAPE.xyxy(*PICTURE.size), "grainy": PICTURE.quantize(64)})
    sweep = run(shell, f'%%wb_sweep scene.png $grainy --expected $box --out "my run"\n{PROMPT}')
    assert len(sweep) == 2 and sweep.df.iou.min() > 0.7
    assert list(wb.load_run("my run").df.text) == list(sweep.df.text)


@pytest.mark.parametrize("end", ["", "\n", "\n\n"])
def test_a_dataset_with_its_own_prompts_needs_no_body(shell, shapes, end):
    shell.push({"rows": [{"media": "scene.png", "prompt": PROMPT}]})
    sweep = run(shell, f"%%wb_sweep --dataset $rows{end}")
    assert list(sweep.df.text) == [shapes.ask("scene.png", PROMPT).text]


@pytest.mark.parametrize(
    "out", ["scene.png", "scene.png/run", "x" * 300, "a\0b"], ids=lambda out: repr(out[:13])
)
def test_a_bad_out_is_refused_before_any_compute(shell, shapes, capsys, monkeypatch, tmp_path, out):
    monkeypatch.setattr(shapes._runtime.engine, "submit", lambda *_: pytest.fail("It began to answer."))
    monkeypatch.setattr("workbench.cli.flags.load_llm", lambda *_: pytest.fail("It loaded the model."))
    shell.push({"out": out})
    assert isinstance(shell.run_cell("%%wb_sweep scene.png --out $out\nHi").error_in_exec, UsageError)
    assert main(["sweep", "scene.png", "--prompt", "Hi", "--out", out]) == 2
    with pytest.raises(wb.InputError, match=r"give (another name|a folder that you can write in)") as raised:
        shapes.sweep("scene.png", "Hi", out=out)
    lines = [f"UsageError: %%wb_sweep: {raised.value}", f"error: {raised.value}"]
    assert capsys.readouterr().err.splitlines() == lines
    assert [path.name for path in tmp_path.iterdir()] == ["scene.png"]


def test_a_port_in_use_says_how_to_get_another(shell, shapes, capsys):
    pytest.importorskip("gradio")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        for start in wb.panel, wb.serve:
            with pytest.raises(wb.InputError, match=f"port {port} .* in use.* port=0 in Python"):
                start(shapes, port=port)
        shell.run_cell(f"%wb_panel --port {port}")
        assert main(["panel", f"--port={port}"]) == main(["serve", "shapes", f"--port={port}"]) == 2
    assert ["--port 0" in line for line in capsys.readouterr().err.splitlines()] == [True] * 3


def test_attention_looks_into_the_last_answer_or_a_named_one(shell):
    result = run(shell, f"%%wb_ask $picture --into r\n{PROMPT}")
    torch.testing.assert_close(
        run(shell, f"%wb_attention {SHAPE.name}").grid, result.attention(SHAPE.name).grid
    )
    run(shell, "%%wb_ask --max-tokens 1\nAnother")
    looked = run(shell, "%wb_attention --result $r --token -2 --layers 0-1 --heads 3 --method raw")
    torch.testing.assert_close(looked.weights, result.attention(-2, [0, 1], 3).weights)


def test_saliency_explains_the_last_answer(shell):
    result = run(shell, f"%%wb_ask $picture\n{PROMPT}")
    made = run(shell, f"%wb_saliency {SHAPE.kind} --method gradient_attention --layers 1-2")
    torch.testing.assert_close(
        made.grid, result.saliency(SHAPE.kind, [1, 2], method="gradient_attention").grid
    )


def test_load_binds_the_model_and_does_not_load_it_twice(shell):
    first = run(shell, "%wb_load shapes --max-model-len 512")
    assert shell.user_ns["llm"] is first is run(shell, "%wb_load shapes --max-model-len 512")
    with first, run(shell, "%wb_load shapes --max-model-len 256 --into small"):
        assert run(shell, "%%wb_ask --max-tokens 1\nHi").settings["max_model_len"] == 256
        assert run(shell, "%%wb_ask --max-tokens 1 --llm $llm\nHi").settings["max_model_len"] == 512


def test_panel_serves_on_loopback(shell, tmp_path, monkeypatch):
    pytest.importorskip("gradio")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with run(shell, "%wb_panel") as panel:
        assert panel.url.startswith("http://127.0.0.1:")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(panel.url) as reply:
            assert reply.status == 200


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("%wb_load", "Name a model"),
        ("%wb_load ./nowhere", "nowhere"),
        ("%wb_load shapes --dtype float8", "float8"),
        ("%wb_load shapes --into 2x", "cannot name a variable"),
        ("%%wb_ask missing.png\nHi", "missing.png"),
        ("%%wb_ask $missing\nHi", "no variable 'missing'"),
        ('%%wb_ask "my scene.png\nHi', "not closed"),
        ("%%wb_ask scene.png --max_pixel 5\nHi", "Did you mean '--max-pixels'"),
        ("%%wb_ask scene.png --max-pixels lots\nHi", "lots"),
        ("%%wb_ask scene.png --temperature -1\nHi", "temperature=-1"),
        ("%%wb_ask scene.png --seed\nHi", "--seed"),
        ("%%wb_ask scene.png --llm $picture\nHi", "--llm is a"),
        ("%%wb_ask\nDescribe $picture.", "$$picture"),
        ("%%wb_ask scene.png\n \n", "prompt"),
        ("del llm\nget_ipython().run_cell_magic('wb_ask', '', 'Hi')", "%wb_load"),
        ("%%wb_sweep scene.png --max-pixels 200,704\nHi", "write 200704"),
        ("%%wb_sweep scene.png --temperature 0,hot\nHi", "hot"),
        ("%%wb_sweep scene.png", "or give --dataset"),
        ("%wb_attention circle", "%%wb_ask first"),
        ("%wb_attention --layers 0,2-1", "write 1-2"),
        ("%wb_panel --port 70000", "port=70000"),
    ],
)
def test_an_error_is_one_line(shell, capsys, source, cause):
    assert isinstance(shell.run_cell(source).error_in_exec, UsageError)
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and cause in err


@pytest.mark.parametrize(
    ("magic", "option"),
    [
        ("%wb_load", "--dtype"),
        ("%%wb_ask", "--max-pixels"),
        ("%%wb_sweep", "--dataset"),
        ("%wb_attention", "--layers"),
        ("%wb_panel", "--port"),
    ],
)
def test_help(shell, capsys, magic, option):
    for source in f"{magic}?", f"{magic} --help":
        run(shell, source)
        out = capsys.readouterr().out
        assert f"usage: {magic} " in out and option in out and "%%%" not in out


def test_the_magics_need_only_ipython():
    script = """
import sys
sys.modules.update(dict.fromkeys(["anywidget", "ipywidgets", "gradio", "ipykernel"]))
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("%load_ext workbench").raise_error()
assert "torch" not in sys.modules
for source in "%wb_load shapes", "%%wb_ask --max-tokens 1 --into r\\nHi":
    shell.run_cell(source).raise_error()
shell.run_cell("%wb_panel")
import workbench as wb
for call in lambda: wb.explore(None), lambda: wb.compare(None, None, ""):
    try:
        call()
    except wb.InputError as error:
        print(error, file=sys.stderr)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert sum("pip install" in line for line in done.stderr.splitlines()) == 3, done.stderr
