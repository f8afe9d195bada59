"""Telling an answer's text from its reasoning and tool calls, as it streams in."""
