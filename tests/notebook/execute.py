"""Execute the notebooks. `python -m tests.notebook.execute [NAME ...]` also stores their outputs."""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[2] / "notebooks"
WIDGET = "application/vnd.jupyter.widget-view+json"


def execute(path, folder):
    """The notebook, run in a new kernel in `folder`."""
    notebook = nbformat.read(path, 4)
    options = {"record_timing": False, "store_widget_state": False, "timeout": 900, "startup_timeout": 300}
    NotebookClient(notebook, resources={"metadata": {"path": str(folder)}}, **options).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not _is_transient(output)]
            for output in cell.outputs:
                output.get("data", {}).pop(WIDGET, None)  # it ends with the kernel, and its still remains
    return notebook


def _is_transient(output):
    """A progress bar or a streaming card that has been emptied, or a widget's spare still."""
    return output.get("text", output.get("data", {}).get("text/plain")) == ""


if __name__ == "__main__":
    for found in sorted(FOLDER.glob("*.ipynb")):
        if not sys.argv[1:] or any(name in found.name for name in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as scratch:
                nbformat.write(execute(found, scratch), found)
            print(found.name, f"{found.stat().st_size / 1000:,.0f} KB", flush=True)
