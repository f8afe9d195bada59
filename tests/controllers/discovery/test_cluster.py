"""Discovery and the example manifests, against a real API server. It is slow to start, so this is one story."""

import asyncio
import sys
from dataclasses import replace

from corral.controllers.discovery import cluster
from corral.controllers.discovery.controller import PodWatch
from corral.controllers.discovery.pods import Selection
from corral.jobs.periodic import stop
from tests.controllers.discovery.api_server import MANIFESTS, NAMESPACE, ApiServer, path_of
from tests.controllers.discovery.link import Link
from tests.support.corral import ADMIN_KEY, bearer
from tests.support.http_engine import ANSWER
from tests.support.processes import Process
from tests.support.visitor import Visitor, text
from tests.support.waiting import wait_for

ROLE = MANIFESTS["Role", "corral-discovery"]
(SERVER,) = MANIFESTS["StatefulSet", "corral"]["spec"]["template"]["spec"]["containers"]
(WORKER,) = MANIFESTS["Deployment", "corral-worker"]["spec"]["template"]["spec"]["containers"]
OUTAGE = "Discovery cannot follow the cluster's pods"


def test_discovery_follows_a_real_cluster(tmp_path, cleanup, monkeypatch, start_corral, http_engine):
    api = ApiServer(tmp_path, cleanup)
    create_manifests_short_of_the_right_to_watch(api)
    link = Link(api.port)
    cleanup.callback(link.close)
    monkeypatch.setenv("KUBECONFIG", str(api.write_kubeconfig("corral", link.port)))

    def start():
        started = start_corral(*SERVER["args"], env={"CORRAL_ADMIN_KEY": ADMIN_KEY})
        started.headers = bearer(ADMIN_KEY)
        return started

    corral = start()
    wait_for_overview(corral, "Let Corral's account list and watch pods in the namespace corral", "cannot watch")
    api.call("PUT", f"{path_of(ROLE)}/corral-discovery", ROLE)
    wait_for_overview(corral, "No pod matches a selector", "--selector app=corral-worker", without=OUTAGE)

    a_terminating_pod_is_drained_while_its_hook_waits(api, corral, http_engine(), tmp_path, cleanup)
    only_sound_ready_pods_are_registered(api, corral, http_engine)
    an_outage_and_a_change_of_process_remove_nothing(api, link, corral, start, http_engine)
    api.forget_history()
    asyncio.run(an_expired_watch_is_listed_afresh(monkeypatch))


def create_manifests_short_of_the_right_to_watch(api):
    for namespace in (NAMESPACE, "llm"):
        api.add_namespace(namespace)
    (rule,) = ROLE["rules"]
    assert rule == {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}
    for document in MANIFESTS.values():
        api.create(ROLE | {"rules": [rule | {"verbs": ["list"]}]} if document is ROLE else document)


def a_terminating_pod_is_drained_while_its_hook_waits(api, corral, engine, folder, cleanup):
    uid = api.add_pod("leaving", engine)
    worker = wait_for_ready(corral, engine)
    assert (worker["source"], worker["labels"]) == ("kubernetes", {"smg.ai/pod-name": "leaving", "smg.ai/pod-uid": uid})
    engine.gate.clear()
    stream = corral.open_stream()

    (mount,), (program, script) = WORKER["volumeMounts"], WORKER["lifecycle"]["preStop"]["exec"]["command"]
    for name, content in MANIFESTS["ConfigMap", "corral-hooks"]["data"].items():
        (folder / name).write_text(content)
    assert program == "python3"
    command = [sys.executable, "-I", "-S", script.replace(mount["mountPath"], str(folder))]
    viewer_key = corral.make_key("pods", "viewer")["key"]
    env = {"CORRAL_SERVER": corral.url, "CORRAL_VIEWER_KEY": viewer_key, "POD_UID": uid}
    assert env.keys() == {variable["name"] for variable in WORKER["env"]}
    for change, words in (({"CORRAL_VIEWER_KEY": "wrong"}, "refused"), ({"CORRAL_DRAIN_PATIENCE_SECS": 0}, "No drain")):
        hook = Process(command, env | change)
        assert hook.wait() == 1 and words in hook.output

    api.delete_pod("leaving", at_once=False)
    hook = Process(command, env)
    cleanup.callback(hook.kill)
    hook.expect("workers are draining")
    assert corral.chat().status_code == 503 and hook.is_running
    engine.gate.set()
    assert stream.finish().text == ANSWER
    assert hook.wait() == 0
    wait_for(lambda: not listed(corral))


