import tempfile
import threading

import pytest

import workbench as wb
from tests.support.browser import browser, chromium  # noqa: F401
from workbench.engine.runner import Runner
from workbench.models.family import Family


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


@pytest.fixture
def visit(browser):  # noqa: F811
    """Opens a tab. Afterwards, no page may have failed or asked for anything outside."""
    from tests.webui.screen import Screen

    logged = []
    browser.context.grant_permissions(["clipboard-read", "clipboard-write"])
    # What the panel's content policy blocks never becomes a request, so it shows only here.
    browser.context.on("console", lambda message: message.type == "error" and logged.append(message.text))
    yield lambda panel: Screen(browser.open(panel.url))
    failures = [
        text for text in logged if "ERR_INTERNET_DISCONNECTED" not in text
    ]  # which a test brought about
    assert (browser.outside, browser.errors, failures) == ([], [], [])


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
