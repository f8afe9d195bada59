"""Anthropic's Messages API, translated to and from chat completions, so that any worker can serve it."""
