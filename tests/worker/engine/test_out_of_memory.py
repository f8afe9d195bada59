"""A GPU that runs out of memory, played by a model that raises PyTorch's error for it."""

from random import Random

import pytest
import torch

from corral_worker.engine.engine import MAX_SHED_IN_A_ROW, Engine
from corral_worker.engine.page_pool import PagePool
from corral_worker.engine.request import Request
from corral_worker.engine.scheduler import Scheduler
from corral_worker.kernels.torch_ops import TorchKernels
from corral_worker.sampling_params import SamplingParams
from tests.worker.local import generate, load, make_runner, random_prompt

pytestmark = pytest.mark.parametrize("overlaps", [False, True])


def seeded(*lengths, new_tokens=20):
    sampling = SamplingParams(top_p=0.9, frequency_penalty=0.5)
    return [Request("r", random_prompt(n), new_tokens, sampling=sampling, random=Random(n)) for n in lengths]


def outputs_with_memory(tiny, *lengths):
    generate(tiny, requests := seeded(*lengths))
    return [request.output for request in requests]


def short_of_memory(function, is_too_much):
    def limited(*arguments):
        result = function(*arguments)  # so that all of its effects are left behind
        if is_too_much(*arguments):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    return limited


def run(model, cache, requests, overlaps):
    """Each request's ending, and the scheduler."""
    scheduler, endings = Scheduler(PagePool(64), 16, 256), {}
    engine = Engine(scheduler, make_runner(model, cache), overlaps=overlaps)
    engine.add(*requests)
    while not scheduler.idle:
        endings |= {output.request: output.finish for output in engine.step()}
    assert scheduler.pool.used == 0
    return [endings[request] for request in requests], scheduler


@pytest.mark.parametrize("where", ["forward pass", "sampling"])
def test_steps_shrink_until_they_fit_and_no_token_changes(tiny, overlaps, where):
    model, cache = load(tiny)
    if where == "sampling":
        model.kernels.draw = short_of_memory(TorchKernels.draw, lambda probs, _: len(probs) > 2)
    else:
        model.hidden_states = short_of_memory(model.hidden_states, lambda batch, _: len(batch.tokens) > 10)
    requests = seeded(1, 17, 40, 70)
    assert run(model, cache, requests, overlaps)[0] == ["length"] * 4
    assert [request.output for request in requests] == outputs_with_memory(tiny, 1, 17, 40, 70)


def test_one_failure_costs_no_request_and_steps_grow_back(tiny, overlaps):
    model, cache = load(tiny)
    fails = iter([False, True])
    model.hidden_states = short_of_memory(model.hidden_states, lambda *_: next(fails, False))
    endings, scheduler = run(model, cache, seeded(5, new_tokens=300), overlaps)
    assert (endings, scheduler.budget) == (["length"], scheduler.step_tokens)


def test_a_request_that_never_fits_fails_alone(tiny, overlaps):
    model, cache = load(tiny)
    model.hidden_states = short_of_memory(model.hidden_states, lambda batch, _: max(batch.context_lengths) > 60)
    requests = seeded(17, 70, 30)
    assert run(model, cache, requests, overlaps)[0] == ["length", "out_of_memory", "length"]
    assert [requests[0].output, requests[2].output] == outputs_with_memory(tiny, 17, 30)


def test_the_engine_gives_up_if_nothing_fits(tiny, overlaps):
    model, cache = load(tiny)
    model.hidden_states = short_of_memory(model.hidden_states, lambda *_: True)
    with pytest.raises(MemoryError, match="CUDA out of memory"):
        run(model, cache, seeded(*range(1, MAX_SHED_IN_A_ROW + 1)), overlaps)
