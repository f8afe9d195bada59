"""Which tokens of which requests run in each step. Nothing here handles a tensor."""
