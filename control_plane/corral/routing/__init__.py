"""Choosing and reserving workers for a request. No I/O."""
