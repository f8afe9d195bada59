"""Several windows of one browser, and small ones."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE
from tests.support.corral import ADMIN_KEY


@pytest.mark.parametrize("script", ["", "delete Navigator.prototype.locks"], ids=["secure", "plain http"])
def test_seven_windows_stay_live_and_leave_connections_for_forms(corral, open_tab, http_engine, script):
    first = open_tab(corral)
    first.page.context.add_init_script(script)
    windows = [open_tab(corral, context=first.page.context) for _ in range(7)]
    for window in windows:
        window.page.goto("/ui/workers")
    first.page.goto("/ui/workers/add")
    first.fill("URLs", url := http_engine().url)
    first.press("Add")
    first.sees("is now ready")
    for window in windows:
        window.sees(url)


def test_other_windows_follow_a_sign_in_and_revoking_ones_own_key_warns(guarded, tab, open_tab, http_engine):
    bob, other = guarded.make_key("bob", "admin"), open_tab(guarded, context=tab.page.context)
    for one in (tab, other):
        one.allow_error("401")
    other.page.goto("/ui/workers/add")
    other.fill("URLs", http_engine().url)
    tab.sign_in(bob["key"])
    other.is_told("You are now signed in as bob")
    expect(other.page.get_by_role("banner")).to_contain_text("bob")
    other.press("Add")
    other.sees("is now ready")
    assert guarded.events("worker.added")[0]["actor"] == "bob"

    tab.follow("Keys")
    tab.press("Revoke bob")
    expect(tab.page.get_by_role("dialog")).to_contain_text("you will be signed out")
    tab.confirm("Revoke")
    tab.sees("The key 'bob' was revoked")
    expect(other.page.locator("#connection")).to_contain_text("The key 'bob' was revoked")
    tab.sign_in(ADMIN_KEY)
    expect(other.page.locator("#connection")).to_be_empty()
    other.press("Sign out")
    other.sees_heading("Sign in")
    expect(tab.page.locator("#connection")).to_contain_text("someone signed out in another window")

    # The sign-in page has no live updates, so its token is out of date after this.
    other.allow_error("403")
    tab.sign_in(ADMIN_KEY)
    other.fill("Admin or viewer key", ADMIN_KEY)
    other.press("Sign in")
    other.sees_heading("Overview")


def test_a_phone_has_sign_out_and_time_zones_and_an_unknown_address_has_the_menu(tab):
    tab.allow_error("404")
    tab.page.set_viewport_size({"width": 844, "height": 390})
    tab.page.goto("/ui/workers/no/such/page")
    expect(tab.page.get_by_role("button", name="Sign out")).to_be_in_viewport(ratio=1)
    tab.page.set_viewport_size(PHONE)
    tab.follow("Events")
    expect(tab.page.get_by_role("cell").first).to_contain_text("UTC")
