import pytest
import torch

from corral_worker.engine.page_pool import pages_for
from corral_worker.engine.request import Chunk, Request
from corral_worker.kernels import PAGE_SIZE
from corral_worker.kernels.torch_ops import GatheredAttention
from tests.worker.kernels.synthetic import batch_of

CPU = torch.device("cpu")
# (new tokens, all tokens): page edges, resumed prefills, and decodes too unlike to share one group
SEQUENCES = [(1, 1), (1, 16), (1, 17), (1, 700), (1, 2100), (1, 33), (1, 2090), (5, 5), (20, 47)]
HEAD_SIZE = 8


def dense_attention(queries, keys, values):
    repeats = queries.shape[1] // keys.shape[1]
    scores = torch.einsum("qhd,khd->hqk", queries, keys.repeat_interleave(repeats, 1)) / HEAD_SIZE**0.5
    future = torch.ones(scores.shape[1:], dtype=torch.bool).triu(len(keys) - len(queries) + 1)
    weights = scores.masked_fill(future, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, values.repeat_interleave(repeats, 1))


@pytest.mark.parametrize("gathers_decodes", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 4), (9, 3), (2, 1)])
def test_paged_attention_matches_dense_and_reads_no_unwritten_slot(heads, kv_heads, gathers_decodes):
    torch.manual_seed(0)
    free = torch.randperm(400).tolist()
    cache = torch.full((len(free) * PAGE_SIZE, 2 * kv_heads, HEAD_SIZE), torch.nan)
    chunks, queries, expected = [], [], []
    for new, length in SEQUENCES:
        pages = [free.pop() for _ in range(pages_for(length))]
        slots = [page * PAGE_SIZE + offset for page in pages for offset in range(PAGE_SIZE)][:length]
        cache[slots] = torch.randn(length, 2 * kv_heads, HEAD_SIZE)
        chunks.append(Chunk(Request("r", [], 1), [0] * new, length - new, pages, samples=True))
        queries.append(torch.randn(new, heads, HEAD_SIZE))
        expected.append(dense_attention(queries[-1], *cache[slots].chunk(2, dim=1)))

    attend = GatheredAttention(batch_of(chunks, CPU), gathers_decodes=gathers_decodes)
    torch.testing.assert_close(attend(torch.cat(queries), cache), torch.cat(expected))
