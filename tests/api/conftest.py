import pytest

from ..helpers import needs_module, needs_program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    playwright = needs_module("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        playwright.expect.set_options(timeout=20_000)
        yield driver.chromium.launch(executable_path=needs_program("chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    """A tab in which no script may fail."""
    faults = []
    with browser.new_context(locale="en-GB") as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        yield page
    assert faults == []
