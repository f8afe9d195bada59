"""Chooses the next token for each row of a batch. The number of ops does not grow with the batch."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from corral_worker.engine.request import Request, SampledToken
from corral_worker.sampling_params import SamplingParams

GREEDY_BELOW = 1e-5
# Top-p tries this many tokens first. That is usually enough, and avoids sorting the vocabulary.
TOP_P_CANDIDATES = 512
# Extreme penalties and biases saturate here, because infinities would turn into NaN in the softmax.
LOGIT_LIMIT = 1e30


def sample(logits: Tensor, requests: Sequence[Request]) -> list[SampledToken | None]:
    """One token per row, or None if its logits are not finite or its grammar failed. Overwrites `logits`.

    It synchronizes with the device a few times per batch, never per request.
    """
    is_valid = logits.sum(dim=-1).isfinite()
    scored = [i for i, request in enumerate(requests) if request.logprobs is not None]
    # Logprobs are the model's own, before any penalty, constraint or temperature.
    logprobs = logits[scored].log_softmax(dim=-1) if scored else None
    adjust_logits(logits, requests)
    best, tokens = logits.max(dim=-1)
    is_valid &= best.isfinite()
    if drawn := [i for i, request in enumerate(requests) if not _is_greedy(request.sampling)]:
        rows = logits[drawn].masked_fill_(~is_valid[drawn, None], 0)
        tokens[drawn] = _draw(rows, [requests[i] for i in drawn])

    chosen = [SampledToken(token) if token >= 0 else None for token in tokens.masked_fill(~is_valid, -1).tolist()]
    if logprobs is not None:
        counts = [requests[i].logprobs or 0 for i in scored]
        for i, with_logprobs in zip(scored, _with_logprobs(logprobs, tokens[scored], counts), strict=True):
            chosen[i] = with_logprobs if chosen[i] else None
    return [_advance_grammar(request, sampled) for request, sampled in zip(requests, chosen, strict=True)]


def _is_greedy(sampling: SamplingParams) -> bool:
    return sampling.temperature < GREEDY_BELOW or sampling.top_k == 1


def _with_logprobs(logprobs: Tensor, tokens: Tensor, counts: list[int]) -> list[SampledToken]:
    own, best = logprobs.gather(1, tokens[:, None])[:, 0], logprobs.topk(min(max(counts), logprobs.shape[1]))
    rows = zip(tokens.tolist(), own.tolist(), best.indices.tolist(), best.values.tolist(), counts, strict=True)
    return [
        SampledToken(token, value, list(zip(ids, values, strict=True))[:count])
        for token, value, ids, values, count in rows
    ]


def _advance_grammar(request: Request, sampled: SampledToken | None) -> SampledToken | None:
    if request.grammar is None or sampled is None:
        return sampled
    if sampled.token not in request.stop_tokens:
        request.grammar.accept_token(sampled.token)
    # A failed grammar allows only EOS. Report an error, not a normal stop.
    return None if request.grammar.error else sampled


def _draw(logits: Tensor, requests: Sequence[Request]) -> Tensor:
    """Apply temperature, top-k, top-p and min-p, in that order, and draw from what is left."""
    settings = [request.sampling for request in requests]
    probs = logits.div_(_column(logits, [s.temperature for s in settings])).softmax(dim=-1)

    floor = probs.amax(dim=-1, keepdim=True) * _column(probs, [s.min_p for s in settings])
    if ranked := [i for i, s in enumerate(settings) if s.top_k > 0 or s.top_p < 1]:
        floor[ranked] = floor[ranked].maximum(_top_k_top_p_threshold(probs[ranked], [settings[i] for i in ranked]))

    # Inverse-CDF sampling takes one number from each request's own generator, so that a seed gives
    # the same token whatever else is in the batch.
    mass = probs.masked_fill_(probs < floor, 0).cumsum(dim=-1, dtype=torch.float64)
    targets = mass[:, -1:] * _column(mass, [request.random.random() for request in requests])
    return torch.searchsorted(mass, targets, right=True).flatten()


def _top_k_top_p_threshold(probs: Tensor, settings: Sequence[SamplingParams]) -> Tensor:
    """The smallest probability in each row that passes top-k and then top-p."""
    vocab = probs.shape[-1]
    limits = [min(max(s.top_k, 0), vocab) for s in settings]  # 0: none
    top_k = torch.tensor(limits, device=probs.device)[:, None]
    top_p = _column(probs, [s.top_p for s in settings])

    width = min(max(TOP_P_CANDIDATES, *limits), vocab)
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


def adjust_logits(logits: Tensor, requests: Sequence[Request]) -> None:
    """Apply penalties, bias, min_new_tokens and grammars in place. Only the repetition penalty counts the prompt."""
    rows = list(enumerate(requests))
    if seen := {i: _seen(r) for i, r in rows if r.sampling.repetition_penalty != 1}:
        at = _indices(logits, seen)
        scores, penalty = logits[at], _values(logits, [[r.sampling.repetition_penalty for r in requests]])[at[0]]
        logits[at] = torch.where(scores > 0, scores / penalty, scores * penalty).clamp_(-LOGIT_LIMIT, LOGIT_LIMIT)
    if counted := {i: r.counts for i, r in rows if r.sampling.frequency_penalty or r.sampling.presence_penalty}:
        at = _indices(logits, counted)
        frequency = _values(logits, [[r.sampling.frequency_penalty for r in requests]])[at[0]]
        presence = _values(logits, [[r.sampling.presence_penalty for r in requests]])[at[0]]
        logits[at] -= _values(logits, (counts.values() for counts in counted.values())) * frequency + presence
    if biased := {i: r.sampling.logit_bias for i, r in rows if r.sampling.logit_bias}:
        biases = _values(logits, (bias.values() for bias in biased.values()))
        logits[_indices(logits, biased)] += biases.clamp_(-LOGIT_LIMIT, LOGIT_LIMIT)
    if early := {
        i: r.stop_tokens
        for i, r in rows
        if len(r.output) < r.min_new_tokens and not (r.grammar and r.grammar.is_terminated)
    }:
        logits[_indices(logits, early)] = -math.inf
    if masks := {i: r.grammar.token_bitmask() for i, r in rows if r.grammar}:
        packed = torch.frombuffer(bytearray().join(masks.values()), dtype=torch.uint8).to(logits.device)
        bits = packed.view(len(masks), -1, 1) >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
        logits[list(masks)] = logits[list(masks)].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)


def _seen(request: Request) -> NDArray[np.int64]:
    """The prompt's and the output's tokens. Duplicates are harmless: both writes store the same value."""
    return np.concatenate([np.frombuffer(request.unique_prompt_tokens, np.int64), _ids(request.counts)])


def _ids(tokens: Collection[int] | NDArray[np.int64]) -> NDArray[np.int64]:
    return tokens if isinstance(tokens, np.ndarray) else np.fromiter(tokens, np.int64)


def _indices(logits: Tensor, tokens: Mapping[int, Collection[int] | NDArray[np.int64]]) -> tuple[Tensor, Tensor]:
    rows = np.repeat(list(tokens), list(map(len, tokens.values())))
    both = torch.from_numpy(np.stack([rows, np.concatenate(list(map(_ids, tokens.values())))])).to(logits.device)
    return both[0], both[1]


def _values(logits: Tensor, rows: Iterable[Iterable[float]]) -> Tensor:
    return torch.from_numpy(np.fromiter(chain.from_iterable(rows), np.float32)).to(logits.device)
