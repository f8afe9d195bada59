"""Choosing a worker, and accounting for what it was sent."""
