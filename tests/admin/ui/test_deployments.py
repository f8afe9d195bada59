"""The pages of deployments, and deployments on the other pages."""

import json
import re
import shlex

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE
from tests.support.corral import ADMIN_KEY, bearer, content
from tests.support.deployments import ALLOW_COMMANDS, ENGINE, deploy, put, scripted, wait_deployment
from tests.support.visitor import Visitor, field_errors, field_value, text

MARKUP = '"><img src=x class=injected>'


@pytest.fixture
def corral(start_corral):
    started = start_corral(*ALLOW_COMMANDS, env={"CORRAL_ADMIN_KEY": ADMIN_KEY})
    started.headers = bearer(ADMIN_KEY)
    return started


def check_page(tab):
    assert tab.page.locator(".injected").count() == 0
    assert tab.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    tab.check_accessibility()


def test_a_deployment_is_created_scaled_edited_rolled_back_and_removed(corral, open_tab, tmp_path):
    tab = open_tab(corral).sign_in(ADMIN_KEY)
    tab.follow("a deployment")
    tab.fill("Name", "chat")
    tab.fill("Command", shlex.join([*ENGINE, "--port", "{port}"]))
    tab.fill("Arguments", "--answer 'a b")
    tab.press("Create deployment")
    tab.sees("no closing quotation")
    check_page(tab)
    tab.fill("Arguments", "--answer 'a b'")
    tab.press("Create deployment")
    tab.sees_heading("chat ready")
    assert content(corral.chat("chat")) == "a b"

    tab.fill("Replicas", "0")
    tab.press("Scale")
    tab.sees("with no ready worker")
    tab.field("Scaling").select_option("range")
    tab.fill("Maximum", "3")
    tab.press("Scale")
    tab.sees("1 of 1 (1 to 3)")

    tab.follow("Edit…")
    tab.fill("Spec (YAML)", json.dumps(scripted("--answer", "two", "--start-after", tmp_path / "never")))
    corral.accept("POST", "/deployments/chat/scale", {"replicas": 1})
    tab.press("Roll out")
    tab.sees("has changed since this was shown")
    tab.press("Roll out")
    tab.sees("Revision 2 is rolling out: starting its canary")
    check_page(tab)
    tab.press("Cancel rollout")
    tab.confirm("Cancel rollout")
    tab.sees("revision 2 was rolled back to revision 1")
    assert "The deployment chat was rolled back" in text(corral.request("GET", "/ui"))

    deploy(corral, scripted("--answer", "three"))
    expect(tab.page.locator("#revision-3")).to_contain_text("current succeeded")
    tab.press("Roll back")
    expect(tab.page.get_by_role("dialog")).to_contain_text("Roll back to revision 1?")
    tab.confirm("Roll back")
    wait_deployment(corral, status="ready", revision=4)
    assert content(corral.chat("chat")) == "a b"

    expect(tab.page.locator(".chart").first).to_contain_text(re.compile(r"load \d.*ready \d.*wanted \d"))
    replica = corral.get("/deployments/chat")["replicas"][0]["name"]
    tab.follow(f"Log of {replica}")
    tab.follow("Follow")
    tab.sees("Stop following")
    with (corral.data_dir / "logs" / "replicas" / f"{replica}.log").open("a") as log:
        log.write("a later line\n")
    tab.sees("a later line")

    tab.follow("chat")
    tab.follow("Remove…")
    tab.press("Remove")
    tab.sees("Check this box")
    tab.field("Remove anyway").check()
    tab.press("Remove")
    tab.sees("The deployment chat was removed")


def test_a_failing_deployment_shows_its_log_to_admins_as_text(corral, open_tab):
    job = put(corral, scripted("--crash", f"\x1b[31m{MARKUP}\x1b[0m\nout of memory"))
    tab = open_tab(corral, color_scheme="dark", viewport=PHONE).sign_in(ADMIN_KEY)
    tab.follow("The deployment chat is failing")
    lines = re.compile(f"{re.escape(MARKUP)}\n *out of memory")
    expect(tab.page.locator("#state pre")).to_have_text(lines)
    check_page(tab)
    tab.page.locator("#ended").get_by_role("link").first.click()
    expect(tab.field("Log")).to_have_text(lines)
    check_page(tab)

    viewer = Visitor(corral).sign_in(corral.make_key("reader", "viewer")["key"])
    assert viewer.get(tab.page.url.removeprefix(corral.url)).status_code == 403
    for path in ("/ui/deployments", "/ui/deployments/chat"):
        page = viewer.get(path)
        assert "failing" in text(page) and not re.search(r'action="/ui/deployments|/replicas/', page.text)
    assert viewer.post("/ui/deployments/chat/restart").status_code == 403
    page = text(corral.request("GET", f"/ui/jobs/{job['job_id']}"))
    assert "Roll out chat, revision 1 failed" in page and "cannot be retried" in page


