import json
import re

import jsonschema
import msgspec
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.domain.decoding import convert
from corral.domain.snapshot import Snapshot
from corral.domain.specs import WorkerSpec
from corral.fleetfile.format import json_schema
from corral.fleetfile.ownership import Options
from corral.fleetfile.planning import Registry, plan
from corral.fleetfile.problems import InvalidFleet
from corral.fleetfile.reading import read_file
from tests.support.processes import ROOT

MANUAL = re.search(r"```yaml\n(.*?)```", (ROOT / "docs" / "fleet-file.md").read_text(), re.DOTALL)[1]
PLAIN = """\
pools:
  chat:
    workers:
      - {url: "http://gpu{1..2}:8000", priority: 60, labels: {zone: "no", note: "né 🐎"}}
models:
  m: {policy: round_robin}
"""


def planned(data, **variables):
    data = data.encode() if isinstance(data, str) else data
    return plan(read_file(data), Registry(Snapshot(), (), {}), Options("file", variables))


def problems(data):
    with pytest.raises(InvalidFleet) as refusal:
        planned(data)
    return refusal.value.message


def test_the_manuals_example_is_read_and_fits_the_schema():
    upserts = [*planned(MANUAL, GPU5_KEY="key\n").upserts.values()]
    assert [(u.spec.pool, u.spec.worker_type) for u in upserts] == [
        *[("chat", "regular")] * 5,
        *[("vision", "encode")] * 2,
        ("vision", "prefill"),
        *[("vision", "decode")] * 4,
    ]
    assert (upserts[4].api_key, upserts[6].spec.url, upserts[6].spec.bootstrap_port) == (
        "key",
        "grpc://enc2:9000",
        8998,
    )
    jsonschema.validate(yaml.safe_load(MANUAL), json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"pools": {"chat": {"wrokers": []}}}, json_schema())


def test_the_published_schema_is_current():
    assert json.loads((ROOT / "docs" / "fleet.schema.json").read_text()) == json.loads(json.dumps(json_schema()))


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        PLAIN.encode("utf-16-be"),
        "# The fleet\n---\n" + PLAIN.replace("\n", "   # note\n\n") + "...\n",
        PLAIN + "---\n",
        PLAIN.replace('"http:', '"  HTTP:').replace("workers", "Workers ").replace("round_robin", "Round_Robin"),
        PLAIN.replace('"no"', "no").replace("60", '"60"'),
        json.dumps(yaml.safe_load(PLAIN), indent="\t"),
        json.dumps({"$schema": "fleet.schema.json", **yaml.safe_load(PLAIN)}, separators=",:"),
        """
x-base: &base {priority: 1, labels: &labels {zone: no, note: né 🐎}}
pools:
  chat:
    workers:
      - {<<: *base, url: "http://gpu1:8000", priority: 60}
      - {url: "http://gpu2:8000", priority: 60, labels: *labels}
models: {m: {policy: round_robin}}
""",
    ],
)
def test_files_as_people_save_them_mean_the_same(saved):
    assert planned(saved) == planned(PLAIN)
    assert [*planned(saved).upserts.values()][1].spec.labels == {"zone": "no", "note": "né 🐎"}


def test_every_problem_is_named_at_once_by_line_and_field():
    found = problems("""\
pools:
  chat:
    wrokers: []
    workers:
      - http://gpu{1..2}:8000
      - HTTP://GPU2:8000/
      - url: grpc://gpu5:9000
        lables: {zone: b}
        priority: high
        health:
          timeout_secs: -1
        api_key_env: NEVER_SET
      - {url: "ftp://gpu6:21", api_key: hunter2}
      - {labels: {}}
  vision:
    prefill: ["grpc://pre1:9000"]
  chat: {}
models:
  m: {policy: fastest, aliases: [n]}
  n: {}
polls: {}
""").splitlines()
    expected = [
        ("line 3, pools.chat.wrokers", "Did you mean 'workers'"),
        ("line 6, pools.chat.workers[1]", "already listed (line 5"),
        ("line 8, pools.chat.workers[2].lables", "Did you mean 'labels'"),
        ("line 9, pools.chat.workers[2].priority", "Expected `int`"),
        ("line 11, pools.chat.workers[2].health.timeout_secs", "> 0"),
        ("line 12, pools.chat.workers[2].api_key_env", "NEVER_SET is not set"),
        ("line 13, pools.chat.workers[3].api_key", "api_key_env"),
        ("line 13, pools.chat.workers[3].url", "'ftp' is not supported"),
        ("line 14, pools.chat.workers[4]", "url is missing"),
        ("line 16, pools.vision.prefill[0]", "need decode workers"),
        ("line 17, chat", "already given on line 2"),
        ("line 19, models.m.policy", "least_load"),
        ("line 19, models.m", "already names the model n"),
        ("line 21, polls", "Did you mean 'pools'"),
    ]
    assert found[0] == f"{len(expected)} problems:"
    for line, (place, words) in zip(found[1:], expected, strict=True):
        assert line.strip().startswith(f"{place}: ") and words in line, line
    assert "hunter2" not in "".join(found)


