import shutil

import pytest

from support import require

OURS = ("http://127.0.0.1:", "data:")
QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]


@pytest.fixture(scope="module")
def chromium():
    """Its program and arguments."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    require(program, "Chromium on PATH")
    return program, QUIET


@pytest.fixture(scope="module")
def browser(chromium):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium[0], args=chromium[1]) as launched:
        yield launched


@pytest.fixture
def page(browser):
    """The test fails on a script's error, a dialog, a breach of the content policy or a request to another host."""
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    with browser.new_context(http_credentials={"username": "anyone", "password": "the-users-own-key"}) as context:
        opened, faults = context.new_page(), []
        opened.on("pageerror", faults.append)
        opened.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        opened.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        opened.on("request", lambda request: request.url.startswith(OURS) or faults.append(request.url))
        yield opened
    assert faults == []
