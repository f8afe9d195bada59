"""The paged KV cache: who holds which page, and the memory behind the pages."""
