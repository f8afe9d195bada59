"""Loops that one process runs on behalf of all, each under a lease."""
