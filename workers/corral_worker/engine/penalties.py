"""Changes logits before a token is chosen: penalties, bias, `min_new_tokens` and grammars. Nothing here waits."""

import math
from collections.abc import Collection, Mapping
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from corral_worker.copies import upload, upload_ints
from corral_worker.engine.request import Request

# Extreme penalties and biases saturate here, because infinities would turn into NaN in the softmax.
LOGIT_LIMIT = 1e30


def adjust_logits(logits: Tensor, requests: Mapping[int, Request]) -> None:
    """In place, in the order above, and for the rows that are given."""
    rows = requests.items()
    if penalized := {row: r for row, r in rows if r.sampling.has_penalty}:
        _penalize(logits, penalized)
    if biased := {row: r.sampling.logit_bias for row, r in rows if r.sampling.logit_bias}:
        biases = np.fromiter(chain.from_iterable(bias.values() for bias in biased.values()), np.float32)
        values = upload(biases.clip(-LOGIT_LIMIT, LOGIT_LIMIT), logits.device)
        logits.view(-1).index_add_(0, _places(logits, biased), values)
    if early := {
        row: r.stop_tokens
        for row, r in rows
        if len(r.output) < r.min_new_tokens and not (r.grammar and r.grammar.is_terminated)
    }:
        logits.view(-1).index_fill_(0, _places(logits, early), -math.inf)
    if masks := {row: r.grammar.token_bitmask() for row, r in rows if r.grammar}:
        _mask(logits, masks)


def _penalize(logits: Tensor, requests: Mapping[int, Request]) -> None:
    all_tokens, all_counts = zip(*(request.counts.packed() for request in requests.values()), strict=True)
    owners = np.arange(len(requests), dtype=np.int32).repeat([len(tokens) // 4 for tokens in all_tokens])
    packed = np.frombuffer(bytearray().join([owners.data, *all_tokens, *all_counts]), np.int32)
    owner, tokens, counts = upload(packed.reshape(3, len(owners)), logits.device)
    settings = [request.sampling for request in requests.values()]
    table = np.array([(s.repetition_penalty, s.frequency_penalty, s.presence_penalty) for s in settings], np.float32)
    repetition, frequency, presence = upload(table, logits.device).index_select(0, owner).T
    (rows,) = upload_ints(logits.device, list(requests))

    places = rows.index_select(0, owner) * logits.shape[1] + tokens
    scores = logits.view(-1).index_select(0, places)
    scores = torch.where(scores > 0, scores / repetition, scores * repetition).clamp_(-LOGIT_LIMIT, LOGIT_LIMIT)
    logits.view(-1).index_copy_(0, places, scores - counts * frequency - (counts > 0) * presence)


def _mask(logits: Tensor, masks: Mapping[int, bytes]) -> None:
    packed = upload(np.frombuffer(bytearray().join(masks.values()), np.uint8), logits.device)
    bits = packed.view(len(masks), -1, 1) >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
    (rows,) = upload_ints(logits.device, list(masks))
    is_banned = bits.flatten(1)[:, : logits.shape[1]] == 0
    logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(is_banned, -math.inf))


def _places(logits: Tensor, tokens: Mapping[int, Collection[int]]) -> Tensor:
    """In the flattened logits, of some tokens of each row."""
    vocab = logits.shape[1]
    return upload_ints(logits.device, [row * vocab + token for row, ids in tokens.items() for token in ids])[0]
