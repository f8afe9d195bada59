import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.browser import Tab, launch_chromium
from tests.support.corral import ADMIN_KEY


# Not for the whole session: while Playwright runs, its event loop keeps async tests from starting theirs.
@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright, launch_chromium(playwright) as launched:
        yield launched


@pytest.fixture
def open_tab(browser):
    tabs = []

    def open_(corral, **options):
        tabs.append(Tab(browser, corral.url, **options))
        return tabs[-1]

    yield open_
    for tab in tabs:
        tab.page.context.close()
    assert [problem for tab in tabs for problem in tab.problems] == []


@pytest.fixture
def tab(guarded, open_tab):
    return open_tab(guarded).sign_in(ADMIN_KEY)
