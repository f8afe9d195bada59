"""Keeping quiet streams open, since proxies and clients close a connection that carries nothing."""

import asyncio
from collections.abc import Iterable

from corral.gateway.exchange import Exchange

_DEFAULT_SECS = 10.0
#: A keep-alive fixes the status and the headers, so by default the first comes only just before nginx would give up.
_DEFAULT_SECS_BEFORE_STATUS = 50.0
#: How often the streams are looked at in each interval. One loop does it, so a request pays for no timer.
_CHECKS = 4


async def send_keep_alives(exchanges: Iterable[Exchange], interval_secs: float | None) -> None:
    """`exchanges` is the live collection of those that are open."""
    checks_before_status = _CHECKS if interval_secs else _CHECKS * _DEFAULT_SECS_BEFORE_STATUS / _DEFAULT_SECS
    while True:
        await asyncio.sleep((interval_secs or _DEFAULT_SECS) / _CHECKS)
        for exchange in exchanges:
            if exchange.keep_alive:
                exchange.quiet_checks += 1
                if exchange.quiet_checks >= (_CHECKS if exchange.has_status else checks_before_status):
                    exchange.send_keep_alive()
