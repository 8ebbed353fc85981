"""Record a release's surface, results and saved run in a new folder beside this file.

Run it once for each release, from the root of this checkout, with the release's code first on the path:

    PYTHONPATH=RELEASE:RELEASE/kernels python tests/released/record.py

A recording is never made again: every later version must agree with those very bytes.
"""

import json
from pathlib import Path

import programs
import surface

import workbench as wb

folder = Path(__file__).with_name(wb.__version__)
folder.mkdir()
with wb.LLM("shapes", device="cpu") as llm:
    programs.sweep(llm, folder / "run")
    recorded = {
        "run": programs.read_run(folder / "run"),
        "results": {name: program(llm) for name, program in programs.PROGRAMS.items()},
        "surface": surface.describe(llm),
    }
for name, data in recorded.items():
    (folder / f"{name}.json").write_text(json.dumps(data, indent=1) + "\n")
print(f"Recorded {Path(wb.__file__).parent} in {folder}.")
