"""Splitting a request over encode, prefill and decode workers."""
