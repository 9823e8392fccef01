import os
import shutil

import pytest

import mechprobe as mp
from tests.plot.pages import drawn

HOW_TO_GET = (
    "needs Chromium: `apt-get install chromium` on Debian, or set MECHPROBE_CHROMIUM to the path "
    "of any Chromium or Chrome"
)
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if firefox := os.environ.get("MECHPROBE_FIREFOX"):
        # Headless, Firefox says that it has no mouse, and the page then shows no tooltips.
        mouse = {"ui.primaryPointerCapabilities": 6, "ui.allPointerCapabilities": 6}
        with sync_playwright() as playwright:
            yield playwright.firefox.launch(
                channel="moz-firefox", executable_path=firefox, firefox_user_prefs=mouse
            )
        return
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
    faults, opened, contexts = [], set(), []

    def requested(request):
        if request.url.split("#")[0] not in opened and not request.url.startswith("blob:"):
            faults.append(request.url)

    def open_page(path, address="", **options):
        usual = {"offline": True, "viewport": {"width": 1366, "height": 768}}
        contexts.append(context := browser.new_context(**usual | options))
        context.set_default_timeout(120_000)  # A report has loaded only once it is drawn.
        context.on("request", requested)
        context.on("console", lambda m: m.type in ("error", "warning") and faults.append(m.text))
        context.on("weberror", lambda error: faults.append(error.error))
        opened.add(path.as_uri())
        page = context.new_page()
        page.goto(path.as_uri() + address)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def open_report(visit, tmp_path):
    def open_page(results, address="", **options):
        return drawn(visit(mp.report(results, tmp_path / "report.html"), address, **options))

    return open_page
