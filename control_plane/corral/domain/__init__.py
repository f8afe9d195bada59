"""Specs, states, snapshots and errors. No I/O."""
