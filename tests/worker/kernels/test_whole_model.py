from random import Random
from types import SimpleNamespace

import pytest
import torch

from corral_worker.engine import kv_copier
from corral_worker.engine.cuda_graphs import cuda_capture
from corral_worker.engine.engine import Engine
from corral_worker.engine.page_pool import PagePool
from corral_worker.engine.plan import Plan
from corral_worker.engine.request import Chunk, Image, Request
from corral_worker.engine.scheduler import Scheduler
from corral_worker.kernels.torch_ops import TorchKernels
from corral_worker.raw import RawTensor
from corral_worker.sampling_params import SamplingParams
from tests.worker.kernels.conftest import DEVICE
from tests.worker.kernels.synthetic import make_config, make_runner, run_to_end
from tests.worker.kernels.waits import Waits, waits_forbidden

PAGES = 12
EVERYTHING = SamplingParams(0.9, 0.9, 20, 0.01, 0.5, 0.5, 1.2, {7: -100})
ANY_TOKEN = SimpleNamespace(is_terminated=False, error="", token_bitmask=lambda: b"\xff" * 25, accept_token=int)


def greedy(config, kernels, capture=None):
    runner = make_runner(config, kernels, torch.float32, DEVICE, PAGES)
    if capture:
        runner.capture_graphs(capture)
    plans = [(40, 3), (15, 6), (33, 5)]
    requests = [Request("r", list(range(length)), new, sampling=SamplingParams(temperature=0)) for length, new in plans]
    outputs = run_to_end(runner, requests, PAGES, step_tokens=30)
    assert list(map(len, outputs)) == [3, 6, 5] and requests[2].cached_tokens == 32
    return outputs


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "Qwen3ForCausalLM"])
def test_both_paths_give_the_same_tokens(triton_kernels, architecture):
    config = make_config(architecture)
    assert greedy(config, triton_kernels) == greedy(config, TorchKernels())


def test_padded_replays_give_the_same_tokens(triton_kernels):
    """Without a GPU, a replay runs the model again on the graph's own inputs, which tests all but the capture."""
    capture, replays = cuda_capture() if DEVICE.type == "cuda" else lambda run: run, []

    def counting(run):
        replay = capture(run)
        return lambda: replays.append(replay) or replay()

    assert greedy(make_config(), triton_kernels, counting) == greedy(make_config(), TorchKernels())
    assert len(set(replays)) > 1


def test_a_prompt_that_ends_in_an_image_is_not_replayed_as_a_word(triton_kernels):
    def logprob(kernels, capture=None):
        runner = make_runner(make_config(), kernels, torch.float32, DEVICE, PAGES)
        if capture:
            runner.capture_graphs(capture)
        embedding = RawTensor.from_torch(torch.randn(1, 1, 64, generator=torch.Generator().manual_seed(0)))
        request = Request(
            "r", [3], 1, sampling=SamplingParams(temperature=0), logprobs=0, images=[Image(b"", [0], embedding)]
        )
        step = runner.start(Plan([Chunk(request, [3], 0, [0], samples=True)]))
        step.sample()
        return step.results()[0].logprob

    capture = cuda_capture() if DEVICE.type == "cuda" else lambda run: run
    assert logprob(triton_kernels, capture) == pytest.approx(logprob(TorchKernels()), abs=1e-2)


def test_every_kind_of_sampling_repeats_under_a_seed(triton_kernels, dtype):
    def outputs():
        requests = [Request("r", [1, 2, 3], 3, 3, frozenset({9}), EVERYTHING, Random(seed), 2) for seed in range(2)]
        return run_to_end(make_runner(make_config(), triton_kernels, dtype, DEVICE, PAGES), requests, PAGES, 30)

    first = outputs()
    assert first == outputs() and not {7, 9} & {token for output in first for token in output}


@pytest.mark.parametrize("has_graphs", [False, True])
def test_a_step_waits_for_the_device_once_however_it_samples(triton_kernels, has_graphs):
    runner = make_runner(make_config(), triton_kernels, torch.float32, DEVICE, PAGES)
    if has_graphs:
        runner.capture_graphs(cuda_capture() if DEVICE.type == "cuda" else lambda run: run)
    requests = [
        Request("all", [1, 2, 3], 3, 3, frozenset({9}), EVERYTHING, logprobs=2, grammar=ANY_TOKEN),
        Request("greedy", [4], 3, sampling=SamplingParams(temperature=0)),
        Request("top-p", [5, 6], 3, sampling=SamplingParams(top_p=0.9)),
    ]
    with Waits() as waits, waits_forbidden(DEVICE):
        run_to_end(runner, requests, PAGES, 30)
    assert waits.names == ["tolist"] * 3


def test_kv_that_is_exported_and_restored_gives_the_same_tokens(triton_kernels, monkeypatch):
    monkeypatch.setattr(kv_copier, "STAGING_BYTES", 3000)  # several pieces
    config, prompt = make_config(), list(range(33))
    prefill, decode = (make_runner(config, triton_kernels, torch.float32, DEVICE, PAGES) for _ in range(2))
    engine, exported = Engine(Scheduler(PagePool(PAGES), 1, 64), prefill, overlaps=True), []
    engine.add(Request("r", prompt, 1, prefill_only=True))
    while not exported:
        exported = engine.step()
    request = Request("r", prompt, 5, sampling=SamplingParams(0), remote_prefill=True, host_kv=exported[0].result)
    assert run_to_end(decode, [request], PAGES, 64) == greedy(config, TorchKernels())[2:]
