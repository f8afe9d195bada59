"""Sending the event log to its receivers: to each at least once and in order, and to each at its own pace."""

import asyncio
import html
import logging
import uuid
from collections.abc import Mapping
from functools import partial
from typing import NoReturn

import msgspec

from corral.controllers.base import Controller
from corral.domain.declarations import Notification
from corral.domain.events import Event
from corral.domain.words import quote
from corral.hooks import webhooks
from corral.jobs.periodic import repeat, stop
from corral.store import declarations, events
from corral.store.database import Database
from corral.store.events import EventCursor

log = logging.getLogger(__name__)

_POLL_SECS = 0.5
_BATCH = 500
_TIMEOUT_SECS = 10.0
_FIRST_RETRY_SECS, _LONGEST_RETRY_SECS = 0.5, 30.0
_MAX_IN_ERROR = 200


class Notifier(Controller):
    lease = "notifications"

    def __init__(self, database: Database, holder: str) -> None:
        super().__init__(database, holder)
        self._senders: dict[str, tuple[Notification, asyncio.Task[None]]] = {}

    async def lead(self) -> NoReturn:
        self._senders = {}
        try:
            await repeat(self._reconcile, _POLL_SECS)
        finally:
            await stop([task for _, task in self._senders.values()])

    async def _reconcile(self) -> None:
        wanted = {name: one.declared for name, one in (await self._database.read(declarations.receivers)).items()}
        for name, (declared, task) in list(self._senders.items()):
            if wanted.get(name) != declared:
                await stop([task])
                del self._senders[name]
        for name in wanted.keys() - self._senders.keys():
            self._senders[name] = wanted[name], asyncio.create_task(repeat(partial(self._catch_up, name), _POLL_SECS))

    async def _catch_up(self, name: str) -> None:
        while receiver := (await self._database.read(declarations.receivers)).get(name):
            cursor = receiver.cursor
            end, batch = await self._database.read(events.after, cursor, _BATCH)
            for event in batch:
                if receiver.declared.wants(event.kind):
                    await self._deliver(name, receiver.declared, cursor, event)
                cursor = EventCursor(event.id, event.at)
            if end != receiver.cursor:
                await self.write(declarations.record_delivery, name, end, None)
            if len(batch) < _BATCH:
                return

    async def _deliver(self, name: str, declared: Notification, before: EventCursor, event: Event) -> None:
        """It tries until the receiver accepts the event, whatever the error."""
        pause_secs, last_error = _FIRST_RETRY_SECS, None
        while error := await _send(declared, await self._database.read(declarations.all_secrets), event):
            if error != last_error:
                log.warning("Notifications to %s are held up: %s", name, error)
                await self.write(declarations.record_delivery, name, before, error)
            await asyncio.sleep(pause_secs)
            pause_secs, last_error = min(2 * pause_secs, _LONGEST_RETRY_SECS), error
        await self.write(declarations.record_delivery, name, EventCursor(event.id, event.at), None)


async def _send(declared: Notification, secrets: Mapping[str, str], event: Event) -> str | None:
    """Why it was not accepted."""
    body = _for_slack(event) if declared.format == "slack" else event.info
    # A restore gives out event ids again, so the key has the time too.
    key = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{event.id} {event.at}"))
    try:
        response = await webhooks.post(declared, secrets, msgspec.json.encode(body), key, _TIMEOUT_SECS)
    except webhooks.HookError as error:
        return error.message
    text = quote(response.text, webhooks.secret_parts(secrets), _MAX_IN_ERROR)
    is_accepted = 200 <= response.status < 300
    return None if is_accepted else f"{declared.shown} answered {response.status}" + (f": {text}" if text else "")


def _for_slack(event: Event) -> dict[str, object]:
    # Escaped, and without markup, so that a label or an engine's words can neither link nor mention anyone.
    text = html.escape(f"[{event.kind}] {event.message}", quote=False)
    return {"text": text, "mrkdwn": False, "unfurl_links": False, "kind": event.kind, "id": event.id}
