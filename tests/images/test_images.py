"""The Dockerfile's images, running what docker-compose.yml says."""

import json
import re
from contextlib import closing

import pytest
import requests

from tests.images.containers import Container
from tests.support.corral import bearer, content, routed_to
from tests.support.processes import ROOT
from tests.support.waiting import wait_for

# The first test builds the images.
pytestmark = pytest.mark.timeout(1800)

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WORKERS = {"grpc://worker-1", "grpc://worker-2"}
IMPORT_ALL = """
import importlib, pkgutil, sys
package = importlib.import_module(sys.argv[1])
for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
    if not module.name.endswith("__main__") and ".migrations." not in module.name:
        importlib.import_module(module.name)
"""


def pins(text):
    return {re.sub(r"[-_.]", "-", name).lower(): pin for name, pin in re.findall(r"^(\S+)==([^+\s]+)", text, re.M)}


@pytest.mark.parametrize(("image", "package"), [("control-plane", "corral"), ("worker-cpu", "corral_worker")])
def test_an_image_has_what_its_code_imports_at_the_pinned_versions(base, cleanup, image, package):
    container = Container(image, [])
    cleanup.callback(container.remove)
    container.output_of("python3", "-c", IMPORT_ALL, package)
    container.output_of("pip", "check")
    installed = pins(container.output_of("pip", "freeze"))
    installed.pop("async-timeout", None)  # Redis's client wants it only on a Python as old as Debian's
    pinned = pins((ROOT / "constraints.txt").read_text())
    assert installed == {name: pinned.get(name) for name in installed}
    assert ("torch" in installed) == (image == "worker-cpu")


def test_the_control_plane_image_serves_with_no_settings_and_wants_a_key(create_project):
    service = {
        "build": {"target": "control-plane"},
        "volumes": [{"source": "data", "target": "/data"}],
        "ports": [{"target": 30000}],
        "healthcheck": {"test": ["CMD", "check-health", "http://127.0.0.1:30000/health"]},
    }
    project = create_project({"alone": service})
    project.up()
    assert requests.get(f"{project.url('alone')}/workers", timeout=60).status_code == 401
    assert (project.volume("data") / "corral.db").exists()
    project.stop_all()


def test_the_fleet_answers_a_chat_drains_and_stops_cleanly(project):
    api, router = project.url("api"), project.url("router")
    model = project.services["worker-1"]["environment"]["CORRAL_MODEL"]

    def corral(*arguments):
        return json.loads(project.containers["api"].output_of("with-secrets", "corral", *arguments, "--json"))

    def get(path):
        return requests.get(api + path, headers=headers, timeout=60)

    def ready_workers():
        ready = {worker["url"]: worker["id"] for worker in get("/workers?status=ready").json()["workers"]}
        return {url.rpartition(":")[0] for url in ready} == WORKERS and ready

    def chat(**fields):
        body = {"model": model, "messages": QUESTION, "max_tokens": 10, "temperature": 0} | fields
        return requests.post(f"{router}/v1/chat/completions", json=body, headers=headers, timeout=120, stream=True)

    project.up()
    headers = bearer(project.containers["api"].output_of("cat", "/secrets/admin_key"))
    # A healthy worker has loaded its model, and the control plane has yet to check it.
    wait_for(lambda: requests.get(f"{router}/readiness", timeout=60).ok, "the router to be ready")
    assert "Paris" in content(chat())
    ids = wait_for(ready_workers)
    assert corral("workers")["total"] == 2
    assert requests.get(f"{api}/workers", timeout=60).status_code == 401
    page = requests.get(f"{api}/ui", timeout=60).text
    assets = re.findall(r'(?:href|src)="(/[^"]+\.(?:css|js)\b[^"]*)"', page)
    assert assets
    assert all(get(asset).ok for asset in assets)

    for name in ("api", "jobs", "router", "worker-1", "redis"):
        assert project.containers[name].output_of("id", "-u") == "10001"
        assert "Read-only" in project.containers[name].exec("touch", "/secrets/admin_key").stderr
    # The playground, in `api`, calls a router at the address that the router gives for itself.
    (lease,) = get("/routers").json()["routers"]
    project.containers["api"].output_of("check-health", f"http://{lease['address']}/readiness")
    project.containers["router"].output_of("touch", "/data/file")
    project.containers["worker-1"].output_of("touch", "/models/file")
    # Corral carries on without Redis, so a chat does not show that the password got through.
    list_channels = "REDISCLI_AUTH=$(cat /secrets/redis_password) redis-cli -e pubsub channels"
    wait_for(lambda: project.containers["redis"].output_of("sh", "-c", list_channels), "a subscriber")

    # A worker that is stopped in mid-answer drains itself first, and is the same worker in its next container.
    with closing(chat(stream=True, max_tokens=30, ignore_eos=True)) as stream:
        stopped = routed_to(stream)
        name = re.search("//(.*):", stopped)[1]
        project.stop(name)
        *_, last, done = filter(None, stream.iter_lines(decode_unicode=True))
    assert (json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"], done) == ("length", "data: [DONE]")
    assert get(f"/workers/{ids[stopped]}").json()["status"] == "drained"
    assert not project.is_healthy(name)
    assert {routed_to(chat(max_tokens=1))} == ids.keys() - {stopped}
    project.replace(name)
    assert wait_for(ready_workers) == ids

    project.stop("worker-1", "worker-2")
    assert get("/events?kind=worker.drained").json()["total"] == 3
    project.stop_all()
    assert not any(project.is_healthy(name) for name in ("api", "postgres", "redis"))
    output = "".join(container.process.output for container in project.containers.values())
    assert not any(path.read_text().strip() in output for path in project.volume("secrets").iterdir())
