import math
from collections import Counter
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from corral_worker.engine import sampler
from corral_worker.engine.penalties import adjust_logits
from corral_worker.engine.request import Request
from corral_worker.kernels.torch_ops import TorchKernels
from corral_worker.kernels.torch_sampling import CANDIDATES
from corral_worker.sampling_params import SamplingParams

PROBS = [0.1, 0.4, 0.2, 0.3]


def sample(logits, requests):
    return sampler.sample(logits, requests, TorchKernels()).wait()


def tokens_of(logits, requests):
    return [sampled.token for sampled in sample(logits, requests)]


def frequencies(probs, sampling, draws=4000):
    random = Random(0)
    requests = [Request("r", [0], 1, sampling=sampling, random=random) for _ in range(draws)]
    counts = Counter(tokens_of(torch.tensor(probs).log().repeat(draws, 1), requests))
    return [counts[token] / draws for token in range(len(probs))]


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e38}, [1, 1, 1, 1]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 1000}, [1, 4, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 1e-30}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"min_p": 0.6}, [0, 4, 0, 3]),
        ({"min_p": 1}, [0, 1, 0, 0]),
        ({"logit_bias": {0: math.log(5), 1: -100}}, [5, 0, 2, 3]),
    ],
    ids=str,
)
def test_draws_follow_the_distribution(fields, weights):
    seen = frequencies(PROBS, SamplingParams(**fields))
    assert seen == pytest.approx([weight / sum(weights) for weight in weights], abs=0.025)
    assert [share > 0 for share in seen] == [weight > 0 for weight in weights]


def test_a_wide_nucleus_is_kept_whole():
    vocab = 4 * CANDIDATES
    seen = frequencies([1 - token * 1e-6 for token in range(vocab)], SamplingParams(top_p=0.5), draws=300)
    assert CANDIDATES * 1.9 < max(token for token, share in enumerate(seen) if share) < vocab / 2


def test_only_the_wide_rows_are_sorted(monkeypatch):
    vocab, shapes, topk = 4 * CANDIDATES, [], torch.Tensor.topk
    monkeypatch.setattr(
        torch.Tensor, "topk", lambda rows, width: shapes.append((len(rows), width)) or topk(rows, width)
    )
    logits = torch.stack([-torch.arange(vocab) * slope for slope in (1.0, 1e-6, 1.0)])
    sample(logits, [Request("r", [0], 1, sampling=SamplingParams(top_p=0.9)) for _ in range(3)])
    assert shapes == [(3, CANDIDATES), (1, vocab)]


def test_each_row_keeps_its_own_settings():
    rows = [
        SamplingParams(top_k=1),
        SamplingParams(temperature=0),
        SamplingParams(),
        SamplingParams(top_p=0.6),
        SamplingParams(min_p=0.4),
    ]
    requests = [Request("r", [0], 1, sampling=row, random=Random(i)) for i, row in enumerate(rows * 100)]
    tokens = tokens_of(torch.tensor(PROBS).log().repeat(len(requests), 1), requests)
    assert [set(tokens[i::5]) for i in range(5)] == [{1}, {1}, {0, 1, 2, 3}, {1, 3}, {1, 2, 3}]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"repetition_penalty": 2}, [2, -8, 2, 4]),
        ({"frequency_penalty": 0.5}, [4, -5, 3.5, 4]),
        ({"presence_penalty": 0.5}, [4, -4.5, 3.5, 4]),
    ],
)
def test_penalties(fields, expected):
    logits = torch.tensor([[4.0, -4.0, 4.0, 4.0]] * 3)
    plain, penalized = Request("r", [3], 9), Request("r", [0], 9, sampling=SamplingParams(**fields))
    for token in (1, 2, 1):
        plain.append(token)
        penalized.append(token)
    adjust_logits(logits, dict(enumerate([plain, penalized, plain])))
    assert logits.tolist() == [[4, -4, 4, 4], expected, [4, -4, 4, 4]]


def test_logprobs_are_the_models_own_whatever_is_then_chosen():
    biased = SamplingParams(temperature=0, logit_bias={0: 100})
    requests = [Request("r", [0], 1, sampling=biased, logprobs=count) for count in (2, None, 0)]
    two, without, none = sample(torch.tensor([PROBS] * 3).log(), requests)
    assert (two.token, math.exp(two.logprob), math.exp(none.logprob)) == pytest.approx((0, 0.1, 0.1))
    assert {token: math.exp(value) for token, value in two.top_logprobs} == pytest.approx({1: 0.4, 3: 0.3})
    assert (without.logprob, none.top_logprobs) == (None, [])


def test_more_requests_take_no_more_ops_or_reads_of_the_device():
    def reads(count):
        sampling = SamplingParams(0.9, 0.9, 3, 0.01, 0.5, 0.5, 1.2, {1: -1})
        requests = [Request("r", [0], 9, 9, frozenset({2}), sampling, logprobs=1) for _ in range(count)]
        with Calls() as calls:
            sample(torch.tensor([PROBS] * count).log(), requests)
        return calls.names

    assert "tolist" in reads(2) and reads(2) == reads(50)


class Calls(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.names.append(function.__name__)
        return function(*arguments, **options or {})


def floats(low, high, **options):
    return st.floats(low, high, width=32, **options)


LARGEST = torch.finfo(torch.float32).max
VALID_SAMPLING = st.builds(
    SamplingParams,
    temperature=floats(0, LARGEST) | floats(0, 2**-10),
    top_p=floats(0, 1),
    top_k=st.integers(-1, 2**31 - 1),
    min_p=floats(0, 1),
    frequency_penalty=floats(-2, 2),
    presence_penalty=floats(-2, 2),
    repetition_penalty=floats(0, LARGEST, exclude_min=True),
    logit_bias=st.dictionaries(st.integers(0, 4), floats(-LARGEST, LARGEST)),
)


@settings(max_examples=300, deadline=None)
@given(VALID_SAMPLING, st.lists(st.integers(0, 4), max_size=5))
def test_any_valid_settings_give_an_allowed_token(sampling, output):
    request = Request("r", [1, 2], 9, 9, stop_tokens=frozenset({0, 4}), sampling=sampling, output=output)
    assert tokens_of(torch.tensor([[9.0, 30.0, -30.0, 0.0, 9.0]]), [request])[0] in (1, 2, 3)
