"""The notebooks run, on their own model and on a Qwen checkpoint, and are stored clean."""

import html
import re
import subprocess
import sys

import nbformat
import pytest
from IPython.core.interactiveshell import InteractiveShell

pytest.importorskip("nbclient")
pytest.importorskip("anywidget")
from tests.notebook.execute import FOLDER, execute

# What each notebook's text says of its outputs, as patterns that a fresh run must show.
CLAIMS = {
    "1-quick-start": ["Attention for ' helmet'", "Attention for ' orange'", r"' Orange' \S+ 0\.9"],
    "2-grounding-and-budget": [
        r"3136 20 0 0\.[2-5]",
        r"12544 20 0 0\.9",
        r"50176 20 0 0\.9",
        r"112896 20 0 0\.[5-7]",
    ],
    "3-prompts-and-sampling": [
        "The sky is dark",
        "no astronauts",
        r"' Night' \S+ 0\.9\d+ -0\.[0-5]",
        "constellation.*space launch rocket",
    ],
    "4-attention-and-interventions": [
        r"gap \+0\.[5-9]",
        "'circle painted over': 'black', 'elsewhere painted over': 'red'",
        "hidden\": 'black', 'other tokens hidden': 'red'",
        "moves most at layer 0",
    ],
    "5-video": [
        r"\('right', 'left'\)",
        "up 2 frames.{0,80}right 4 frames",
        r"(only pair \d: right and left ?){4}",
    ],
    "6-why-two-runs-differ": [r" and -0\.", "first jumps at: vision block 0", "Agrees with transformers"],
    "7-colab": [
        r"7B-Instruct-AWQ \S+ \S+ yes Qwen/Qwen2-VL-7B-Instruct \S+ \S+ no",
        r"shapes on cpu",
        r"Box\(label='blue triangle'",
        "Attention for",
    ],
    "8-results-for-a-paper": [
        r"3136 18 0\.[3-5]",
        r"12544 3136 iou 18 0 0\.[4-6]\d* 0\.[2-4]",
        "Dashed boxes",
    ],
    "9-what-a-fine-tune-changed": [
        "base: red, fine-tune: blue",
        "first jumps at: decoder layer 0",
        "{'base': 'red', 'fine-tune': '(?!blue)",
        r"circle\? 1\.0+ 0\.[01]\d* What color is the square\? 1\.0+ (1\.0|0\.9)\d* .{27} 1\.0+ 0\.[0-8]",
        "Agrees with transformers",
    ],
    "10-what-the-answer-needed": [
        r"21: 2\d, 25: \d,",
        "moves most at layer 23, head 2",
        "all tokens Green",
        "attention, keep 25% Blue",
        "random, keep 25% Green",
    ],
}
ON_SMOLVLM = ("1-quick-start", "3-prompts-and-sampling", "10-what-the-answer-needed")


@pytest.fixture(autouse=True)
def _no_card(monkeypatch):
    """With one, the Colab notebook would download a Qwen model."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def shown(notebook):
    """The outputs' text, without markup and pictures."""
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    texts = [output.get("text", "") for output in outputs]
    texts += [text for o in outputs for kind, text in o.get("data", {}).items() if kind.startswith("text/")]
    return html.unescape(re.sub(r"(?s)<style.*?</style>|<[a-z/][^>]*>", " ", "\n".join(texts)))


def assert_clean(notebook, name):
    text = " ".join(shown(notebook).split())
    assert not re.search(r"/(tmp|home|root|work|Users)/|site-packages|Warning|\d%\|", text)
    assert [claim for claim in CLAIMS[name] if not re.search(claim, text)] == []


def test_every_notebook_is_listed():
    assert sorted(path.stem for path in FOLDER.glob("*.ipynb")) == sorted(CLAIMS)


@pytest.mark.parametrize("name", CLAIMS)
def test_it_is_stored_with_its_outputs(name):
    path = FOLDER / f"{name}.ipynb"
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert sum("MODEL =" in cell.source for cell in cells) == 1
    assert ("SmolVLM" if name in ON_SMOLVLM else "shapes model") in notebook.cells[0].source
    assert path.stat().st_size < 1_500_000 and "data:image/" in path.read_text(encoding="utf-8")
    assert_clean(notebook, name)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.hub] * (n in ON_SMOLVLM)) for n in CLAIMS]
)
def test_it_runs_and_shows_what_its_text_says(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert_clean(execute(FOLDER / f"{name}.ipynb", tmp_path), name)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CLAIMS)
def test_it_runs_on_a_qwen_checkpoint(name, qwen_folder, tmp_path, monkeypatch):
    """The weights are random, so a cell that looks for a word in the answer is left out."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # a shell takes it over
    shell = InteractiveShell.instance()
    try:
        for cell in code_cells(nbformat.read(FOLDER / f"{name}.ipynb", 4)):
            if "needs-training" not in cell.metadata.get("tags", []):
                source = re.sub(r'MODEL = "[^"]*"', f"MODEL = '{qwen_folder.as_posix()}'", cell.source)
                shell.run_cell(source).raise_error()
        with shell.user_ns["llm"] as llm:
            assert qwen_folder.name in repr(llm)
    finally:
        InteractiveShell.clear_instance()


def run_the_install_cell(repository, folder, monkeypatch):
    """As on Colab, where the package is absent. git really runs, and pip's arguments are returned."""
    source, run, installs = (
        code_cells(nbformat.read(FOLDER / "7-colab.ipynb", 4))[0].source,
        subprocess.run,
        [],
    )

    def without_pip(command, **options):
        if "pip" in command:
            installs.append(command[-1])
            command = ["true"]
        return run(command, **options)

    with monkeypatch.context() as patch:
        patch.chdir(folder)
        patch.setitem(sys.modules, "workbench", None)
        patch.setattr(subprocess, "run", without_pip)
        exec(source.replace('REPOSITORY = ""', f"REPOSITORY = {repository!r}"), {})
    return installs


def test_colab_asks_for_the_repository(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="Set REPOSITORY"):
        run_the_install_cell("", tmp_path, monkeypatch)


def test_colab_installs_from_a_folder_or_a_git_url(tmp_path, monkeypatch):
    origin = tmp_path / "my clone"
    subprocess.run(["git", "init", "-q", origin], check=True)
    assert run_the_install_cell(str(origin), tmp_path, monkeypatch) == [f"{origin}[reference]"]
    clone = tmp_path / "vlm-workbench"
    for _ in range(2):  # again, as after a failed install
        assert run_the_install_cell(origin.as_uri(), tmp_path, monkeypatch) == [f"{clone}[reference]"]
    assert (clone / ".git").is_dir()


def test_colab_shows_why_the_install_failed(tmp_path, monkeypatch):
    with pytest.raises(RuntimeError, match="does not appear to be a git repository"):
        run_the_install_cell((tmp_path / "absent").as_uri(), tmp_path, monkeypatch)
