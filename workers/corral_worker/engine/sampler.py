"""Chooses the next token for each row of a batch. The number of ops does not grow with the batch."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from corral_worker.copies import Download, upload, upload_ints
from corral_worker.engine.penalties import adjust_logits
from corral_worker.engine.request import Request, SampledToken
from corral_worker.kernels.base import Kernels


class Samples:
    """Tokens that the device is choosing. All that the host needs of them comes back in one copy."""

    def __init__(self, tokens: Tensor, report: Tensor, special: Mapping[int, Request]) -> None:
        #: In the vocabulary even for a row that failed, so that the next step can embed them unread.
        self.tokens = tokens
        self._special = special
        self._report = Download(report)

    def wait(self) -> list[SampledToken | None]:
        """One token per row, or None if its logits are not finite or its grammar failed."""
        report, rows = self._report.wait().tolist(), len(self.tokens)
        chosen = [SampledToken(int(token)) if token >= 0 else None for token in report[:rows]]
        scored = _scored(self._special)
        width = (len(report) - rows) // max(len(scored), 1)
        for number, (row, count) in enumerate(scored.items()):
            if sampled := chosen[row]:
                sampled.logprob, *top = report[rows + number * width : rows + (number + 1) * width]
                pairs = zip(map(int, top[: width // 2]), top[width // 2 :], strict=True)
                sampled.top_logprobs = list(pairs)[:count]
        for row, request in self._special.items():
            if request.grammar and (sampled := chosen[row]):
                if sampled.token not in request.stop_tokens:
                    request.grammar.accept_token(sampled.token)
                # A failed grammar allows only EOS. Report an error, not a normal stop.
                chosen[row] = None if request.grammar.error else sampled
        return chosen


def sample(logits: Tensor, requests: Sequence[Request], kernels: Kernels) -> Samples:
    """Overwrites `logits`, and does not wait for the device."""
    # A request may have ended since its step began, and the server may then be reading its grammar.
    special = {row: request for row, request in enumerate(requests) if not (request.is_plain or request.has_ended)}
    scored = _scored(special)
    drawn = [row for row, request in enumerate(requests) if not request.sampling.is_greedy]
    scored_at, drawn_at = upload_ints(logits.device, list(scored), drawn)

    is_valid = logits.sum(dim=-1).isfinite()
    # Logprobs are the model's own, before any penalty, constraint or temperature.
    logprobs = logits.index_select(0, scored_at).log_softmax(dim=-1) if scored else None
    adjust_logits(logits, special)
    best, tokens = logits.max(dim=-1)
    is_valid &= best.isfinite()
    if drawn:
        rows = logits if len(drawn) == len(requests) else logits.index_select(0, drawn_at)
        rows.masked_fill_(~is_valid.index_select(0, drawn_at)[:, None], 0)
        tokens.index_copy_(0, drawn_at, _draw(rows, [requests[row] for row in drawn], kernels))

    report = tokens.masked_fill(~is_valid, -1)
    if logprobs is not None:
        top = logprobs.topk(min(max(scored.values()), logprobs.shape[1]))
        own = logprobs.gather(1, tokens.index_select(0, scored_at)[:, None])
        report = torch.cat([report, torch.cat([own.double(), top.indices, top.values], dim=1).flatten()])
    return Samples(tokens, report, special)


def _scored(requests: Mapping[int, Request]) -> dict[int, int]:
    """The rows that get logprobs, and how many alternatives each."""
    return {row: request.logprobs for row, request in requests.items() if request.logprobs is not None}


def _draw(logits: Tensor, requests: Sequence[Request], kernels: Kernels) -> Tensor:
    settings = [request.sampling for request in requests]
    temperatures = upload(np.array([s.temperature for s in settings], np.float32), logits.device)
    columns = [
        [s.top_k for s in settings],
        [s.top_p for s in settings],
        [s.min_p for s in settings],
        # One number from each request's own generator, so that a seed gives the same token in any batch.
        [request.draw() for request in requests],
    ]
    return kernels.draw(logits.div_(temperatures[:, None]).softmax(dim=-1), np.array(columns, np.float64))
