"""Chooses the next token for each row of a batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from corral_worker.runner.penalties import adjust_logits
from corral_worker.scheduler.request import Request, Sampled
from corral_worker.scheduler.sampling import Sampling

GREEDY_BELOW = 1e-5
# Most nuclei lie within this many tokens, which spares sorting the vocabulary.
LIKELY_NUCLEUS = 512


def sample(logits: Tensor, requests: Sequence[Request]) -> list[Sampled | None]:
    """One token a row, or `None` for a row that has none to give. Overwrites `logits`.

    The device is waited for a few times a batch, never for each request.
    """
    is_sound = logits.sum(dim=-1).isfinite()
    scored = [i for i, request in enumerate(requests) if request.logprobs is not None]
    # Logprobs are the model's own, before any penalty, constraint or temperature.
    logprobs = logits[scored].log_softmax(dim=-1) if scored else None
    adjust_logits(logits, requests)
    best, tokens = logits.max(dim=-1)
    is_sound &= best.isfinite()
    if drawn := [i for i, request in enumerate(requests) if not _is_greedy(request.sampling)]:
        rows = logits[drawn].masked_fill_(~is_sound[drawn, None], 0)
        tokens[drawn] = _draw(rows, [requests[i] for i in drawn])

    chosen = [Sampled(token) if token >= 0 else None for token in tokens.masked_fill(~is_sound, -1).tolist()]
    if logprobs is not None:
        counts = [requests[i].logprobs or 0 for i in scored]
        for i, with_logprobs in zip(scored, _score(logprobs, tokens[scored], counts), strict=True):
            chosen[i] = with_logprobs if chosen[i] else None
    return [_followed(request, sampled) for request, sampled in zip(requests, chosen, strict=True)]


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < GREEDY_BELOW or sampling.top_k == 1


def _score(logprobs: Tensor, tokens: Tensor, counts: list[int]) -> list[Sampled]:
    own, best = logprobs.gather(1, tokens[:, None])[:, 0], logprobs.topk(min(max(counts), logprobs.shape[1]))
    rows = zip(tokens.tolist(), own.tolist(), best.indices.tolist(), best.values.tolist(), counts, strict=True)
    return [
        Sampled(token, value, list(zip(ids, values, strict=True))[:count]) for token, value, ids, values, count in rows
    ]


def _followed(request: Request, sampled: Sampled | None) -> Sampled | None:
    if request.guide is None or sampled is None:
        return sampled
    if sampled.token not in request.stop_tokens:
        request.guide.advance(sampled.token)
    # A grammar that has failed allows only the end, which must not pass for a true one.
    return None if request.guide.error else sampled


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
