"""Sending a request to the workers that routing has reserved, and trying again when they fail."""
