"""What the process that tests fork from has imported."""

import gc
from importlib import import_module

from litestar import Litestar

for name in ("corral.app.cli", "corral.app.serving", "corral.jobs.redis_link", "psycopg", "torch", "llguidance"):
    import_module(name)
Litestar([], logging_config=None)  # it imports its plugins only now
# Or each fork's collector would walk it all, and so copy its memory.
gc.freeze()
