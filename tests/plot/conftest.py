import os
import shutil

import pytest

HOW_TO_GET = (
    "needs Chromium: `apt-get install chromium` on Debian, or set MECHPROBE_CHROMIUM to the path "
    "of any Chromium or Chrome"
)
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
    chosen = os.environ.get("MECHPROBE_CHROMIUM")
    program = next(filter(None, map(shutil.which, [chosen] if chosen else names)), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(HOW_TO_GET)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=OFFLINE)
        yield chromium
        chromium.close()


@pytest.fixture
def visit(browser):
    """Open a file offline. The test fails if the page logs an error or asks for anything else."""
    context = browser.new_context(offline=True, viewport={"width": 1366, "height": 768})
    faults, opened = [], set()
    context.on("request", lambda r: r.url.split("#")[0] in opened or faults.append(r.url))
    context.on("console", lambda m: m.type in ("error", "warning") and faults.append(m.text))
    context.on("weberror", lambda error: faults.append(error.error))

    def open_page(path):
        opened.add(path.as_uri())
        page = context.new_page()
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert faults == []
