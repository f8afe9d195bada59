"""Deployments as people type them, and what is made of a spec."""

import json

import pytest
import yaml

from corral.domain.deployment_specs import as_document
from corral.drivers import log_files
from corral.drivers.presets import EngineCommand
from corral.fleetfile import export, reading


def read(text):
    fleet = reading.read_file(f"deployments:\n  chat: {text}\n".encode())
    return fleet.deployments["chat"][0] if not fleet.problems else "\n".join(map(str, fleet.problems))


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        (
            "{engine: vLLM, model: m, args: [--seed, 007, --x, no]}",
            {"engine": "vllm", "model": "m", "args": ["--seed", "007", "--x", "no"]},
        ),
        ("{command: [run, --port, {port}]}", {"command": ["run", "--port", "{port}"]}),
        ("{command: [x], replicas: {max: '3'}}", {"command": ["x"], "replicas": {"max": 3}}),
        ("{command: [x], roles: {Prefill: , decode: {}}}", {"command": ["x"], "roles": {"prefill": {}, "decode": {}}}),
        (
            "{command: [x], kubernetes: {namespace: n, image: i, "
            "pod: {a: &n 1, b: '1', c: [true, 1Gi, *n], d: {<<: {e: .5}}}}}",
            {
                "command": ["x"],
                "kubernetes": {
                    "namespace": "n",
                    "image": "i",
                    "pod": {"a": 1, "b": "1", "c": [True, "1Gi", 1], "d": {"e": 0.5}},
                },
            },
        ),
    ],
)
def test_a_spec_reads_as_meant_and_exports_back(typed, clean):
    spec = read(typed)
    assert json.loads(json.dumps(as_document(spec))) == clean
    document = json.loads(json.dumps(export.to_document([], {}, deployments={"chat": spec})))
    for text in (json.dumps(document), yaml.safe_dump(document)):
        assert reading.read_file(text.encode()).deployments["chat"][0] == spec


@pytest.mark.parametrize(
    ("typed", "problem"),
    [
        ("{model: m}", "engine: give either engine"),
        ("{engine: vllm, command: [x], model: m}", "engine: give either engine"),
        ("{engine: vlm, model: m}", "engine: 'vlm' is not one of corral, "),
        ("{engine: vllm}", "model: it is required"),
        ("{engine: vllm, model: --help}", "model: it cannot begin with a dash"),
        ("{command: 'run --port 1'}", "command: expected a list"),
        ("{command: [x], replica: 2}", "Did you mean 'replicas'?"),
        ("{command: [x], replicas: -1}", "chat.replicas: Expected `int` >= 0"),
        ("{command: [x], replicas: 1001}", "chat.replicas: Expected `int` <= 1000"),
        ("{command: [x], replicas: {min: 3, max: 2}}", "replicas.min: min is 3, which is above max"),
        ("{command: [x], replicas: {min: 0}}", "'replicas.max' is required"),
        ("{command: [x], rollout: {max_surge: 0}}", "rollout.max_surge: max_surge and max_unavailable are both 0"),
        ("{command: [x], rollout: {canary: {percent: 101}}}", "canary.percent"),
        ("{command: [x], roles: {prefill: {}}}", "'roles.decode' is required"),
        ("{command: [x], replicas: 2, roles: {prefill: {}, decode: {}}}", "each role has its own replicas"),
        ("{engine: llamacpp, model: m, roles: {prefill: {}, decode: {}}}", "cannot split"),
        ("{command: [x], labels: {policy: best}}", "labels.policy"),
        ("{command: [x], kubernetes: {namespace: A_b, image: i}}", "kubernetes.namespace"),
        ("{command: [x], kubernetes: {namespace: n, image: i, pod: {spec: {}}}}", "directly under pod"),
        pytest.param("{{command: [x], args: [{}]}}".format(",".join(["a" * 10_000] * 7)), "at most 64 KiB", id="large"),
    ],
)
def test_a_bad_spec_names_its_line_and_field(typed, problem):
    assert read(typed).startswith("line 2, deployments.chat")
    assert problem in read(typed)


def test_the_presets_for_roles():
    def words(engine, role):
        roles = "roles: {prefill: {args: ['{role}']}, decode: {}}"
        spec = read(f"{{engine: {engine}, model: m, args: [-a], {roles}}}")
        return " ".join(EngineCommand(spec, role, "h", 1, 2).words(["worker"]))

    assert (
        words("corral", "prefill") == "worker --model m --role prefill --host h --port 1 --bootstrap-port 2 -a prefill"
    )
    assert words("sglang", "prefill").endswith(
        "--disaggregation-mode prefill --disaggregation-bootstrap-port 2 -a prefill"
    )
    assert words("sglang", "decode").endswith("--port 1 --disaggregation-mode decode -a")
    assert "NixlConnector" in words("vllm", "decode")


def test_logs_are_bounded_while_their_writer_keeps_them_open(tmp_path):
    with (path := tmp_path / "replica.log").open("ab", buffering=0) as log:
        for _ in range(3):
            log.write(b"x" * log_files.MAX_LOG_BYTES + b"before\xff\n")
            log_files.rotate(path)
        log.write(b"after\n")
    assert sum(one.stat().st_size for one in tmp_path.iterdir()) == log_files.MAX_LOG_BYTES + 6
    assert log_files.read_tail(path).endswith("xbefore\ufffd\nafter\n")
    for number in range(log_files.KEPT_LOGS + 5):
        (tmp_path / f"ended-{number}.log").touch()
    log_files.prune(tmp_path, {"replica"})
    assert (len(list(tmp_path.glob("ended*"))), path.exists()) == (log_files.KEPT_LOGS, True)
