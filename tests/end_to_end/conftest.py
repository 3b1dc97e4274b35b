import shutil

import pytest
from playwright.sync_api import sync_playwright

from support.harness import PATIENCE_SECONDS, lacking
from support.servers.postgres import postgres_server


@pytest.fixture
def postgres():
    """The URL of a new server on loopback."""
    with postgres_server() as server:
        yield server.url()


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or lacking("Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic", "--disable-gpu"])
        page = browser.new_page(viewport={"width": 1500, "height": 950})
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        # Dagster's UI asks other hosts for news and fonts.
        page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
        yield page
        browser.close()
