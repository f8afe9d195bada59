"""Changes to the logits that come before the choice of a token. Each takes a few ops, however many rows want it."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from corral_worker.scheduler.request import Request

# Extreme penalties and biases saturate here, because infinities would turn into NaN in the softmax.
LOGIT_LIMIT = 1e30


def adjust_logits(logits: Tensor, requests: Sequence[Request]) -> None:
    """In place. The repetition penalty counts the prompt; the other two don't."""
    rows = list(enumerate(requests))
    if seen := {i: _seen(r) for i, r in rows if r.sampling.repetition_penalty != 1}:
        at = _places(logits, seen)
        scores, penalty = logits[at], _values(logits, [[r.sampling.repetition_penalty for r in requests]])[at[0]]
        logits[at] = torch.where(scores > 0, scores / penalty, scores * penalty).clamp_(-LOGIT_LIMIT, LOGIT_LIMIT)
    if counted := {i: r.counts for i, r in rows if r.sampling.frequency_penalty or r.sampling.presence_penalty}:
        at = _places(logits, counted)
        frequency = _values(logits, [[r.sampling.frequency_penalty for r in requests]])[at[0]]
        presence = _values(logits, [[r.sampling.presence_penalty for r in requests]])[at[0]]
        logits[at] -= _values(logits, (counts.values() for counts in counted.values())) * frequency + presence
    if biased := {i: r.sampling.logit_bias for i, r in rows if r.sampling.logit_bias}:
        biases = _values(logits, (bias.values() for bias in biased.values()))
        logits[_places(logits, biased)] += biases.clamp_(-LOGIT_LIMIT, LOGIT_LIMIT)
    if early := {
        i: r.stop_tokens for i, r in rows if len(r.output) < r.min_new_tokens and not (r.guide and r.guide.is_done)
    }:
        logits[_places(logits, early)] = -math.inf
    if masks := {i: r.guide.allowed() for i, r in rows if r.guide}:
        packed = torch.frombuffer(bytearray().join(masks.values()), dtype=torch.uint8).to(logits.device)
        bits = packed.view(len(masks), -1, 1) >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
        logits[list(masks)] = logits[list(masks)].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)


def _seen(request: Request) -> NDArray[np.int64]:
    """A token that is there twice is written twice, with one value."""
    return np.concatenate([np.frombuffer(request.prompt_vocabulary, np.int64), _ids(request.counts)])


def _ids(tokens: Collection[int] | NDArray[np.int64]) -> NDArray[np.int64]:
    return tokens if isinstance(tokens, np.ndarray) else np.fromiter(tokens, np.int64)


def _places(logits: Tensor, tokens: Mapping[int, Collection[int] | NDArray[np.int64]]) -> tuple[Tensor, Tensor]:
    rows = np.repeat(list(tokens), list(map(len, tokens.values())))
    both = torch.from_numpy(np.stack([rows, np.concatenate(list(map(_ids, tokens.values())))])).to(logits.device)
    return both[0], both[1]


def _values(logits: Tensor, rows: Iterable[Iterable[float]]) -> Tensor:
    return torch.from_numpy(np.fromiter(chain.from_iterable(rows), np.float32)).to(logits.device)
