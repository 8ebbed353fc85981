"""The examples and links of README.md and of every page under docs/. To write a page:

- Each ```python block is run. The blocks of a page share one namespace, which starts empty, and one empty
  working directory. Use `LLM("shapes")` and `workbench.samples`.
- A block that cannot run here has `<!-- not run: THE REASON -->` on the line above it. It is only compiled.
- If an ```output block follows a block, it must equal what that block prints. Print no timings there, and
  round numbers so that every CPU gives the same text.
- To show a picture, save it in the example as "NAME.png", and link to it as images/NAME.png.
- `python -m tests.docs.pages docs/PAGE.md` fills in the output blocks and stores the pictures. Look at them.
"""

import pytest

from tests.docs.pages import IMAGES, PAGES, ROOT, anchors, links, pictures, run_examples

# Taken in a browser, so no example makes them.
SCREENSHOTS = {"explorer.png", "panel.png", "panel-compare.png", "panel-probe.png", "panel-study.png"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


@each_page
def test_examples_give_the_outputs_and_pictures_shown(page, tmp_path):
    for example in run_examples(page, tmp_path):
        if example.shown is not None:
            assert example.printed == example.shown
    made = {file.name for file in tmp_path.iterdir()}
    assert {picture.name for picture in pictures(page)} <= made | SCREENSHOTS


@each_page
def test_links_and_anchors_resolve(page):
    for file, anchor in links(page):
        assert file.exists()
        if anchor:
            assert anchor in anchors(file), file


def test_every_page_and_picture_is_linked():
    linked = {file for page in PAGES for file, _ in links(page) if file != page}
    assert {*PAGES[1:], *IMAGES.iterdir()} <= linked


def test_a_marked_block_is_compiled_but_not_run(tmp_path):
    page = tmp_path / "page.md"
    marked = "<!-- not run: it needs a card -->\n```python\n{}\n```\n"
    page.write_text("```python\nx = 2\n```\n\n" + marked.format("x = 3") + "\n```python\nprint(x)\n```\n")
    assert [example.printed for example in run_examples(page, tmp_path)] == ["", None, "2\n"]
    page.write_text(marked.format("x = = 3"))
    with pytest.raises(SyntaxError):
        run_examples(page, tmp_path)
