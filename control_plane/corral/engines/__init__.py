"""One adapter per engine: probe it, call it, and translate its answers to neutral events."""
