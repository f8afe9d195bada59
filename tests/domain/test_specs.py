import pytest

from corral.domain.decoding import convert, decode
from corral.domain.errors import InvalidRequest
from corral.domain.specs import HealthSpec, ModelSettings, WorkerPatch, WorkerRequest

URL = "http://gpu1:8000"


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"worker_typ": "prefill"}, "worker_typ", "Did you mean 'worker_type'"),
        ({"health": {"timeout_sec": 1}}, "health.timeout_sec", "Did you mean 'timeout_secs'"),
        ({"models": [{"id": "m", "alias": []}]}, "models[0].alias", "Did you mean 'aliases'"),
        ({"zzz": 1}, "zzz", "Valid ones: api_key"),
        ({"http_pool": {}}, "http_pool", "does not act on"),
        ({"health": {"drain_settle_secs": 5}}, "health.drain_settle_secs", "does not act on"),
        ({"worker_type": "prefil"}, "worker_type", "decode, encode, prefill, regular"),
        ({"priority": "high"}, "priority", "Expected `int`"),
        ({"cost": 1e-320}, "cost", ">= 1e-06"),
        ({"labels": {"zone": 1}}, "labels[...]", "Expected `str`"),
        ({"labels": {"policy": "roundrobin"}}, "labels.policy", "round_robin, random"),
        ({"models": [{}]}, "models[0].id", "required"),
        ({"models": [{"id": "a"}, {"id": "a"}]}, "models", "twice"),
        ({"connection_mode": "grpc"}, "connection_mode", "scheme is 'http'"),
        ({"bootstrap_port": 8998}, "bootstrap_port", "prefill and encode"),
        ({"api_key": "key\n"}, "api_key", "spaces"),
        ({"runtime": "vllm", "runtime_type": "sglang"}, "runtime_type", "two names"),
    ],
)
def test_a_bad_spec_is_refused_by_field(fields, param, words):
    with pytest.raises(InvalidRequest) as refusal:
        convert({"url": URL, **fields}, WorkerRequest).spec()
    assert refusal.value.param == param
    assert words in refusal.value.message


@pytest.mark.parametrize("body", [b"{", b"\xff", b"[" * 100_000, b"[]", b""])
def test_a_body_that_is_no_spec_is_refused(body):
    with pytest.raises(InvalidRequest):
        decode(body, WorkerRequest)


def test_a_body_saved_with_a_byte_order_mark_is_read():
    assert decode(b'\xef\xbb\xbf{"url": "http://gpu1:8000"}\r\n', WorkerRequest).url == URL


def test_choices_take_any_letter_case_and_runtime_has_two_names():
    spec = convert({"url": URL, "worker_type": "Prefill", "runtime": "vLLM"}, WorkerRequest).spec()
    assert (spec.worker_type, spec.runtime_type) == ("prefill", "vllm")


def test_a_patch_merges_labels_and_health():
    fields = {"url": URL, "labels": {"a": "1", "b": "2"}, "health": {"timeout_secs": 9}, "cost": 3}
    change = {"labels": {"a": None, "c": "3"}, "health": {"failure_threshold": 1}, "priority": 0}
    spec = convert(change, WorkerPatch).applied_to(convert(fields, WorkerRequest).spec())
    assert spec.labels == {"b": "2", "c": "3"}
    assert spec.health == HealthSpec(timeout_secs=9, failure_threshold=1)
    assert (spec.priority, spec.cost) == (0, 3)


def test_a_policy_is_one_name_or_one_for_each_role():
    assert convert({"policy": "round_robin"}, ModelSettings).policy_for("decode") == "round_robin"
    by_role = convert({"policy": {"prefill": "least_load"}}, ModelSettings)
    assert (by_role.policy_for("prefill"), by_role.policy_for("decode")) == ("least_load", None)
