import pytest

from tests.dashboard.support import installed
from tests.support.waiting import PATIENCE

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture
async def page():
    """In headless Chromium. A test fails if the page's scripts raise."""
    # The first tier has no use for Playwright, which is slow to load.
    from playwright.async_api import async_playwright, expect

    program, faults = installed("chromium", "chromium-browser"), []
    expect.set_options(timeout=2 * PATIENCE * 1000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=FLAGS)
        size = {"width": 1200, "height": 700}
        # The tests' certificates are their own authority.
        page = await browser.new_page(viewport=size, ignore_https_errors=True)
        page.set_default_timeout(2 * PATIENCE * 1000)
        page.on("pageerror", lambda error: faults.append(error.message))
        yield page
        await browser.close()
    assert faults == []
