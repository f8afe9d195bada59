"""When a paced engine sends its tokens."""

import asyncio
import itertools
from collections.abc import AsyncIterator

_PHASES = 10
_streams = itertools.count()


async def paced(tokens: int, interval: float) -> AsyncIterator[int]:
    """Token indices: the first at once, and the others `interval` seconds apart.

    Tokens that arrive together cost a router less. So streams take fixed phases in turn, and how their tokens
    bunch does not depend on how fast the router opened them.
    """
    loop = asyncio.get_running_loop()
    start = (loop.time() // interval + next(_streams) % _PHASES / _PHASES) * interval
    yield 0
    for index in range(1, tokens):
        await asyncio.sleep(start + index * interval - loop.time())
        yield index
