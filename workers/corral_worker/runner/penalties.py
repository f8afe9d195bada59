"""Changes to a request's logits that come before the choice of a token."""

import math

import torch
from torch import Tensor

from corral_worker.scheduler.request import Request

# Extreme penalties and biases saturate here, because infinities would turn into NaN in the softmax.
LOGIT_LIMIT = 1e30


def adjust_logits(logits: Tensor, request: Request) -> None:
    """Change one row in place. The repetition penalty counts the prompt; the other two don't."""
    sampling = request.sampling

    def ids(tokens: list[int]) -> Tensor:
        return torch.tensor(tokens, dtype=torch.int64, device=logits.device)

    if (penalty := sampling.repetition_penalty) != 1:
        seen = ids(list({*request.prompt, *request.output}))
        scores = logits[seen]
        scores = torch.where(scores > 0, scores / penalty, scores * penalty)
        logits[seen] = scores.clamp_(-LOGIT_LIMIT, LOGIT_LIMIT)
    if sampling.frequency_penalty or sampling.presence_penalty:
        counts = ids(request.output).bincount(minlength=len(logits))
        logits -= counts * sampling.frequency_penalty + (counts > 0) * sampling.presence_penalty
    if bias := sampling.logit_bias:
        logits[ids(list(bias))] += logits.new_tensor(list(bias.values())).clamp_(-LOGIT_LIMIT, LOGIT_LIMIT)
    if len(request.output) < request.min_new_tokens:
        logits[ids(list(request.stop_tokens))] = -math.inf
