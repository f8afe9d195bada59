"""Top-k, top-p and min-p sampling in plain PyTorch: the CPU path, and the reference for the Triton kernel."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from corral_worker.copies import upload, upload_ints

# On a CPU, this many tokens are tried first. That is usually enough, and avoids sorting the vocabulary.
CANDIDATES = 512


def draw(probs: Tensor, settings: NDArray[np.float64]) -> Tensor:
    top_k, top_p, min_p, random = upload(settings, probs.device)[:, :, None]
    floor = probs.amax(dim=-1, keepdim=True) * min_p.float()
    if ranked := np.flatnonzero((settings[0] > 0) | (settings[1] < 1)).tolist():
        (rows,) = upload_ints(probs.device, ranked)
        threshold = _threshold(probs[rows], top_k[rows].long().clamp(0, probs.shape[1]), top_p[rows].float())
        floor.index_copy_(0, rows, floor[rows].maximum(threshold))
    mass = probs.masked_fill_(probs < floor, 0).cumsum(dim=-1, dtype=torch.float64)
    return torch.searchsorted(mass, mass[:, -1:] * random, right=True).flatten()


def _threshold(probs: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The smallest probability in each row that passes top-k and then top-p."""
    vocab = probs.shape[1]
    # On a GPU, finding the rows that need more would make the host wait.
    if not probs.is_cpu or vocab <= CANDIDATES:
        return _among_best(probs, top_k, top_p, vocab)[0]
    threshold, is_short = _among_best(probs, top_k, top_p, CANDIDATES)
    if is_short.any():
        threshold[is_short] = _among_best(probs[is_short], top_k[is_short], top_p[is_short], vocab)[0]
    return threshold


def _among_best(probs: Tensor, top_k: Tensor, top_p: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The threshold, and the rows for which the `width` likeliest tokens were too few to find it."""
    best = probs.topk(width).values
    kth = best.gather(1, (top_k - 1).clamp(0, width - 1)).masked_fill_(top_k == 0, 0)
    within_top_k = probs.masked_fill(probs < kth, 0).sum(dim=-1, keepdim=True)
    last = (best.cumsum(dim=-1) < top_p * within_top_k).sum(dim=-1, keepdim=True)
    by_top_p = best.gather(1, last.clamp(max=width - 1)).masked_fill_(top_p >= 1, 0)
    return by_top_p.maximum(kth), ((top_k > width) | ((last >= width) & (top_k == 0)))[:, 0]
