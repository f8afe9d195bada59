"""Kubernetes discovery: pods as a source of workers."""
