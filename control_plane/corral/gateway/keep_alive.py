"""Keeping quiet streams open, since proxies and clients close a connection that carries nothing."""

import asyncio
from collections.abc import Iterable

from corral.gateway.exchange import Exchange

#: How often the streams are looked at in each interval. One loop does it, so a request pays for no timer.
_CHECKS = 4


async def send_keep_alives(exchanges: Iterable[Exchange], interval_secs: float) -> None:
    """`exchanges` is the live collection of those that are open."""
    while True:
        await asyncio.sleep(interval_secs / _CHECKS)
        for exchange in exchanges:
            if exchange.keep_alive:
                exchange.quiet_checks += 1
                if exchange.quiet_checks >= _CHECKS:
                    exchange.send_keep_alive()
