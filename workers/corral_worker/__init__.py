"""Corral's own inference worker. Every module is internal; the public surface is `corral worker`."""
