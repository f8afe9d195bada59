"""The page's commands, as two teams would run them."""

import json

import pytest

from tests.docs.test_examples import IN_GIT, blocks, run_shell
from tests.support.corral import ADMIN_KEY, content

PULL_REQUEST, MERGE, DRIFT, ROLL_BACK = blocks("sh", [IN_GIT])


def test_two_teams_with_a_drift_a_stale_plan_and_a_rollback(guarded, http_engine, tmp_path):
    first, second = http_engine(models=["chat"], api_key="secret"), http_engine(models=["chat"])
    search, viewer = http_engine(models=["search"]), guarded.make_key("reviewer", "viewer")["key"]

    def commit(team, *workers):
        (folder := tmp_path / "fleet" / team).mkdir(parents=True, exist_ok=True)
        (folder / "workers.json").write_text(json.dumps({"pools": {team: {"workers": workers}}}))
        (folder / "models.yaml").write_text(f"models:\n  {team}: {{aliases: [{team}-latest]}}\n")

    def review(script, team):
        return run_shell(script, guarded.url, tmp_path, TEAM=team, CORRAL_ADMIN_KEY=viewer)

    def operate(script, team, commit_id):
        secrets = {"CORRAL_ADMIN_KEY": ADMIN_KEY, "ENGINE_KEY": "secret"}
        return run_shell(script, guarded.url, tmp_path, TEAM=team, COMMIT=commit_id, **secrets)

    def owners():
        return {worker["url"]: worker["owner"] for worker in guarded.get("/workers?status=ready")["workers"]}

    commit("chat", {"url": first.url, "api_key_env": "ENGINE_KEY"})
    commit("search", search.url)
    review(PULL_REQUEST, "search")
    review(PULL_REQUEST, "chat")
    assert f"+ {first.url}" in (tmp_path / "plan.md").read_text()
    operate(MERGE, "chat", "a1")

    with pytest.raises(AssertionError, match="has changed since this plan"):
        operate(MERGE, "search", "b1")
    review(PULL_REQUEST, "search")
    operate(MERGE, "search", "b1")
    assert owners() == {first.url: "chat", search.url: "search"}

    assert "No changes" in review(DRIFT, "chat")
    edited = guarded.accept("PATCH", f"/workers/{guarded.get('/workers?owner=chat')['workers'][0]['id']}", {"cost": 2})
    assert "the next apply" in edited["warning"]
    assert "cost: 2.0 -> 1.0" in review(f"{DRIFT.strip()} && exit 1 || [ $? = 2 ]", "chat")

    commit("chat", second.url)
    review(PULL_REQUEST, "chat")
    operate(MERGE, "chat", "a2")
    assert owners() == {second.url: "chat", search.url: "search"}

    printed = operate(ROLL_BACK, "chat", "a2")
    assert "a1" in printed and "b1" not in printed
    assert owners() == {first.url: "chat", search.url: "search"}
    assert content(guarded.chat("chat-latest")) == first.answer
    latest = guarded.get("/fleet/history")["applies"][0]
    assert (latest["rollback_to"], latest["message"], latest["state"]) == (1, "Errors after a2", "succeeded")