def test_a_model_at_zero_replicas_is_idle_and_the_playground_offers_it(corral):
    deploy(corral, scripted(model="test-model", replicas={"min": 0, "max": 1, "idle_secs": 0.5}))
    wait_deployment(corral, status="idle")
    overview = text(corral.request("GET", "/ui"))
    assert "Nothing needs attention" in overview and "test-model idle" in overview
    assert "A request starts its replicas" in text(corral.request("GET", "/ui/models"))
    assert '<option value="test-model">test-model</option>' in corral.request("GET", "/ui/playground").text


def test_a_replicas_worker_names_its_deployment(corral):
    (replica,) = deploy(corral, scripted())["replicas"]
    worker = f"/ui/workers/{replica['worker_id']}"
    assert "a replica of the deployment chat" in text(corral.request("GET", worker))
    assert "starts a new replica in its place" in text(corral.request("GET", f"{worker}/drain?remove=1"))


def test_bad_input_and_outdated_forms_change_nothing(corral):
    admin = Visitor(corral).sign_in(ADMIN_KEY)
    put(corral, scripted(roles={"prefill": {"replicas": 0}, "decode": {"replicas": 0}}), "split")
    good = {"name": "new", "engine": "command", "command": "program", "scaling": "fixed", "replicas": "0"}
    for fields, name, cause in [
        ({"name": "split"}, "name", "already exists"),
        ({"name": "a/b"}, "name", "up to 64 letters"),
        ({"engine": "vllm", "model": "m"}, "engine", "--local-engines vllm"),
        ({"engine": "vllm"}, "model", "Hugging Face"),
        ({"replicas": "two"}, "replicas", "whole number"),
        ({"replicas": "5000"}, "replicas", "at most 1,000"),
        ({"scaling": "range", "min": "3", "max": "2"}, "min", "above max"),
        ({"namespace": "llm", "image": "worker"}, "namespace", "--deployment-namespaces llm"),
    ]:
        response = admin.post("/ui/deployments", **good | fields)
        assert response.status_code == 400 and field_value(response, "name") == (good | fields)["name"]
        assert cause in field_errors(response)[name], fields
    for spec, cause in [("", "Give a spec"), ("command: [a]\nreplica: 2", "line 2"), ("command: a b", "a list")]:
        assert cause in field_errors(admin.post("/ui/deployments?as=yaml", name="new", spec=spec))["spec"]
    assert corral.get("/deployments")["total"] == 1

    seen = field_value(admin.get("/ui/deployments/split"), "seen")
    assert admin.post("/ui/deployments/split/restart", seen=seen).ok
    for verb in ("restart", "rollback", "remove", "scale"):
        response = admin.post(f"/ui/deployments/split/{verb}", seen=seen, revision=1, role="decode", decode_replicas=1)
        assert "has changed since this was shown" in text(response), verb
    seen = re.search(r'value="decode"><input type="hidden" name="seen" value="(\w+)"', response.text)[1]
    fields = {"seen": seen, "role": "decode", "decode_scaling": "range", "decode_min": 0, "decode_max": 2}
    assert admin.post("/ui/deployments/split/scale", **fields).ok
    info = corral.get("/deployments/split")
    assert (info["revision"], info["roles"]["decode"]["max"], info["roles"]["prefill"]["max"]) == (2, 2, None)


def test_the_fleet_page_shows_a_pruned_deployment_as_a_removal(corral):
    admin, file = Visitor(corral).sign_in(ADMIN_KEY), json.dumps({"deployments": {"chat": scripted(replicas=0)}})
    assert "1 deployment to add" in text(admin.post("/ui/fleet", text=file))
    corral.finish(corral.apply(file))
    other = file.replace('"chat"', '"other"')
    assert "kept unless you select Prune: deployment chat" in text(admin.post("/ui/fleet", text=other))
    pruning = admin.post("/ui/fleet", text=other, prune="true")
    assert "1 deployment to remove" in text(pruning) and 'class="danger">Apply' in pruning.text


def test_without_a_flag_the_page_names_the_flags(guarded):
    page = text(guarded.request("GET", "/ui/deployments"))
    assert "--local-engines" in page and "--deployment-namespaces" in page and "Create deployment" not in page
