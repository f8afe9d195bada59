import pytest

from tests.support.processes import run_corral
from tests.support.waiting import wait_for


def listed(corral):
    return {worker["url"]: worker for worker in corral.get("/workers")["workers"]}


def test_flags_are_a_source_of_their_own(start_corral, http_engine):
    kept, dropped, dead, by_rest = http_engine(), http_engine(), http_engine(started=False), http_engine()
    corral = start_corral("--worker-urls", kept.url, dropped.url, dead.url, "--policy", "round_robin")
    kept_id = listed(corral)[kept.url]["id"]
    corral.wait_worker(kept_id, status="ready")
    assert corral.chat().ok, "a dead URL holds up no other"
    corral.accept("PATCH", f"/workers/{kept_id}", {"labels": {"zone": "b"}})
    corral.add(by_rest.url)
    corral.kill()

    corral = start_corral()
    assert len(listed(corral)) == 4, "no flags at all prune nothing"
    corral.kill()

    corral = start_corral(env={"CORRAL_WORKER_URLS": f"{kept.url} {dead.url}"})
    wait_for(lambda: listed(corral).keys() == {kept.url, dead.url, by_rest.url})
    assert corral.worker(kept_id)["labels"] == {"zone": "b"}
    dead.start()
    wait_for(lambda: listed(corral)[dead.url]["status"] == "ready")


def test_role_flags_take_bootstrap_ports(start_corral, http_engine):
    urls = [http_engine().url for _ in range(4)]
    flags = ("--encode", urls[0], "none", "--prefill", urls[1], 8998, f"--prefill={urls[2]}", "--decode", urls[3])
    workers = listed(start_corral("--epd-disaggregation", *flags))
    assert [(workers[url]["worker_type"], workers[url]["bootstrap_port"]) for url in urls] == [
        ("encode", None),
        ("prefill", 8998),
        ("prefill", None),
        ("decode", None),
    ]


def test_a_fleet_file_is_applied_at_start_and_a_bad_one_leaves_the_last_good_state(start_corral, http_engine, tmp_path):
    engine, file = http_engine(), tmp_path / "fleet.yaml"
    file.write_text(f"pools:\n  chat:\n    workers:\n      - {engine.url}\n")
    corral = start_corral("--fleet", file)
    corral.wait_worker(listed(corral)[engine.url]["id"], status="ready", source="file")
    corral.kill()

    file.write_text("pools:\n  chat:\n    workers:\n")
    flags = ("--fleet", file, "--worker-urls", http_engine().url)
    result = run_corral("serve", "--port", 0, "--data-dir", corral.data_dir, *flags)
    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: In {file}: line 3, pools.chat.workers:")
    assert listed(start_corral()).keys() == {engine.url}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--prefill grpc://127.0.0.1:1", "--prefill: prefill workers need decode workers"),
        ("--worker-urls 127.0.0.1:1 127.0.0.1:1", "already listed"),
        ("--worker-urls 127.0.0.1:1 8998", "Only prefill and encode workers"),
        ("--pd-disaggregation --worker-urls 127.0.0.1:1", "needs --prefill and --decode"),
        ("--pd-disaggregation --epd-disaggregation", "contradict"),
        ("--fleet no-such-file.yaml", "Cannot read the fleet file"),
    ],
)
def test_bad_flags_stop_start_up_with_one_line(tmp_path, flags, words):
    result = run_corral("serve", "--port", 0, "--data-dir", tmp_path, *flags.split())
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and words in line


def test_a_worker_that_moves_from_the_flags_to_the_file_stays(start_corral, tmp_path, http_engine):
    stays, moves = http_engine().url, http_engine().url
    start_corral("--worker-urls", stays, moves).kill()
    (tmp_path / "fleet.yaml").write_text(f"pools: {{default: {{workers: ['{moves}']}}}}")
    corral = start_corral("--worker-urls", stays, "--fleet", tmp_path / "fleet.yaml")
    assert "From flags: No changes" in corral.output and listed(corral).keys() == {stays, moves}
