"""Events reach each receiver at least once and in order."""

from tests.support.corral import error
from tests.support.waiting import wait_for
from tests.telemetry.signals import scrape


def make_events(corral, *names):
    for name in names:
        corral.make_key(name, "viewer")


def listed(corral, name):
    return next(one for one in corral.get("/notifications")["notifications"] if one["name"] == name)


def test_a_receiver_gets_the_events_that_it_asked_for_from_then_on(start_corral, database_url, receiver):
    corral = start_corral("--database-url", database_url)
    make_events(corral, "before")
    corral.ok("PUT", "/notifications/audit", {"url": receiver.hook, "events": ["key.*"]})
    corral.declare("unwanted", {"name": "a", "wait": {"secs": 0}})
    make_events(corral, "one", "two")
    assert receiver.wait_bodies(2) == corral.events("key.created")[1:]
    assert corral.request("DELETE", "/notifications/audit").status_code == 204
    assert error(corral.request("DELETE", "/notifications/audit"), 404)["code"] == "notification_not_found"


def test_a_dead_receiver_holds_up_nothing_and_catches_up_after_a_crash(start_corral, start_receiver):
    corral, dead, hung, alive = start_corral(), start_receiver(), start_receiver(), start_receiver()
    dead.status = 404
    hung.gate.clear()
    for name, receiver in {"dead": dead, "hung": hung, "alive": alive}.items():
        corral.ok("PUT", f"/notifications/{name}", {"url": receiver.hook, "events": ["key.created"]})
    make_events(corral, *"abcde")
    expected = corral.events("key.created")
    assert alive.wait_bodies(5) == expected
    wait_for(lambda: listed(corral, "dead")["last_error"] and not listed(corral, "alive")["backlog"])
    assert (listed(corral, "dead")["backlog"], listed(corral, "hung")["backlog"]) == (5, 5)
    assert "answered 404" in corral.cli("notifications").stdout
    assert "Notifications to dead are held up" in corral.request("GET", "/ui").text
    wait_for(lambda: scrape(corral)("corral_notification_backlog", receiver="dead") == 5)

    corral.kill()
    dead.status = 200
    hung.gate.set()
    corral = start_corral("--history-days", 1e-9)  # what has not been delivered is not pruned
    wait_for(lambda: not any(one["backlog"] for one in corral.get("/notifications")["notifications"]))
    for receiver in (dead, hung):
        assert receiver.bodies[-5:] == expected
        assert len(set(receiver.keys)) == 5
    assert (listed(corral, "dead")["last_error"], len(alive.requests)) == (None, 5)


def test_in_slack_a_users_words_stay_text(start_corral, http_engine, receiver):
    corral = start_corral(env={"SLACK_HOOK": receiver.hook})
    corral.finish(corral.apply("notifications: [{events: [worker.draining], url_env: SLACK_HOOK, format: slack}]"))
    corral.drain(corral.add(http_engine().url), reason="<!channel> <http://evil|click> & *bold*")
    [body] = receiver.wait_bodies(1)
    assert body["text"].endswith("is draining: &lt;!channel&gt; &lt;http://evil|click&gt; &amp; *bold*")
    assert (body["kind"], body["mrkdwn"]) == ("worker.draining", False)
