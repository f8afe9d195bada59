"""Housekeeping: jobs whose wake-up or runner was lost, and old history."""

import time

from corral.jobs.dispatch import Dispatcher
from corral.store import (
    events,
    jobs,
    key_usage,
    processes,
    quotas,
    request_records,
    responses,
    sessions,
    snapshots,
    tokenizers,
    usage,
)
from corral.store.database import Database

# Small enough that pruning never holds up other writers for long.
_PRUNE_BATCH = 1000
# A job may hold a tokenizer that no worker uses yet, and can be retried for as long as it is kept.
_TOKENIZER_GRACE_SECS = 86_400
# A response may take megabytes.
_RESPONSES_BATCH = 50


async def dispatch_due(database: Database, dispatcher: Dispatcher) -> None:
    for job_id in await database.read(jobs.due):
        dispatcher.dispatch(job_id, 0)


async def prune(database: Database, retention_secs: float) -> None:
    before = time.time() - retention_secs
    for prune_batch in (jobs.prune, events.prune):
        while await database.write(prune_batch, before, _PRUNE_BATCH) == _PRUNE_BATCH:
            pass
    while await database.write(responses.prune, _RESPONSES_BATCH) == _RESPONSES_BATCH:
        pass
    await database.write(tokenizers.prune, before - _TOKENIZER_GRACE_SECS)
    await database.write(usage.prune)
    await database.write(key_usage.prune)
    await database.write(quotas.prune)
    await database.write(request_records.prune, before)
    await database.write(sessions.prune)
    await database.write(snapshots.prune)
    await database.write(processes.prune, before)
