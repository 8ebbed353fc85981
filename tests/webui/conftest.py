import tempfile
import threading

import pytest

import workbench as wb
from tests.support.browser import Browser, browser, chromium  # noqa: F401
from workbench.engine.runner import Runner
from workbench.models.family import Family
from workbench.runtime.run import Run


@pytest.fixture(scope="module", autouse=True)
def _keep_panel_folders_together(tmp_path_factory):
    pytest.importorskip("gradio")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("panels")))
        yield


@pytest.fixture
def endless(monkeypatch):
    """No model has a stop token, so an answer runs on until it is stopped."""
    monkeypatch.setattr(Family, "stop_token_ids", property(lambda _: frozenset()))


@pytest.fixture(scope="module")
def panel(shapes, _keep_panel_folders_together):
    with wb.panel(shapes) as running:
        yield running


@pytest.fixture(scope="module")
def profile(chromium):  # noqa: F811
    opened = Browser(chromium, permissions=["clipboard-read", "clipboard-write"])

    # What the panel's content policy blocks never becomes a request, so it shows only here.
    def note(message):
        if message.type == "error" and "ERR_INTERNET_DISCONNECTED" not in message.text:  # a test's doing
            opened.errors.append(message.text)

    opened.context.on("console", note)
    yield opened
    opened.close()


@pytest.fixture
def visit(profile):
    """Opens a tab. Afterwards, no page may have failed or asked for anything outside."""
    from tests.webui.screen import Screen

    before = profile.context.pages
    yield lambda panel: Screen(profile.open(panel.url))
    for page in set(profile.context.pages) - set(before):
        page.close()
    problems, profile.outside[:], profile.errors[:] = profile.outside + profile.errors, [], []
    assert problems == []


@pytest.fixture(scope="module")
def _shared_screen(profile, panel):
    from tests.webui.screen import Screen

    return Screen(profile.open(panel.url))


@pytest.fixture
def screen(_shared_screen, visit):
    """An empty tab. A module's tests share its page."""
    _shared_screen.start_over()
    return _shared_screen


@pytest.fixture
def prompts_run(monkeypatch):
    """The prompt of each request that is prepared for the engine."""
    prompts, prepare = [], Run.prepare

    def recording(*args, **more):
        run = prepare(*args, **more)
        prompts.append(run.prompt)
        return run

    monkeypatch.setattr(Run, "prepare", recording)
    return prompts


class Brake:
    """Holds the engine back, so that an answer takes as long as a test needs."""

    def __init__(self):
        self._changed, self._steps_left = threading.Condition(), float("inf")

    def hold(self, after_steps=0):
        with self._changed:
            self._steps_left = after_steps
            self._changed.notify_all()

    def release(self):
        self.hold(float("inf"))

    def before_step(self):
        with self._changed:
            self._changed.wait_for(lambda: self._steps_left > 0)
            self._steps_left -= 1


@pytest.fixture
def slowed(shapes, monkeypatch):
    """`slowed.hold(n)` pauses the models after n steps, until `release()` or until an answer is stopped."""
    brake, execute, engine = Brake(), Runner.execute, type(shapes._runtime.engine)
    abort = engine.abort
    monkeypatch.setattr(
        Runner, "execute", lambda *args, **more: brake.before_step() or execute(*args, **more)
    )
    monkeypatch.setattr(engine, "abort", lambda *args: (abort(*args), brake.release()))
    yield brake
    brake.release()
