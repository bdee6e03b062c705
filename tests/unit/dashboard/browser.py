import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE = 300_000
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def launch(playwright):
    """The system's Chromium, with none of its own connections. Playwright turns the sandbox off itself."""
    chromium = shutil.which("chromium")
    assert chromium, "There is no chromium on PATH; .ci/install-browser installs it."
    return playwright.chromium.launch(executable_path=chromium, args=_FLAGS, timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield launch(playwright)


@contextmanager
def only_this_page(browser, address):
    """Any request but for the file and its --watch scripts, any console message and any exception fails the test."""
    problems = []

    def only_the_file(route):
        if route.request.url.split("#")[0] == address or route.request.url.startswith(f"{address}.live/"):
            route.continue_()
        else:
            problems.append(route.request.url)
            route.abort()

    with browser.new_context(offline=True, viewport={"width": 1400, "height": 900}) as context:
        context.set_default_timeout(PATIENCE)
        context.route("**/*", only_the_file)
        page = context.new_page()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.stack))
        yield page
    assert not problems
