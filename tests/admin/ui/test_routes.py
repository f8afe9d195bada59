"""The Routes page, and routes in the fleet editor."""

from playwright.sync_api import expect


def test_a_route_is_declared_and_its_live_shares_follow_the_traffic(guarded, tab, http_engine):
    first, _ = (guarded.add(http_engine(models=[name]).url) for name in ("chat-v1", "small"))
    tab.page.goto("/ui/routes")
    tab.sees("No routes yet")
    tab.follow("fleet file")
    tab.fill("Fleet file (YAML or JSON)", "routes: {<b>chat: {split: {chat-v1: 1}, fallback: [small, smal]}}")
    tab.press("Show the difference")
    tab.sees("1 route to change")
    tab.sees("Did you mean 'small'?")
    tab.press("Apply")
    tab.sees("succeeded")

    tab.page.goto("/ui/routes")
    heading, rows = tab.main.get_by_role("heading", level=2), tab.main.locator("tbody tr")
    expect(heading).to_have_text("<b>chat ready")
    tab.sees("Fallbacks, in order: small smal")
    assert all(guarded.chat("<b>chat").ok for _ in range(3))
    guarded.finish(guarded.drain(first))
    assert guarded.chat("<b>chat").ok
    expect(rows).to_contain_text(
        ["chat-v1 not ready 100% 75% 3 0 of 1", "small ready 0% 25% 1 1 of 1", "smal not ready"]
    )
    expect(heading).to_have_text("<b>chat degraded")
    tab.check_accessibility()
