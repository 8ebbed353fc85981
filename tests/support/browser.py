"""Headless Chromium that can reach loopback and nothing else.

Import the fixtures where they are needed: `from tests.support.browser import browser, chromium`. Then
`browser.open(url)` gives a Playwright page, and `browser.outside` lists the requests that were refused.
"""

import os
import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
LOOPBACK = ("127.0.0.1", "localhost", "::1", "hub.localhost", "colab.localhost")  # Chromium resolves them
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # Routes do not see preconnects or the browser's own traffic, so no other name may resolve either.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost, EXCLUDE *.localhost",
]
VIEWPORT = {"width": 1360, "height": 900}
TIMEOUT_MS = 15_000


def is_outside(url):
    parts = urlsplit(url)
    return parts.scheme in ("http", "https", "ws", "wss") and parts.hostname not in LOOPBACK


class Browser:
    """A profile of its own. Its pages are tabs: they share cookies and storage."""

    def __init__(self, chromium, **options):
        from playwright.sync_api import expect

        self.outside = []  # addresses that a page asked for and did not get
        self.errors = []  # exceptions that a page's scripts did not catch
        options.setdefault("viewport", VIEWPORT)
        self.context = chromium.new_context(service_workers="block", **options)
        self.context.set_default_timeout(TIMEOUT_MS)
        expect.set_options(timeout=TIMEOUT_MS)
        self.context.route(is_outside, self._refuse)
        self.context.on("weberror", lambda event: self.errors.append(str(event.error)))

    def open(self, url):
        page = self.context.new_page()
        page.on("websocket", lambda socket: is_outside(socket.url) and self.outside.append(socket.url))
        page.goto(url)
        return page

    def close(self):
        self.context.close()

    def _refuse(self, route):
        self.outside.append(route.request.url)
        route.abort()


@contextmanager
def launch():
    """The browser on PATH. Without one a test is skipped, except in CI, where it fails."""
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    program = next(filter(None, map(shutil.which, PROGRAMS)), None)
    if program is None:
        give_up(f"none of {', '.join(PROGRAMS)} is on PATH: install Chromium to run the browser tests")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        give_up("playwright is not installed: it is part of the dev extra")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


# Playwright keeps an event loop running in this thread, which would break asyncio.run in other modules.
@pytest.fixture(scope="module")
def chromium():
    with launch() as launched:
        yield launched


@pytest.fixture
def browser(chromium):
    opened = Browser(chromium)
    yield opened
    opened.close()
