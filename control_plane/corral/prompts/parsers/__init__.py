"""Streaming parsers that split a model's output into text, reasoning and tool calls."""
