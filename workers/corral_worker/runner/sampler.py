"""Chooses the next token for each row of a batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from corral_worker.runner.penalties import adjust_logits
from corral_worker.scheduler.request import Request
from corral_worker.scheduler.sampling import Sampling

GREEDY_BELOW = 1e-5
# Most nuclei lie within this many tokens, which spares sorting the vocabulary.
LIKELY_NUCLEUS = 512


def sample(logits: Tensor, requests: Sequence[Request]) -> list[int | None]:
    """One token a row, or `None` for a row that is not finite. Overwrites `logits`."""
    finite: list[bool] = logits.sum(dim=-1).isfinite().tolist()
    for row, request in zip(logits, requests, strict=True):
        adjust_logits(row, request)
    tokens = logits.argmax(dim=-1)
    drawn = [i for i, r in enumerate(requests) if finite[i] and r.sampling.temperature >= GREEDY_BELOW]
    if drawn:
        tokens[drawn] = _draw(logits[drawn], [requests[i] for i in drawn])
    return [token if ok else None for token, ok in zip(tokens.tolist(), finite, strict=True)]


def _draw(logits: Tensor, requests: Sequence[Request]) -> Tensor:
    """Apply temperature, top-k, top-p and min-p, in that order, and draw from what is left."""
    settings = [request.sampling for request in requests]
    probs = logits.div_(_column(logits, [s.temperature for s in settings])).softmax(dim=-1)

    floor = probs.amax(dim=-1, keepdim=True) * _column(probs, [s.min_p for s in settings])
    if ranked := [i for i, s in enumerate(settings) if s.top_k > 0 or s.top_p < 1]:
        floor[ranked] = floor[ranked].maximum(_least_kept(probs[ranked], [settings[i] for i in ranked]))

    # Inverting the distribution takes one number from each request's own generator, so a seed gives
    # the same token whatever else is in the batch.
    mass = probs.masked_fill_(probs < floor, 0).cumsum(dim=-1, dtype=torch.float64)
    targets = mass[:, -1:] * _column(mass, [request.random.random() for request in requests])
    return torch.searchsorted(mass, targets, right=True).flatten()


def _least_kept(probs: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """The smallest probability in each row that passes top-k and then top-p."""
    vocab = probs.shape[-1]
    limits = [min(max(s.top_k, 0), vocab) for s in settings]  # 0: none
    top_k = torch.tensor(limits, device=probs.device)[:, None]
    top_p = _column(probs, [s.top_p for s in settings])

    width = min(max(LIKELY_NUCLEUS, *limits), vocab)
    while True:
        best = probs.topk(width).values
        mass = best.cumsum(dim=-1)
        within_top_k = torch.where(top_k > 0, mass.gather(1, (top_k - 1).clamp(min=0)), 1.0)
        last = (mass < top_p * within_top_k).sum(dim=-1, keepdim=True)
        if width == vocab or bool((last < width).all()):
            return best.gather(1, last.clamp(max=width - 1))
        width = vocab


def _column(like: Tensor, values: list[float]) -> Tensor:
    return like.new_tensor(values)[:, None]
