"""Read the manual's pages and run their examples. test_docs.py states the convention.

`python -m tests.docs.pages [PAGE ...]` runs the examples and stores their outputs and pictures.
"""

import contextlib
import io
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from workbench import LLM

ROOT = Path(__file__).parents[2]
IMAGES = ROOT / "docs" / "images"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_EXAMPLE = re.compile(
    r"^(?:<!-- not run: (?P<reason>[^\n]+) -->\n)?"
    r"```python\n(?P<code>.*?)^```\n"
    r"(?:\n```output\n(?P<output>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)
_FENCED = re.compile(r"^ *```.*?^ *```$", re.MULTILINE | re.DOTALL)


@dataclass
class Example:
    match: re.Match
    printed: str | None = None  # None if it was not run

    @property
    def shown(self):
        return self.match["output"]


def run_examples(page, folder):
    """Run a page's examples in one namespace, with `folder` as the working directory."""
    text = page.read_text(encoding="utf-8")
    examples = [Example(match) for match in _EXAMPLE.finditer(text)]
    assert len(examples) == text.count("```python"), f"{page.name} has an indented or unclosed Python block"
    namespace = {"__name__": "__main__"}
    try:
        for example in examples:
            # The blank lines make a traceback name the line of the page.
            padding = "\n" * text.count("\n", 0, example.match.start("code"))
            code = compile(padding + example.match["code"], str(page), "exec")
            if not example.match["reason"]:
                with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
                    exec(code, namespace)
                example.printed = "".join(line.rstrip() + "\n" for line in printed.getvalue().splitlines())
    finally:
        for value in namespace.values():
            if isinstance(value, LLM):
                value.close()
    return examples


def prose(page):
    return _FENCED.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """Each relative link of a page, as (file, anchor)."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    parts = [target.partition("#") for target in targets if "://" not in target]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def pictures(page):
    return [file for file, _ in links(page) if file.parent == IMAGES]


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def store(page):
    with tempfile.TemporaryDirectory() as folder:
        examples = run_examples(page, folder)
        for picture in pictures(page):
            if (made := Path(folder, picture.name)).exists():
                with Image.open(made) as image:
                    # A palette makes the file several times smaller.
                    image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
                        picture, optimize=True
                    )
    text = page.read_text(encoding="utf-8")
    for example in reversed(examples):
        if example.printed is not None and example.shown is not None:
            start, end = example.match.span("output")
            text = text[:start] + example.printed + text[end:]
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    for chosen in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        store(chosen)
