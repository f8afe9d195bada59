"""Finding, reading and running checkpoints."""
