"""Answering a scrape, from memory alone."""

import asyncio
from collections.abc import Callable, Iterable, Sequence

from corral.telemetry.metrics import Metric

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

Source = Callable[[], Iterable[Metric]]


async def scrape(sources: Sequence[Source]) -> bytes:
    # Reading is quick, and needs the event loop's thread. Writing out a large fleet is not, and must not stall streams.
    return await asyncio.to_thread(_render, [metric for source in sources for metric in source()])


def _render(metrics: Sequence[Metric]) -> bytes:
    from corral.telemetry.exposition import render

    return render(metrics)