BOMB = "x-0: &a0 [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"x-{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(12)
)
REFUSED = {
    "is empty": "# nothing but a comment\n",
    "cut short": "pools:\n  chat:\n    workers:\n",
    "line 2: not valid YAML or JSON: expected `key": "pools:\n  chat\n    workers: [http://a]\n",
    "line 4: not valid YAML or JSON: expected `key": "pools:\n  chat:\n    pool: a\n    workers\n    cost: 1\n",
    "line 3: not valid YAML or JSON: a comma or a bracket": "pools:\n  chat:\n    workers: [a, b\n\nmodels: {}\n",
    "line 2: not valid YAML or JSON: a comma or a bracket": '{\n  "pools": {}\n  "models": {}\n}',
    "bracket that opens on line 2": "pools:\n  chat: [a,\nmodels:\n  m: {}\n",
    "line 2: not valid YAML or JSON: a quote": 'pools:\n  a: "x\n  b: y\n  c: "z"\n',
    "line 3: not valid YAML or JSON: did not find": "pools:\n  a: {}\n b: {}\n",
    "line 1: not valid YAML or JSON: a quote": '{"pools": {"chat": {"workers": ["http://gp\n',
    "spaces, not tabs": "pools:\n\tchat: {}\n",
    "put quotes around it": "pools: {chat: {workers: [http://gpu{1..4}:8000]}}",
    "line 2: not UTF-8": "pools: {}\n# né\n".encode("latin-1"),
    "control character": "pools: {}\n\x00\n",
    "expected keys and values": "- http://gpu1:8000\n",
    "tag !mine": "pools: !mine {}",
    "no complete anchor": "pools: &loop {chat: *loop}",
    "too many values": BOMB,
    "nested more than": "[" * 30 + "]" * 30,
    "nest": "[" * 1_000_000,
    "larger than 5 MB": "#" * 5_000_001,
    "more than 20000 workers": "pools: {p: {workers: ['a:{1..15000}', 'b:{1..5001}']}}",
    "Corral's own secrets": "pools: {p: {workers: [{url: 'a:1', api_key_env: CORRAL_SECRET_KEY}]}}",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_file_that_cannot_be_used_is_refused_with_its_cause(cause):
    assert cause in problems(REFUSED[cause])


_WORDS = st.sampled_from(
    ["pools", "models", "workers", "prefill", "url", "labels", "health", "policy", "<<", "a:1", ""]
)
_DOCUMENTS = st.recursive(
    st.none() | st.integers(-1, 1) | _WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=3),
)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(value=_DOCUMENTS, cut=st.integers(0, len(MANUAL)))
def test_nothing_but_a_refusal_comes_of_any_document_or_any_cut(value, cut):
    documents = [value, {"pools": {"p": value}}, {"pools": {"p": {"workers": [value]}}}, {"models": {"m": value}}]
    for data in [*map(json.dumps, documents), MANUAL[:cut]]:
        try:
            result = planned(data)
        except InvalidFleet as refusal:
            assert refusal.message
        else:
            assert len(result.diff.added) == len(result.upserts)


def test_other_spellings_of_names_and_values_are_read():
    text = """\
pools:
  chat:
    workers:
\t
      - {url: "a:1", cost: .5, api_key_env: " KEY ", health: {disable_health_check: yes}, labels: {"<<": x}}
models:
  m: {policy: {Prefill: least_load}}
"""
    found = planned(text, KEY="k")
    (spec,) = (upsert.spec for upsert in found.upserts.values())
    assert (spec.cost, spec.health.disable_health_check, spec.labels) == (0.5, True, {"<<": "x"})
    assert found.models["m"].policy_for("prefill") == "least_load"


def test_every_fault_inside_a_nested_value_is_named():
    message = problems("models:\n  m:\n    policy:\n      prefill: x\n      decode: y\n")
    assert re.search(r"line 4.*'x'.*line 5.*'y'", message, re.DOTALL)


def test_a_set_of_long_urls_is_refused_before_it_is_made():
    assert "a URL is longer than 2000" in problems(f"pools: {{a: {{workers: ['a:{{1..20000}}/{'a' * 90_000}']}}}}")


_SLIPS = st.binary(max_size=2) | st.sampled_from(
    [
        *(bytes([mark]) for mark in b"{}[]:,-?&*!|>'\"%#\\\t\n "),
        b"&a ",
        b"*a",
        b"<<: ",
        b"---\n",
        b'"\\ud800"',
        b'"\\0"',
    ]
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(st.integers(0, len(MANUAL)), st.integers(0, 8), _SLIPS), min_size=1, max_size=3))
def test_a_file_with_slips_is_refused_or_gives_sound_specs(slips):
    data = bytearray(MANUAL.encode())
    for at, length, typed in slips:
        data[at : at + length] = typed
    try:
        specs = [upsert.spec for upsert in planned(bytes(data), GPU5_KEY="key").upserts.values()]
    except InvalidFleet as refusal:
        assert refusal.message.encode()
    else:
        assert all(spec == convert(msgspec.to_builtins(spec), WorkerSpec).normalized() for spec in specs)


def test_50_problems_are_shown_and_reading_stops_at_1000():
    lines = problems("".join(f"key{number}: 1\n" for number in range(1500))).splitlines()
    assert (lines[0], len(lines[1:-1]), lines[-1].strip()) == ("1000 problems:", 50, "and 950 more")
