"""What the process that tests fork from has imported."""

import gc
from importlib import import_module

for name in ("corral.app.cli", "corral.app.serving", "corral.jobs.redis_link", "psycopg", "torch", "llguidance"):
    import_module(name)
# Or each fork's collector would walk it all, and so copy its memory.
gc.freeze()
