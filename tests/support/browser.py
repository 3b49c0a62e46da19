"""Chromium, for the dashboard and the portal. Import the fixtures `browser` and `page` into a test module."""

import socket
import threading
from contextlib import contextmanager

import pytest
import uvicorn
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from tests.support.validators import validator

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: while Playwright is open, its event loop keeps async tests from running."""
    program = validator("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """Far from UTC. Fails the test on a script error, or a request to anywhere but this machine."""
    faults, ours = [], ("http://127.0.0.1:", "https://127.0.0.1:")
    with browser.new_context(timezone_id="Asia/Kathmandu", ignore_https_errors=True) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(ours) or faults.append(sent.url))
        yield page
    assert faults == []


@contextmanager
def serving(app, **options):
    """The address of an ASGI app. `options` are uvicorn's."""
    config = uvicorn.Config(app, log_config=None, loop="asyncio", timeout_graceful_shutdown=1, **options)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"{'https' if config.is_ssl else 'http'}://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            thread.join()


def violations(page):
    """What axe, the accessibility checker, objects to."""
    # On a slow machine the page may be dimmed as out of date while it is checked.
    page.evaluate("Object.assign(document.getElementById('content').style, {opacity: 1, filter: 'none'})")
    found = Axe().run(page, options={"resultTypes": ["violations"], "preload": False}).response["violations"]
    return [
        (each["id"], node["html"][:200], node["failureSummary"]) for each in found for node in each["nodes"]
    ]
