"""Moves embeddings and KV pages between workers. See `base` for the interface, and `backends` for where to start."""
