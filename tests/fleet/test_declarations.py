"""Checks, workflows and notifications in a fleet file."""

import json

import jsonschema
import pytest
import yaml

FILE = """
models:
  chat:
    first_token_timeout_secs: 20
    checks:
      - {name: sum, prompt: "What is 2 + 2?", expect: 4, every_secs: 60}
      - {name: same, compare: peers}
workflows:
  register:
    steps:
      - {name: sign-off, before: activate, approval: {}, when: {pool: prod}}
  upgrade:
    steps:
      - name: out
        drain:
      - {name: install, exec: {program: upgrade.sh}}
      - {name: back, resume: {}}
      - {name: soak, watch: {secs: 120, max_error_rate: 0.02}}
    on_failure:
      - {name: page, http: {url_env: PAGER_URL}}
notifications:
  - {events: [job.failed], url_env: PAGER_URL, format: slack}
  - {events: [worker.*], url_env: PAGER_URL, format: slack}
"""


@pytest.fixture
def corral(start_corral, tmp_path):
    (tmp_path / "upgrade.sh").touch(0o755)
    return start_corral("--hooks-dir", tmp_path)


@pytest.fixture
def apply(corral, tmp_path, receiver):
    def run(text, *flags, env=None):
        (tmp_path / "fleet.yaml").write_text(text)
        result = corral.cli(
            "apply", tmp_path / "fleet.yaml", "--wait", *flags, env={"PAGER_URL": receiver.hook} if env is None else env
        )
        return result.stdout if result.returncode == 0 else result.stderr

    return run


def test_the_diff_the_export_and_the_schema_follow(corral, apply, receiver):
    assert "+ workflow upgrade" in apply(FILE, "--dry-run")
    assert "workflows" not in corral.get("/fleet")
    assert "Workflows: 2 to change. Notifications: 2 to change." in apply(FILE)
    corral.declare("typed", {"name": "a", "wait": {"secs": 1}, "params": {"n": 2, "deep": [True, None, 1e20]}})
    corral.ok("PUT", "/notifications/by-rest", {"url": receiver.hook})
    exported = corral.cli("export").stdout
    jsonschema.validate(yaml.safe_load(exported), corral.get("/fleet/schema"))
    for text in (FILE, exported, json.dumps(yaml.safe_load(exported))):
        assert apply(text, "--prune", env={}).startswith("No changes")

    changed = apply(FILE.replace("secs: 120", "secs: 30"), env={"PAGER_URL": f"{receiver.hook}/rotated"})
    assert "step soak.watch.secs: 120.0 -> 30.0" in changed
    assert "$PAGER_URL: (hidden) -> (hidden)" in changed
    assert "rotated" not in changed
    required = FILE.replace("  upgrade:\n", "  upgrade:\n    params: {a: 1, NAME: null}\n")
    apply(required.replace("NAME", "old"))
    assert "params.new" in apply(required.replace("NAME", "new"))
    assert "on failure: page" in corral.cli("workflows", "get", "upgrade").stdout


def test_only_a_prune_removes_a_files_workflows(corral, apply):
    apply(FILE)
    corral.declare("by-rest", {"name": "a", "wait": {"secs": 1}})
    models = FILE.partition("workflows:")[0]
    assert apply(models).startswith("No changes")
    assert apply(f"{models}notifications: []").count("- notification") == 2
    assert apply(models, "--prune").count("- workflow") == 2
    assert list(corral.get("/fleet")["workflows"]) == ["by-rest"]
    assert corral.cli("workflows", "remove", "by-rest").returncode == 0
    assert "by-rest" not in corral.cli("workflows").stdout


def test_every_problem_is_reported_by_line_and_nothing_changes(corral, apply):
    lines = [
        ("pools: {a: {workers: ['http://127.0.0.1:9']}}", None),
        ("models:\n  chat:\n    checks:", None),
        ("      - {name: a, prompt: x, expect: '(4'}", "not a regular expression"),
        ("      - name: b", None),
        ("        promt: x", "Did you mean 'prompt'?"),
        ("workflows:\n  register:\n    steps:", None),
        ("      - {name: a, before: activte, approval: {}}", "Did you mean 'activate'?"),
        ("      - {name: verify, wait: {secs: 1}}", "already has a step named 'verify'"),
        ("      - {name: c, drain: {}}", "would cancel"),
        ("  resume: {steps: [{name: a, before: verify, watch: {}}]}", "only run after activate"),
        ("  apply: {steps: []}", "takes no steps"),
        ("  two words: {steps: [{name: a, check: {}}]}", "a name has up to 64"),
        ("  empty: {}", "at least one step"),
        ("  gone: {steps: [{name: a, remove: {}}, {name: b, resume: {}}]}", "has been removed by then"),
        ("  own:\n    steps:", None),
        ("      - {name: a, after: b, wait: {secs: 1}}", "a cycle"),
        ("      - {name: b, after: a, wait: {secs: 1}}", None),
        ("      - {name: c, reboot: {}}", "Unknown field 'reboot'"),
        ("      - {name: d, after: c}", "does nothing"),
        ("      - {name: e, drain: {}, resume: {}}", "has both drain and resume"),
        ("      - name: f\n        exec:", None),
        ("          program: missing.sh", "has no program 'missing.sh'"),
        ("      - {name: g, http: {url: 'ftp://a'}}", "expected an http or https URL"),
        ("      - {name: h, http: {url_env: UNSET_URL}}", "UNSET_URL is not set"),
        ("      - {name: i, http: {url_env: CORRAL_ADMIN_KEY}}", "Corral's own secrets"),
        ("      - just text", "expected keys and values"),
        ("notifications:", None),
        ("  - {url: 'http://a', events: [job.faild]}", "Did you mean 'job.failed'?"),
        ("  - {url: 'http://user:password@a'}", "credentials do not belong here"),
    ]
    reported, number = apply("\n".join(line for line, _ in lines)).splitlines(), 0
    for line, words in lines:
        number += line.count("\n") + 1
        found = [problem for problem in reported if problem.strip().startswith(f"line {number},")]
        assert [words in problem for problem in found] == [True] * bool(words), (line, reported)
    assert corral.get("/fleet") == {"pools": {}, "models": {}}
