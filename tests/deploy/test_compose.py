"""docker-compose.yml, as far as it can be tested without a Docker engine."""

import json
import re
import stat
import subprocess
import sys

import pytest
import redis
import requests

from tests.deploy.compose_file import DOCKERFILE, SCRIPTS, read_services, seconds
from tests.deploy.local_stack import LocalStack
from tests.support.corral import HELLO, content, routed_to
from tests.support.pictures import about
from tests.support.processes import environment
from tests.support.reference import SMOLVLM
from tests.support.waiting import wait_for

WORKERS = {"worker-1", "worker-2"}
TEAM = {"encode", "prefill", "decode"}
CONTROL_PLANE = {"api", "jobs", "router"}


@pytest.fixture(scope="module")
def services():
    return read_services("--profile", "gpu", "--profile", "epd")


def test_the_gpu_profile_adds_one_worker(services):
    assert read_services().keys() == {"secrets", "postgres", "redis"} | CONTROL_PLANE | WORKERS
    assert read_services("--profile", "gpu").keys() - read_services().keys() == {"worker-gpu"}
    gpu = services["worker-gpu"]
    assert gpu["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    own = {"CORRAL_DEVICE": "cuda", "CORRAL_ADVERTISE_URL": "grpc://worker-gpu:50051"}
    assert gpu["environment"] == services["worker-1"]["environment"] | own


def test_the_epd_profile_adds_a_vision_worker_of_each_role(services):
    assert {name for name, service in services.items() if "epd" in service.get("profiles", ())} == TEAM
    for name in TEAM:
        own = {"CORRAL_MODEL": SMOLVLM, "CORRAL_ROLE": name, "CORRAL_ADVERTISE_URL": f"grpc://{name}:50051"}
        own |= {} if name == "decode" else {"CORRAL_BOOTSTRAP_PORT": "8998"}
        assert services[name]["environment"] == services["worker-1"]["environment"] | own


def test_only_the_api_and_the_router_are_published_and_only_on_loopback(services):
    published = {(name, p["host_ip"], str(p["target"])) for name, s in services.items() for p in s.get("ports", ())}
    assert published == {(n, "127.0.0.1", services[n]["environment"]["CORRAL_PORT"]) for n in ("api", "router")}


def test_workers_stop_first_and_nothing_is_killed_within_its_grace(services):
    for name in (*WORKERS, *TEAM, "worker-gpu"):
        worker = services[name]
        assert worker["depends_on"].keys() == CONTROL_PLANE
        assert seconds(worker["stop_grace_period"]) > int(worker["environment"]["CORRAL_SHUTDOWN_GRACE_SECS"])
    for service in map(services.get, CONTROL_PLANE):
        assert seconds(service["stop_grace_period"]) > int(service["environment"]["CORRAL_SHUTDOWN_GRACE_PERIOD_SECS"])


def test_our_images_run_as_the_user_that_owns_their_volumes(services):
    stages = dict(re.findall(r"^FROM \S+ AS (\S+)\n(.*?)(?=^FROM|\Z)", DOCKERFILE, re.M | re.S))
    user = services["redis"]["user"]
    assert f"useradd --uid {user.partition(':')[0]} " in stages["base"]
    owned = re.search(r"install --directory --owner corral (.*)", stages["base"])[1].split()
    for service in services.values():
        if "build" in service:
            assert f"\nUSER {user}\n" in stages[service["build"]["target"]]
            assert {volume["target"] for volume in service["volumes"]} <= set(owned)


def test_the_build_arguments_reach_every_image_and_only_when_set(services):
    assert not any("args" in service.get("build", {}) for service in services.values())
    assert re.findall(r"^ARG (\w+)=", DOCKERFILE, re.M) == ["BASE_IMAGE", "TORCH_INDEX_URL"]
    given = {"BASE_IMAGE": "other", "TORCH_INDEX_URL": ""}
    built = [s for s in read_services("--profile", "*", env=given).values() if "build" in s]
    assert [service["build"]["args"] for service in built] == [given] * (len(services) - 2)


@pytest.mark.parametrize(("text", "complaint"), [(None, "cannot read"), ("\n", "is empty")])
def test_nothing_starts_without_its_secret(tmp_path, text, complaint):
    if text is not None:
        (tmp_path / "key").write_text(text)
    env = environment({"CORRAL_ADMIN_KEY_FILE": tmp_path / "key"})
    result = subprocess.run([sys.executable, SCRIPTS["with-secrets"], "true"], env=env, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: ")
    assert complaint in result.stderr


def test_the_steps_of_a_rotation_can_be_repeated_and_lose_no_key(tmp_path):
    def make_secrets(*arguments):
        command = [sys.executable, SCRIPTS["make-secrets"], tmp_path, *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    def keys():
        paths = tmp_path / "secret_key", tmp_path / "fallback_secret_key"
        return [path.read_text() for path in paths if path.exists()]

    make_secrets()
    (old,), seen = keys(), []
    for too_soon, step in ("21", "32", "13"):
        assert f"next step of the rotation is {step}" in make_secrets("rotate", too_soon).stderr
        for _ in range(2):
            assert make_secrets("rotate", step).returncode == 0
            seen.append(keys())
    (new,) = keys()
    assert new != old and seen == [[old, new]] * 2 + [[new, old]] * 2 + [[new]] * 2


def test_the_services_answer_a_chat_and_come_back_after_down(tiny_model, tmp_path, cleanup):
    stack = LocalStack(read_services(env={"CORRAL_MODEL": tiny_model, "CORRAL_THREADS": 1}), tmp_path, cleanup)
    api, router = (f"http://127.0.0.1:{stack.ports[name]}" for name in ("api", "router"))
    worker_urls = {f"grpc://127.0.0.1:{stack.ports[name]}" for name in WORKERS}

    def stored_secrets():
        return {path.name: path.read_text().strip() for path in stack.volume("secrets").iterdir()}

    def get(path):
        return requests.get(api + path, headers=headers, timeout=60).json()

    def ready_workers():
        ready = {worker["url"]: worker["id"] for worker in get("/workers?status=ready")["workers"]}
        return ready.keys() == worker_urls and ready

    def chat():
        wait_for(lambda: requests.get(f"{router}/readiness", timeout=60).ok, "the router to be ready")
        body = {"model": str(tiny_model), "messages": HELLO, "max_tokens": 8, "temperature": 0}
        response = requests.post(f"{router}/v1/chat/completions", json=body, headers=headers, timeout=60)
        assert routed_to(response) in worker_urls
        return content(response)

    stack.up()
    headers = {"Authorization": f"Bearer {stack.exec('api', 'cat', '/secrets/admin_key').stdout.strip()}"}
    ids, answer, secrets = wait_for(ready_workers), chat(), stored_secrets()
    assert answer
    listing = stack.exec("api", "with-secrets", "corral", "workers", "--json", "--server", "http://127.0.0.1:30000")
    assert json.loads(listing.stdout)["total"] == 2

    assert len(set(secrets.values())) == len(secrets) == 5
    assert {stat.S_IMODE(path.stat().st_mode) for path in stack.volume("secrets").iterdir()} == {0o600}
    assert requests.get(f"{api}/workers", timeout=60).status_code == 401
    with redis.Redis("127.0.0.1", stack.ports["redis"]) as anonymous, pytest.raises(redis.AuthenticationError):
        anonymous.ping()
    # Corral carries on without Redis, so a chat does not show that the password got through.
    with redis.Redis("127.0.0.1", stack.ports["redis"], password=secrets["redis_password"]) as client:
        wait_for(client.pubsub_channels, "a subscriber")

    stack.down()
    assert not any(stack.is_healthy(name) for name in ("api", "redis", "worker-1"))
    output = "".join(process.output for process in stack.processes.values())
    assert not any(secret in output for secret in secrets.values())

    assert stack.exec("secrets", "make-secrets", "/secrets", "rotate", "1").returncode == 0
    stack.up()
    assert stored_secrets().items() > secrets.items()
    assert [bool(process["fallback"]) for process in get("/secret-key")["processes"]] == [True] * len(CONTROL_PLANE)
    assert wait_for(ready_workers) == ids
    assert chat() == answer
    assert get("/events?kind=worker.drained")["total"] == 2

    # A killed router must not hold up drains for good.
    (killed,) = get("/routers")["routers"]
    stack.kill_and_replace("router")
    wait_for(lambda: killed["id"] not in [found["id"] for found in get("/routers")["routers"]], "its lease to go")


def test_the_epd_services_answer_about_an_image_and_stop_cleanly(tiny_vision_model, tmp_path, cleanup):
    services = read_services("--profile", "epd", env={"CORRAL_VISION_MODEL": tiny_vision_model, "CORRAL_THREADS": 1})
    stack = LocalStack({name: services[name] for name in services.keys() - WORKERS}, tmp_path, cleanup)
    api, router = (f"http://127.0.0.1:{stack.ports[name]}" for name in ("api", "router"))
    stack.up()
    headers = {"Authorization": f"Bearer {(stack.volume('secrets') / 'admin_key').read_text().strip()}"}

    def all_have_served():
        """The model is ready before the router has heard of the encoder, so the first answers may do without."""
        body = {"model": str(tiny_vision_model), "messages": about("red"), "max_tokens": 4, "temperature": 0}
        assert content(requests.post(f"{router}/v1/chat/completions", json=body, headers=headers, timeout=60))
        workers = requests.get(f"{api}/workers", headers=headers, timeout=60).json()["workers"]
        return {worker["worker_type"] for worker in workers if worker["requests_total"]} == TEAM

    wait_for(lambda: requests.get(f"{router}/readiness", timeout=60).ok, "the router to be ready")
    wait_for(all_have_served)
    stack.down()
