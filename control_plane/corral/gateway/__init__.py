"""The inference endpoints, as a raw ASGI app."""