def only_sound_ready_pods_are_registered(api, corral, http_engine):
    by_hand, late, spoiled, foreign, first, second = (http_engine() for _ in range(6))
    corral.add(by_hand.url)
    api.add_pod("clashing", by_hand)
    api.add_pod("late", late, ready=False)
    api.add_pod("spoiled", spoiled, annotations={"smg.ai/worker-ports": "80a"})
    api.add_pod("foreign", foreign, labels={"app": "other"})
    api.add_pod("pair", first, second)
    wait_for_ready(corral, first), wait_for_ready(corral, second)
    assert listed(corral).keys() == {by_hand.url, first.authority, second.authority}
    wait_for_overview(corral, "corral/spoiled is passed over", "smg.ai/worker-ports is '80a'", "with the source api")

    api.delete_pod("clashing")
    api.edit_pod("pair", labels={"app": "other"})
    api.set_ready("late", True)
    api.edit_pod("spoiled", annotations={"smg.ai/worker-ports": str(spoiled.port)})
    wait_for(lambda: listed(corral).keys() == {by_hand.url, late.authority, spoiled.authority})
    wait_for_overview(corral, without="passed over")


def an_outage_and_a_change_of_process_remove_nothing(api, link, corral, start, http_engine):
    drained, reused = http_engine(), http_engine()
    api.add_pod("drained", drained)
    api.add_pod("old", reused)
    corral.finish(corral.drain(wait_for_ready(corral, drained)["id"], reason="by hand"))
    wait_for_ready(corral, reused)
    wait_for(lambda: {worker["status"] for worker in listed(corral).values()} == {"ready", "drained"})
    before, jobs = ids(corral), corral.get("/jobs")["total"]
    standby = start()

    link.cut()
    wait_for_overview(standby, OUTAGE, f"Check the API server at https://127.0.0.1:{link.port}")
    assert OUTAGE not in standby.output, "only the lease's holder asks the cluster"
    api.delete_pod("old")
    uid = api.add_pod("new", reused)
    # The cluster now refuses in other words, so the overview shows when the standby has asked it for itself.
    corral.kill()
    api.call("DELETE", f"{path_of(ROLE)}/corral-discovery")
    wait_for(lambda: not api.may("corral", "list"))
    link.mend()
    wait_for_overview(standby, OUTAGE, "cannot list")
    assert ids(standby) == before and standby.chat().ok

    api.create(ROLE)
    wait_for(lambda: listed(standby).get(reused.authority, {}).get("labels", {}).get("smg.ai/pod-uid") == uid)
    new_id = wait_for_ready(standby, reused)["id"]
    assert new_id != before[reused.authority] and ids(standby) == before | {reused.authority: new_id}
    assert standby.get("/jobs")["total"] == jobs + 2, "one removal and one registration"
    standby.wait_worker(before[drained.authority], status="drained", drain_reason="by hand")
    wait_for_overview(standby, without=OUTAGE)


async def an_expired_watch_is_listed_afresh(monkeypatch):
    """The first list is passed off as an empty one from long ago, so the server refuses to watch from there."""
    list_pods, lists, views = cluster.Cluster.list_pods, [], asyncio.Queue()

    async def list_as_of_long_ago(self):
        lists.append(await list_pods(self))
        return ([], "1") if len(lists) == 1 else lists[-1]

    monkeypatch.setattr(cluster.Cluster, "list_pods", list_as_of_long_ago)
    monkeypatch.setattr(cluster, "_PAGE_SIZE", 2)
    selection = Selection({"regular": {"app": "corral-worker"}, "decode": {"app": "other"}}, NAMESPACE, 80, None)
    watch = PodWatch(selection, lambda: views.put_nowait(watch.view))
    task = asyncio.create_task(watch.run())
    async with asyncio.timeout(60):
        while not (view := await views.get()).pods:
            assert view.failure is None
    await stop([task])
    names = {pod.name.removeprefix("corral/") for pod in view.pods.values()}
    assert len(lists) == 2 and names == {"leaving", "late", "spoiled", "foreign", "pair", "drained", "new"}

    watch = PodWatch(replace(selection, namespace=None), lambda: views.put_nowait(watch.view))
    task = asyncio.create_task(watch.run())
    async with asyncio.timeout(60):
        while not (view := await views.get()).failure:
            pass
    await stop([task])
    assert "in all namespaces, or pass --service-discovery-namespace" in view.failure.detail and view.pods is None


def listed(corral):
    return {worker["url"]: worker for worker in corral.get("/workers")["workers"]}


def ids(corral):
    return {url: worker["id"] for url, worker in listed(corral).items()}


def wait_for_ready(corral, engine):
    worker = wait_for(lambda: listed(corral).get(engine.authority), lambda: f"a worker:\n{corral.output}")
    return corral.wait_worker(worker["id"], status="ready")


def wait_for_overview(corral, *phrases, without="\0"):
    visitor = Visitor(corral).sign_in(ADMIN_KEY)

    def shows():
        words = text(visitor.get("/ui"))
        return "Overview" in words and all(phrase in words for phrase in phrases) and without not in words

    wait_for(shows, lambda: f"{phrases} and no {without!r} in: {text(visitor.get('/ui'))}")
