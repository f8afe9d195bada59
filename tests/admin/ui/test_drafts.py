"""Nothing that was typed is lost."""

from playwright.sync_api import expect

EDITOR = "Fleet file (YAML or JSON)"


def test_the_fleet_editor_keeps_its_draft_until_it_is_applied(corral, open_tab, http_engine):
    tab, text = open_tab(corral), f"# mine\npools:\n  a:\n    workers: ['{http_engine().url}']\n"
    editor = tab.field(EDITOR)
    tab.page.goto("/ui/fleet")
    editor.fill(text.replace("  a:", "  a"))
    tab.press("Show the difference")
    tab.sees("line 3: not valid YAML")
    expect(tab.page.locator("#line-numbers")).to_have_text("1 2 3 4 5")
    editor.fill(text)
    tab.page.reload()
    expect(editor).to_have_value(text)
    tab.check_accessibility()

    tab.press("Show the difference")
    tab.sees("1 to add")
    tab.follow("Jobs")
    tab.page.go_back()
    expect(editor).to_have_value(text)
    tab.field("Or upload one").set_input_files({"name": "fleet.yaml", "mimeType": "text/yaml", "buffer": b""})
    tab.sees("That file is empty")
    expect(editor).to_have_value(text)

    pending = []
    tab.page.route("**/ui/fleet", lambda route: pending.append(route), times=1)
    tab.press("Show the difference")
    editor.fill(text := text + "# typed meanwhile\n")
    pending.pop().continue_()
    expect(tab.page.get_by_text("You have edited the form since")).to_be_visible()
    expect(editor).to_have_value(text)
    expect(editor).to_be_focused()

    tab.press("Apply")
    tab.sees_heading("succeeded")
    tab.follow("That of apply 1")
    expect(editor).to_have_value(text)
    tab.follow("Fleet")
    assert "# mine" not in editor.input_value()
    tab.press("Show the difference")
    tab.sees("already matches")
    corral.add(added := http_engine().url)
    tab.page.reload()
    assert added in editor.input_value()


def test_any_form_keeps_its_draft_but_no_secret_until_it_is_discarded(corral, open_tab):
    tab = open_tab(corral)
    tab.page.goto("/ui/workers/add")
    tab.fill("URLs", "http://127.0.0.1:1")
    tab.field("Role").select_option("decode")
    tab.fill("Engine's API key", "engine-secret")
    tab.page.reload()
    expect(tab.field("URLs")).to_have_value("http://127.0.0.1:1")
    expect(tab.field("Role")).to_have_value("decode")
    assert "engine-secret" not in tab.page.evaluate("JSON.stringify(sessionStorage)")
    tab.press("Discard it")
    expect(tab.field("URLs")).to_have_value("")
