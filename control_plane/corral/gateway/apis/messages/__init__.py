"""Anthropic's Messages API. HTTP workers get it as a chat completion, so that any of them can serve it."""
