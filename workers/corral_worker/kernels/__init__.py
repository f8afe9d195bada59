"""The ops that models are built from, in PyTorch and in Triton. This file imports neither."""

#: Tokens in a page of the KV cache. A token's slot is `page * PAGE_SIZE + position % PAGE_SIZE`.
PAGE_SIZE = 16
