"""The Triton sampling kernel against its PyTorch twin, and the twin against a plain sort."""

import numpy as np
import pytest
import torch

from corral_worker.kernels import torch_sampling
from tests.worker.kernels.conftest import DEVICE

# top-k, top-p and min-p.
FILTERS = [(0, 1, 0), (5, 1, 0), (0, 0.8, 0), (0, 1, 0.2), (20, 0.7, 0.05), (0, 0, 0), (2**31 - 1, 0.999, 0), (0, 1, 1)]


def draws(draw, probs, filters, randoms):
    settings = np.array([(*filters, random) for random in randoms], np.float64).T.copy()
    return draw(probs.repeat(len(randoms), 1).to(DEVICE), settings).cpu()


def distribution(probs, top_k, top_p, min_p):
    """By a sort, in float64."""
    probs = probs.double()
    ranked = probs.sort(descending=True).values
    ranked = ranked[ranked >= ranked[min(top_k or len(probs), len(probs)) - 1]]
    last = min(int((ranked.cumsum(0) < top_p * ranked.sum()).sum()), len(ranked) - 1)
    kept = probs * (probs >= max(ranked[last], ranked[0] * min_p))
    return kept / kept.sum()


def make_probs(vocab, spread):
    """Rounded as bfloat16 logits are, so that many tie, and with tokens that a grammar bans."""
    logits = (torch.randn(vocab, generator=torch.Generator().manual_seed(vocab)) * spread).bfloat16().float()
    logits[::7] = logits[-1] = -torch.inf
    return logits.softmax(0)


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_the_draws_have_the_twins_distribution(triton_kernels, filters):
    """Evenly spaced random numbers give each token its share to within one draw."""
    probs, count = make_probs(50, 2), 2000 if DEVICE.type == "cuda" else 16
    randoms = (np.arange(count) + 0.5) / count
    for draw in (triton_kernels.draw, torch_sampling.draw):
        shares = draws(draw, probs, filters, randoms).bincount(minlength=50) / count
        assert (shares.cumsum(0) - distribution(probs, *filters).cumsum(0)).abs().max() <= 0.51 / count


@pytest.mark.parametrize("spread", [0, 0.1, 4], ids=["all tie", "flat", "peaked"])
@pytest.mark.parametrize("filters", [(0, 1, 0), (0, 0.9, 0), (700, 0.95, 0), (40, 1, 0.1)], ids=str)
def test_a_large_vocabulary_to_its_first_and_last_kept_token(triton_kernels, filters, spread):
    probs, randoms = make_probs(128_256 if DEVICE.type == "cuda" else 9000, spread), [0, 0.6, 1 - 2**-53]
    expected = distribution(probs, *filters)
    for draw in (triton_kernels.draw, torch_sampling.draw):
        for token, random in zip(draws(draw, probs, filters, randoms), randoms, strict=True):
            assert expected[token] > 0
            assert expected[:token].sum() - 1e-5 <= random <= expected[: token + 1].sum() + 1e-5


def test_each_row_keeps_its_own_settings(triton_kernels):
    probs = torch.stack([make_probs(50 + row, 2)[:50] for row in range(len(FILTERS))]).to(DEVICE)
    settings = np.array([(*filters, 0.1 + row / 10) for row, filters in enumerate(FILTERS)], np.float64).T.copy()
    assert triton_kernels.draw(probs, settings).tolist() == torch_sampling.draw(probs, settings).tolist()
