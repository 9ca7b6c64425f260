"""A report in a real browser, with no network."""

import shutil
from contextlib import contextmanager

import pytest

QUIET = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


@contextmanager
def opened_page(path):
    """It must load nothing else, run nothing, and fit a wide and a narrow screen."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page(offline=True), []
        for event in ("request", "dialog", "pageerror", "console"):
            page.on(event, lambda what: events.append(getattr(what, "url", what)))
        page.goto(path.as_uri())
        assert events == [path.as_uri()] and page.locator("script, img").count() == 0
        for width in (1280, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        yield page
