"""The magics, both widgets and the embedded panel, in JupyterLab in headless Chromium."""

import base64
import io
import shutil

import numpy as np
import pytest
from PIL import Image

pytest.importorskip("jupyterlab")
pytest.importorskip("jupyter_server_proxy")
pytest.importorskip("gradio")
expect = pytest.importorskip("playwright.sync_api").expect

import workbench as wb  # noqa: E402
from tests.notebook.lab import PREFIX, command, execute, running_lab  # noqa: E402
from tests.support.browser import Browser, chromium  # noqa: E402, F401
from tests.support.dragging import drag  # noqa: E402
from tests.support.scenes import find_task  # noqa: E402

PICTURE, PROMPT, SHAPE = find_task(3)
FRAMES = [PICTURE.rotate(60 * step).resize((112, 112)) for step in range(6)]
HOSTILE = "<img src=x onerror=window.ran=1> **b** $a+b$ {7*7}"
SYSTEMS = ["", "Be brief.", "You are a helpful assistant who takes care over every box.", HOSTILE]
NOTICE_PROGRESS = """
new MutationObserver(() => (window.sawProgress ||= /Sweep: +50%/.test(document.body.textContent)))
  .observe(document.body, { childList: true, subtree: true })
"""
HOLD_THE_ANSWER = """
import itertools, threading
from workbench.engine.runner import Runner
go_on, steps, execute = threading.Event(), itertools.count(), Runner.execute
Runner.execute = lambda *args, **more: (next(steps) < 6 or go_on.wait()) and execute(*args, **more)
"""
CELLS = {
    "load": "%load_ext workbench\nimport workbench as wb\n%wb_load shapes --device cpu",
    "ask": f'%%wb_ask "my scene.png" --into r\n{PROMPT}',
    "explorer": "wb.explore(r)",
    "several": "frames = [f'{step}.png' for step in range(6)]\n"
    f"wb.explore(llm.ask(['my scene.png', frames], {HOSTILE!r}, max_tokens=140, ignore_eos=True), 0)",
    # This model has no sink by the usual measure.
    "sinks": "from unittest.mock import patch\n"
    "with patch('workbench.inspect.attention.combine._SINK_TIMES', 1.5):\n    display(wb.explore(r, 1))",
    "comparison": f"wb.compare(llm, 'my scene.png', {PROMPT!r}, max_pixels=[4 * 28 * 28, None])",
    "hostile": f'%%wb_ask "my scene.png" --max-tokens 2\n{HOSTILE}',
    "sweep": f'%%wb_sweep "my scene.png" --max-tokens 2\n{HOSTILE}\n=1+1',
    "panel": "%wb_panel --into local",
    "four": f"wb.compare(llm, 'my scene.png', 'Hi', max_tokens=1, top_k=[1, 2, 3, 4], system={SYSTEMS!r})",
    # A bar appears after a second.
    "progress": "import time\n"
    "s = llm.sweep(None, 'Hi', seed=[0, 1], temperature=1, max_tokens=1,"
    " score=lambda cell: time.sleep(1.1) or 0)",
    "hub": f"%env JUPYTERHUB_SERVICE_PREFIX={PREFIX}\n%wb_panel --into hub",
    # The server answers there as it does when it has no proxy.
    "no proxy": f"%env JUPYTERHUB_SERVICE_PREFIX={PREFIX}bare/\n%wb_panel --into bare",
    "error": "%%wb_ask missing.png\nHi",
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    PICTURE.save(folder / "my scene.png")
    for step, frame in enumerate(FRAMES):
        frame.save(folder / f"{step}.png")
    with running_lab(folder) as started:
        started.write("live.ipynb", CELLS.values())
        yield started


@pytest.fixture(scope="module")
def profile(chromium, lab):  # noqa: F811
    opened = Browser(chromium)
    yield opened
    opened.close()
    assert (opened.outside, opened.errors) == ([], [])


@pytest.fixture(scope="module")
def page(lab, profile):
    opened = lab.open(profile, "live.ipynb")
    opened.evaluate(NOTICE_PROGRESS)
    command(opened, "notebook:run-all-cells")
    return opened


def output(page, name):
    cell = page.locator(".jp-Notebook .jp-CodeCell").nth(list(CELLS).index(name))
    cell.scroll_into_view_if_needed()
    return cell.locator(".jp-OutputArea")


def drawn_map(explorer):
    data = explorer.locator(".wbx-map").evaluate("canvas => canvas.toDataURL()").partition(",")[2]
    return Image.open(io.BytesIO(base64.b64decode(data))).convert("RGB")


def assert_draws(explorer, state, looked, step=None):
    """`state` is token, layer, head, picture and frame. The browser's map must look like Python's."""
    from workbench.viz import draw_heat

    expect(explorer).to_have_attribute("data-shown", state)
    ours = drawn_map(explorer)
    picture, grids = (PICTURE, looked.grid[None]) if step is None else (FRAMES[2 * step], looked.grids[1])
    limits = float(grids.min()), float(grids.max())

    def distance(grid):
        theirs = draw_heat(picture, grid, limits=limits)
        a, b = (np.asarray(image.resize((32, 32), Image.Resampling.BOX), float) for image in (ours, theirs))
        return np.abs(a - b).mean()

    grid = grids[step or 0].numpy()
    assert distance(grid) < min(6, distance(grid[::-1, ::-1]))


def test_ask_leaves_one_card(page, shapes):
    expect(output(page, "ask").locator(".wb-answer")).to_have_text([shapes.ask(PICTURE, PROMPT).text])
    expect(output(page, "ask").locator("img")).to_be_visible()
    expect(output(page, "error")).to_contain_text("UsageError: %%wb_ask: Cannot open 'missing.png'")
    expect(output(page, "error")).not_to_contain_text("Traceback")


def test_hover_click_and_choose_a_head(page, shapes):
    result, explorer = shapes.ask(PICTURE, PROMPT), output(page, "explorer").locator(".wbx")
    tokens = explorer.locator(".wbx-token")
    expect(tokens).to_have_text(result.tokens)
    expect(output(page, "explorer").locator(".wb-spare")).to_be_hidden()
    tokens.nth(2).hover()
    assert_draws(explorer, "2,,,0,0", result.attention(2))
    expect(explorer.locator(".wbx-facts")).to_contain_text(f"{result.attention(2).image_share:.0%}")
    # The map is drawn within the event itself, so no message to the kernel can be involved.
    enter = "t => (t.dispatchEvent(new Event('pointerenter')), t.closest('.wbx').dataset.shown)"
    assert tokens.nth(7).evaluate(enter) == "7,,,0,0"

    tokens.nth(6).click()
    explorer.get_by_label("Map").select_option("paths")
    expect(explorer.locator(".wbx-caption")).to_contain_text("Saliency")
    assert_draws(explorer, "6,,,0,0", result.saliency(6))
    explorer.get_by_label("Map").select_option("")
    explorer.get_by_label("Layer").select_option("1")
    explorer.get_by_label("Head").select_option("2")
    assert_draws(explorer, "6,1,2,0,0", result.attention(6, 1, 2, method="raw"))
    explorer.locator(".wbx-heads").click(position={"x": 55, "y": 5})
    assert_draws(explorer, "6,2,0,0,0", result.attention(6, 2, 0, method="raw"))

    shades = tokens.evaluate_all("all => all.map(t => parseFloat(t.style.background.split(',')[3]))")
    np.testing.assert_allclose(
        shades, [0.7 * (1 - c.probability) for c in result.confidence().tokens], atol=0.02
    )


def test_keys_in_the_explorer_do_not_reach_the_notebook(page):
    explorer = output(page, "explorer").locator(".wbx")
    explorer.locator(".wbx-token").nth(3).click()
    page.evaluate("fired = []; jupyterapp.commands.commandExecuted.connect((_, { id }) => fired.push(id))")
    for key in "ArrowRight", "ArrowRight", "ArrowLeft", "ArrowDown", "ArrowUp":
        page.keyboard.press(key)
    expect(explorer.locator(".wbx-facts")).to_contain_text("Token 4")
    explorer.get_by_label("Layer").press("1")
    explorer.get_by_label("Layer").press("ArrowUp")
    expect(explorer.get_by_label("Layer")).to_have_value("0")
    for key in "ArrowDown", "ArrowDown", "Shift+ArrowRight":
        explorer.get_by_role("application").press(key)
    expect(explorer.locator(".wbx-actions")).to_contain_text("Region 240, 195, 420, 315")
    page.keyboard.press("Escape")
    expect(explorer.get_by_role("button", name="Cover")).to_be_disabled()
    page.keyboard.press("Control+s")
    page.wait_for_function("fired.length")
    assert page.evaluate("fired") == ["docmanager:save"]


def test_the_live_map_has_its_crosses_where_the_drawn_map_has(page, shapes, monkeypatch):
    monkeypatch.setattr("workbench.inspect.attention.combine._SINK_TIMES", 1.5)
    result, explorer = shapes.ask(PICTURE, PROMPT), output(page, "sinks").locator(".wbx")
    expect(explorer).to_have_attribute("data-shown", "1,,,0,0")
    looked, tokens = result.attention(1), result.layout.tokens((0, 0, *PICTURE.size))
    for picture in looked.draw(), drawn_map(explorer):
        zoom = picture.width / PICTURE.width
        centres = (zoom * np.reshape(result.layout.box(token), (2, 2)).mean(0) for token in tokens)
        crossed = [token for token, xy in zip(tokens, centres) if min(picture.getpixel(tuple(xy))) > 245]
        assert crossed == looked.sinks != []


def test_drag_a_region_and_cover_or_hide_it(page, shapes):
    result, explorer = shapes.ask(PICTURE, PROMPT), output(page, "explorer").locator(".wbx")
    region = drag(explorer.locator("wb-region"), (240, 170, 20, 4))
    assert region == pytest.approx((20, 4, 240, 170), abs=2)
    for button, edit in ("Cover", wb.occlude), ("Hide from attention", wb.knockout):
        explorer.get_by_role("button", name=button).press("Enter")
        edited = result.but(edit(region))
        assert edited.text != result.text
        expect(explorer.locator(".wbx-said")).to_have_text([result.text, edited.text, edited.control.text])
        expect(explorer.get_by_role("button", name=button)).to_be_enabled()
    expect(explorer.locator(".wbx-outcome img")).to_have_count(3)
    expect(explorer.locator(".wbx-stale")).to_have_count(0)
    explorer.get_by_role("application").press("ArrowRight")
    expect(explorer.locator(".wbx-stale")).to_be_visible()


def test_pictures_frames_and_a_second_page(page, shapes):
    result = shapes.ask([PICTURE, FRAMES], HOSTILE, max_tokens=140, ignore_eos=True)
    explorer = output(page, "several").locator(".wbx")
    expect(explorer.get_by_label("Frame")).to_be_hidden()
    explorer.get_by_label("Layer").select_option("0")
    explorer.get_by_label("Picture").select_option("video 1")
    assert_draws(explorer, "0,0,,1,0", result.attention(0, 0, method="raw"), step=0)
    explorer.get_by_label("Frame").fill("2")
    assert_draws(explorer, "0,0,,1,2", result.attention(0, 0, method="raw"), step=2)
    explorer.locator(".wbx-token").nth(135).click()
    assert_draws(explorer, "135,0,,1,2", result.attention(135, 0, method="raw"), step=2)


def test_the_comparison_follows_its_controls(page, shapes):
    comparison = output(page, "comparison").locator(".wb-compare")
    texts = [shapes.ask(PICTURE, PROMPT, max_pixels=n * 28 * 28).text for n in (4, 9, 64)]
    assert len(set(texts)) == 3
    expect(comparison.locator(".wb-answer")).to_have_text([texts[0], texts[2]])
    comparison.get_by_role("slider").first.press("ArrowRight")
    expect(comparison.locator(".wb-answer")).to_have_text(texts[1:])
    comparison.get_by_label("Prompt").last.fill(f"What color is the {SHAPE.kind}?")
    comparison.get_by_label("Prompt").last.press("Enter")
    expect(comparison.locator(".wb-answer")).to_have_text([texts[1], SHAPE.color])


def test_four_columns_fit_and_show_every_setting_that_varies(page):
    columns = output(page, "four").locator(".wb-column")
    for column, top_k, system in zip(columns.all(), "1234", ["''", *SYSTEMS[1:]], strict=True):
        expect(column.locator(".wb-label")).to_have_text([f"top_k {top_k}", f"system {system}"])
    for width in 860, 1360:
        page.set_viewport_size({"width": width, "height": 900})
        page.wait_for_function(
            """area => [...area.querySelectorAll('.wb-column')].every((column, _, [first]) => {
                const { top, right } = column.getBoundingClientRect();
                return top === first.getBoundingClientRect().top && column.scrollWidth <= column.clientWidth
                    && right <= Math.min(innerWidth, area.getBoundingClientRect().right);
            })""",
            arg=output(page, "four").element_handle(),
        )
        shot(page, output(page, "four"), f"four{width}")


def shot(page, where, name):
    where.screenshot(path=f"/tmp/lab/{name}.png")


def test_upload_ask_and_compare_in_the_embedded_panel(page, lab, shapes):
    answer = shapes.ask(PICTURE, PROMPT).text
    panel = output(page, "panel").frame_locator("iframe")
    expect(panel.locator("#wb-upload [data-ready]")).to_be_attached()
    panel.get_by_label("Add pictures or video").set_input_files(lab.folder / "my scene.png")
    expect(panel.locator("#wb-viewer .caption b")).to_have_text("my scene.png")
    panel.locator("#wb-composer textarea").fill(PROMPT)
    panel.get_by_role("button", name="Ask", exact=True).click()
    expect(panel.locator("#wb-transcript .answer:not(.writing)")).to_have_text(answer)

    panel.get_by_role("tab", name="Compare").click()
    panel.get_by_label("Prompt A").fill(PROMPT)
    panel.get_by_label("Prompt B").fill(f"What color is the {SHAPE.kind}?")
    panel.get_by_role("button", name="Run side by side").click()
    expect(panel.locator(".card .answer")).to_have_text([answer, SHAPE.color])


def test_upload_and_stream_through_the_hubs_proxy(page, lab, shapes):
    answer, panel = shapes.ask(PICTURE, PROMPT).text, output(page, "hub").frame_locator("iframe")
    expect(panel.locator("#wb-upload [data-ready]")).to_be_attached()
    address = panel.locator("body").evaluate("() => location.href")
    assert address.startswith(f"{lab.url}proxy/")
    expect(output(page, "hub").get_by_role("link", name="in a tab")).to_have_attribute("href", address)
    panel.get_by_label("Add pictures or video").set_input_files(lab.folder / "my scene.png")
    expect(panel.locator("#wb-viewer .caption b")).to_have_text("my scene.png")
    execute(page, HOLD_THE_ANSWER)
    try:
        panel.locator("#wb-composer textarea").fill(PROMPT)
        panel.get_by_role("button", name="Ask", exact=True).click()
        expect(panel.locator("#wb-transcript .writing")).to_contain_text(answer[:4])
    finally:
        execute(page, "go_on.set()")
    expect(panel.locator("#wb-transcript .answer:not(.writing)")).to_have_text(answer)
    shot(page, output(page, "hub"), "hub")


def test_a_hub_without_the_proxy_says_what_to_do(page):
    expect(output(page, "no proxy")).to_contain_text("pip install jupyter-server-proxy")
    expect(output(page, "no proxy").locator("iframe")).to_have_count(0)
    shot(page, output(page, "no proxy"), "noproxy")


def test_text_stays_text(page):
    expect(output(page, "several").locator(".wbx-prompt")).to_have_text(HOSTILE)
    expect(output(page, "hostile").locator(".wb-prompt")).to_have_text(HOSTILE)
    expect(output(page, "sweep").locator(".wb-asked")).to_have_text([HOSTILE, "=1+1"])
    assert page.locator("img[src=x], mjx-container").count() == 0
    assert page.evaluate("window.ran") is None


@pytest.fixture(scope="module")
def saved(page, lab):
    """A copy of the notebook, whose panels have stopped. The tests that use it come last."""
    execute(page, "for panel in local, hub, bare: panel.close()")
    command(page, "docmanager:save")
    return shutil.copy(lab.folder / "live.ipynb", lab.folder / "saved.ipynb")


def assert_only_stills(area):
    for name, pictures in ("explorer", 1), ("comparison", 2), ("four", 4):
        expect(area(name).locator("img:visible")).to_have_count(pictures)
        expect(area(name).get_by_text("model not found")).to_be_hidden()
    expect(area("four").locator(".wb-label:visible", has_text="top_k")).to_have_count(4)
    expect(area("progress")).to_have_text("")
    for name in "panel", "hub":
        expect(area(name).get_by_text("Run the cell to start it")).to_be_visible()
        expect(area(name).locator("iframe")).to_have_count(0)


def test_a_saved_notebook_reopens_cleanly_under_a_new_kernel(page, saved, lab, profile):
    assert page.evaluate("window.sawProgress")
    reopened = lab.open(profile, saved.name)
    expect(output(reopened, "panel")).to_contain_text("ssh -L")  # so it has looked for the panel
    assert_only_stills(lambda name: output(reopened, name))
    reopened.set_viewport_size({"width": 1100, "height": 1500})
    output(reopened, "hub")
    reopened.screenshot(path="/tmp/lab/reopened.png")
    reopened.close()


def test_a_saved_notebook_exports_cleanly_and_asks_for_nothing(saved, profile):
    from nbconvert import HTMLExporter

    exported, requests = profile.open("about:blank"), []
    exported.on("request", lambda request: requests.append(request.url))
    # Left as they are, these two would fetch scripts from a public host.
    exported.set_content(HTMLExporter(mathjax_url="", require_js_url="").from_filename(saved)[0])
    cells = exported.locator(".jp-CodeCell")
    assert_only_stills(lambda name: cells.nth(list(CELLS).index(name)).locator(".jp-OutputArea"))
    exported.screenshot(path="/tmp/lab/export.png", full_page=True)
    assert requests == []
