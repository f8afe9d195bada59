import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.browser import Tab, chromium
from tests.support.corral import ADMIN_KEY


# Not for the whole session: while Playwright runs, its event loop keeps async tests from starting theirs.
@pytest.fixture(scope="module")
def playwright():
    expect.set_options(timeout=60_000)
    with sync_playwright() as started:
        yield started


@pytest.fixture
def open_tab(playwright):
    tabs = []

    def open_(corral, **options):
        tabs.append(Tab(browser, corral.url, **options))
        return tabs[-1]

    with chromium(playwright) as browser:
        yield open_
    assert [problem for tab in tabs for problem in tab.problems] == []


@pytest.fixture
def tab(guarded, open_tab):
    return open_tab(guarded).sign_in(ADMIN_KEY)
