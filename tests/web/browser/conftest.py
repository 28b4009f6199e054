import pytest
from browsing import TIMEOUT_MS, open_browser_page
from playwright.sync_api import expect, sync_playwright


@pytest.fixture(scope="package")
def browser(program):
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=["--no-sandbox"])


@pytest.fixture
def page(browser, client):
    """A page on the server that `client` uses."""
    with open_browser_page(browser, client.address) as page:
        yield page
