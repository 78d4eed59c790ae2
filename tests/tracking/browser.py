"""MLflow's UI in headless Chromium. The README's picture: python -m tests.tracking.browser URL FILE"""

import shutil
import sys
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

SCREEN = {"width": 1366, "height": 768}
_OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def opened(url):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE)
        page = browser.new_page(viewport=SCREEN)
        page.set_default_timeout(60_000)
        page.goto(url)
        yield page


def chart(page, title):
    """The card with this title, once its line is drawn."""
    card = page.locator("[data-testid=experiment-view-compare-runs-card]").filter(has_text=title).first
    card.locator(".scatterlayer .js-line").first.wait_for(state="attached")
    return card


if __name__ == "__main__":
    with opened(sys.argv[1]) as page:
        chart(page, "0 main/return")
        page.wait_for_timeout(3000)
        page.screenshot(path=sys.argv[2])
