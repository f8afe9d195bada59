import pytest

from tests.controllers.discovery.documents import pod

PORTS, BOOTSTRAP, PREFILL = "smg.ai/worker-ports", "sglang.ai/bootstrap-port", {"role": "prefill"}


def test_annotations_give_one_worker_for_each_port():
    annotations = {PORTS: "1, 2", BOOTSTRAP: "8,9", "smg.ai/kv-connector": "NixlConnector", "smg.ai/kv-engine-id": "e"}
    specs = pod("a", annotations, labels=PREFILL, ip="::1").specs
    assert [(s.url, s.worker_type, s.bootstrap_port, s.kv_connector, s.kv_engine_id) for s in specs] == [
        ("[::1]:1", "prefill", 8, "NixlConnector", "e"),
        ("[::1]:2", "prefill", 9, "NixlConnector", "e"),
    ]
    (spec,) = pod("a", {BOOTSTRAP: "8"}, labels={"decode": "yes"}).specs
    assert (spec.url, spec.worker_type, spec.bootstrap_port) == ("127.0.0.1:8000", "decode", None)


@pytest.mark.parametrize(
    ("naming", "models"),
    [(None, []), ("namespace", ["team"]), ("label:role", ["regular"]), ("annotation:m", ["org/m"]), ("label:m", [])],
)
def test_the_model_is_named_as_the_flag_says(naming, models):
    (spec,) = pod("a", {"m": "org/m"}, naming=naming).specs
    assert [model.id for model in spec.models] == models


@pytest.mark.parametrize(
    ("annotations", "words"),
    [
        *(({PORTS: ports}, f"{PORTS} is {ports!r}; give ports") for ports in ("", "0", "65536", "1,", "-1", "１")),
        ({PORTS: "1,1"}, "each port once"),
        ({PORTS: ",".join(map(str, range(1, 66)))}, "at most 64"),
        ({PORTS: "1,2,3", BOOTSTRAP: "8,9"}, f"{BOOTSTRAP} is '8,9'; give one value, or one for each port"),
        ({"smg.ai/kv-connector": "MooncakeConnector"}, "change smg.ai/kv-engine-id"),
        ({"smg.ai/kv-connector": "a\0b"}, "change smg.ai/kv-connector"),
        ({"m": "x" * 513}, "change what --model-id-from names"),
    ],
)
def test_a_bad_annotation_is_explained(annotations, words):
    spoiled = pod("a", annotations, labels=PREFILL, naming="annotation:m")
    assert words in spoiled.error and not spoiled.specs


def test_a_pod_needs_exactly_one_role_and_an_address():
    assert pod("a", labels={"role": "other"}) is None and pod("a", phase="Failed") is None
    assert "--prefill-selector and --decode-selector" in pod("a", labels=PREFILL | {"decode": "yes"}).error
    assert (pod("a", ip="").specs, pod("a", ip="").error) == ((), None)
