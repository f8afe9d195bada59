"""Real workers with a tiny model: split answers equal a single worker's, whatever dies."""

import signal
from pathlib import Path

import requests

from tests.support.corral import HELLO, MODEL, NO_PROBES, content, error
from tests.support.pictures import about
from tests.support.smg import Smg
from tests.support.team import ROLES, register, workers
from tests.support.waiting import wait_for
from tests.support.worker_admin import holdings, records, wait_idle

NAMED = ("--served-model-name", MODEL)
GREEDY = {"temperature": 0, "max_tokens": 12}
LARGE = (200, 200)


def choices(corral, **fields):
    response = corral.chat(**GREEDY | fields)
    assert response.ok, response.text
    return [(choice["message"]["content"], choice["finish_reason"]) for choice in response.json()["choices"]]


def shared_files(corral):
    """Other tests use shared memory too. A router's files are named after a lock that it holds open."""
    held = (str(descriptor.resolve()) for descriptor in Path(f"/proc/{corral.pid}/fd").iterdir())
    locks = [Path(name) for name in held if name.startswith("/dev/shm/") and name.endswith(".lock")]
    return [file for lock in locks for file in lock.parent.glob(f"{lock.stem}*")]


def test_split_answers_equal_a_single_workers(start_corral, tiny_vision_model, cleanup):
    single, split = (start_corral(*NO_PROBES, folder=name) for name in ("single", "split"))
    with workers(tiny_vision_model, *NAMED, regular=1, encode=1, prefill=1, decode=1) as team:
        [regular], [encode], [prefill], [decode] = team.values()
        register(single, regular)
        register(split, encode, prefill, decode)
        for corral in (single, split):
            corral.ok("PUT", f"/models/{MODEL}", {"max_image_tiles": 17})
        cases = [
            {},
            {"max_tokens": 1},
            {"temperature": 1, "seed": 5, "n": 3, "presence_penalty": 1},
            {"regex": "[a-f]{6}"},
            {"messages": about("red", size=LARGE)},
            {"messages": about("blue", size=LARGE)},
            {"messages": about("red", "blue"), "temperature": 1, "seed": 5, "n": 3},
        ]
        expected = [choices(single, **case) for case in cases]
        assert expected[4] != expected[5]
        assert [choices(split, **case) for case in cases] == expected
        assert split.open_stream(**GREEDY).finish().text == expected[0][0][0]

        split.finish(split.drain(encode.id))
        assert choices(split, messages=about("green")) == choices(single, messages=about("green"))
        assert records(prefill.url)[-1].images_encoded == 1

        port = split.worker(prefill.id)["bootstrap_port"]
        smg = Smg("--pd-disaggregation", "--prefill", prefill.url, port, "--decode", decode.url)
        cleanup.callback(smg.kill)
        smg.wait_models([MODEL])
        before = len(records(decode.url))
        body = {"model": MODEL, "messages": HELLO, **GREEDY}
        through_smg = content(requests.post(f"{smg.url}/v1/chat/completions", json=body, timeout=120))
        assert through_smg == expected[0][0][0].rstrip("\ufffd")  # SMG drops an unfinished last character
        for worker in (encode, prefill, decode):
            wait_idle(worker.url)
        assert len(records(decode.url)) == before + 1
        assert {record.computed_prompt_tokens for record in records(decode.url)} == {0}


def test_killing_each_leg_gives_a_retry_and_leaves_nothing_behind(start_corral, tiny_vision_model, in_background):
    corral = start_corral(*NO_PROBES, "--multimodal-tensor-transport", "auto")
    with workers(tiny_vision_model, *NAMED, encode=2, prefill=2, decode=2) as team:
        register(corral, *(members[0] for members in team.values()))
        register(corral, *(members[1] for members in team.values()), priority=1)
        corral.ok("PUT", f"/models/{MODEL}", {"max_image_tiles": 17})
        messages = about("red", size=LARGE)
        expected = choices(corral, messages=messages)
        for role in ROLES:
            # Frozen first, so that it dies while the other legs wait for it.
            victim = team[role].pop(0)
            victim.signal(signal.SIGSTOP)
            asking = in_background(choices, corral, messages=messages)
            waiting = team["decode" if role == "prefill" else "prefill"][0]
            wait_for(lambda waiting=waiting: holdings(waiting.url).ByteSize())
            files = wait_for(lambda: shared_files(corral)) if role != "decode" else []
            victim.kill()
            assert asking.result() == expected
            for members in team.values():
                wait_idle(members[0].url)
            assert [file for file in files if file.exists()] == shared_files(corral) == []
        team["decode"][0].kill()
        assert "The decode worker failed" in error(corral.chat(messages=messages), 502)["message"]
        for role in ("encode", "prefill"):
            wait_idle(team[role][0].url)
        assert shared_files(corral) == []
