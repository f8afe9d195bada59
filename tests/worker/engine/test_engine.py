import threading
from random import Random

import pytest
import torch
from safetensors.torch import load_file, save_file

from corral_worker.engine import kv_copier
from corral_worker.engine.engine import Engine
from corral_worker.engine.page_pool import PagePool
from corral_worker.engine.request import HostKV, Request
from corral_worker.engine.scheduler import Scheduler
from corral_worker.raw import RawTensor
from corral_worker.sampling_params import SamplingParams
from tests.worker.local import (
    GREEDY,
    copy_model,
    generate,
    load,
    make_runner,
    random_prompt,
    reference,
    reference_tokens,
)

PROMPTS = [random_prompt(length) for length in (1, 15, 16, 17, 40, 70)]
NEW_TOKENS = 40
SCHEDULES = {
    "alone": {"max_running": 1},
    "batched": {},
    "chunked": {"step_tokens": 7},
    "preempted": {"pages": 8},
    "chunked and preempted": {"pages": 8, "step_tokens": 7},
}
SCHEDULES |= {f"{name}, overlapped": options | {"overlaps": True} for name, options in SCHEDULES.items()}


@pytest.fixture(scope="module")
def expected(tiny):
    model = reference(tiny)
    return [reference_tokens(model, prompt, NEW_TOKENS) for prompt in PROMPTS]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_greedy_tokens_match_transformers_however_they_are_scheduled(tiny, expected, schedule):
    requests = [Request("r", prompt, NEW_TOKENS, sampling=GREEDY) for prompt in PROMPTS]
    preempted = generate(tiny, requests, **SCHEDULES[schedule])
    assert [request.output for request in requests] == expected
    assert bool(preempted) == ("preempted" in schedule)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_imported_prompts_give_the_same_tokens_and_are_never_computed(tiny, expected, schedule, monkeypatch):
    monkeypatch.setattr(kv_copier, "STAGING_BYTES", 5000)  # nine tokens at a time
    scheduler = Scheduler(PagePool(64), max_running=16, step_tokens=30)
    engine = Engine(scheduler, make_runner(*load(tiny)), overlaps="overlapped" in schedule)
    engine.add(*(Request("r", prompt, 1, prefill_only=True) for prompt in PROMPTS))
    updates = []
    while len(updates) < len(PROMPTS):
        updates += engine.step()
    requests = [
        Request("r", update.request.prompt, NEW_TOKENS, sampling=GREEDY, remote_prefill=True, host_kv=update.result)
        for update in sorted(updates, key=lambda update: update.request.length)
    ]
    preempted = generate(tiny, requests, **SCHEDULES[schedule])
    assert [request.output for request in requests] == expected
    assert bool(preempted) == ("preempted" in schedule)
    assert not any(request.computed_prompt_tokens for request in requests)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_cache_hits_change_no_token(tiny, expected, schedule):
    prompts = [PROMPTS[5], PROMPTS[5], PROMPTS[5] + expected[5][:20]]
    requests = [Request("r", prompt, 20, sampling=GREEDY) for prompt in prompts]
    generate(tiny, requests, **SCHEDULES[schedule])
    assert [request.output for request in requests] == [expected[5][:20], expected[5][:20], expected[5][20:]]
    assert min(request.cached_tokens for request in requests[1:]) >= 64


def test_a_seed_gives_the_same_tokens_however_they_are_scheduled(tiny):
    def outputs(seed, schedule):
        sampling = SamplingParams(top_k=5, frequency_penalty=0.5)
        requests = [Request("r", prompt, NEW_TOKENS, sampling=sampling, random=Random(seed)) for prompt in PROMPTS]
        generate(tiny, requests, **SCHEDULES[schedule])
        return [request.output for request in requests]

    assert outputs(1, "alone") == outputs(1, "chunked and preempted") != outputs(2, "batched")
    assert outputs(1, "alone") == outputs(1, "chunked and preempted, overlapped")


def test_a_stop_token_ends_a_request_whose_next_step_has_begun(tiny, expected):
    stops = [output[5] for output in expected]
    requests = [
        Request("r", prompt, NEW_TOKENS, stop_tokens=frozenset({stop}), sampling=GREEDY)
        for prompt, stop in zip(PROMPTS * 2, stops * 2, strict=True)
    ]
    generate(tiny, requests, pages=8, overlaps=True)
    cut = [output[: output.index(stop) + 1] for output, stop in zip(expected, stops, strict=True)]
    assert [request.output for request in requests] == cut * 2


def test_a_step_is_started_before_the_last_ones_tokens_are_read(tiny):
    request, runner, made_at_start = Request("r", PROMPTS[1], 4, sampling=GREEDY), make_runner(*load(tiny)), []
    start = runner.start
    runner.start = lambda plan: made_at_start.append(len(request.output)) or start(plan)
    engine = Engine(Scheduler(PagePool(64), 1, 100), runner, overlaps=True)
    engine.add(request)
    while not request.has_ended:
        engine.step()
    assert made_at_start == [0, 0, 1, 2]


def test_a_slow_copy_holds_up_no_decode_and_keeps_its_pages_from_others(tiny, expected, monkeypatch):
    may_copy, write = threading.Event(), kv_copier.KvCopier._write
    monkeypatch.setattr(kv_copier.KvCopier, "_write", lambda *given: may_copy.wait(60) and write(*given))
    nonsense = RawTensor.from_torch(torch.full((2, 70, 4, 16), torch.nan))
    state = RawTensor.from_torch(torch.zeros(64))
    restored = Request("restored", PROMPTS[5], 9, remote_prefill=True, host_kv=HostKV(70, nonsense, state))
    other = Request("other", PROMPTS[1], NEW_TOKENS, sampling=GREEDY)
    scheduler = Scheduler(PagePool(64), 4, 100)
    engine = Engine(scheduler, make_runner(*load(tiny)), overlaps=True)
    engine.add(restored, other)
    engine.step()
    engine.abort(restored)
    while len(other.output) < 25:
        engine.step()
    may_copy.set()
    while not scheduler.idle:
        engine.step()
    assert (other.output, scheduler.pool.used) == (expected[1], 0)


def test_repetition_penalty_matches_transformers(tiny, expected):
    request = Request("r", PROMPTS[4], NEW_TOKENS, sampling=SamplingParams(temperature=0, repetition_penalty=1.5))
    generate(tiny, [request])
    assert request.output != expected[4]
    assert request.output == reference_tokens(reference(tiny), PROMPTS[4], NEW_TOKENS, repetition_penalty=1.5)


def test_a_request_that_turns_to_nan_fails_alone(tiny, expected, tmp_path):
    poison = min(set(range(259)) - {*PROMPTS[1], *expected[1]})
    weights = load_file(tiny / "model.safetensors")
    weights["model.embed_tokens.weight"][poison] = float("nan")
    save_file(weights, copy_model(tiny, tmp_path) / "model.safetensors")

    bad, good = Request("bad", [poison] * 40, 5), Request("good", PROMPTS[1], NEW_TOKENS, sampling=GREEDY)
    generate(tmp_path, [bad, good])
    assert (bad.output, good.output) == ([], expected[1])
