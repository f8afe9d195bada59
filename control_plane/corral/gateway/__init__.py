"""The OpenAI endpoints, as a raw ASGI app."""
