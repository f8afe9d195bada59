"""A loaded model, put to work in its role. Runs on the event loop only."""

from dataclasses import dataclass, replace

from corral_protos.worker_admin_pb2 import Holdings
from corral_worker.cache.pages import PAGE_SIZE
from corral_worker.scheduler.engine import Load
from corral_worker.scheduler.request import Update
from corral_worker.server.calls import Calls
from corral_worker.server.embeddings import Embeddings
from corral_worker.server.kv_events import KvEvents
from corral_worker.server.model import LoadedModel
from corral_worker.server.roles.budget import Budget
from corral_worker.server.roles.decode import Decode
from corral_worker.server.roles.encode import Encode
from corral_worker.server.roles.prefill import Prefill
from corral_worker.server.roles.regular import Regular
from corral_worker.server.streams import Streams
from corral_worker.settings import Settings
from corral_worker.transfer.base import Receiver, Source

_LEAST_DEFAULT_BUFFER_BYTES = 1 << 30


@dataclass(frozen=True)
class Links:
    """To other workers. Encode has a source, decode a receiver, and prefill both."""

    source: Source | None
    receiver: Receiver | None


class Worker:
    def __init__(self, settings: Settings, model: LoadedModel, calls: Calls, links: Links) -> None:
        self.settings = settings
        self.model = model
        self.calls = calls
        self.kv_events = KvEvents()
        self._source = links.source
        self._streams = Streams(model.engine) if model.engine else None
        self._embeddings = Embeddings(model.tower, settings.embedding_cache_mb << 20) if model.tower else None
        given = settings.transfer_buffer_mb
        buffer_bytes = given << 20 if given else max(model.cache_bytes, _LEAST_DEFAULT_BUFFER_BYTES)
        self._incoming = Budget(buffer_bytes)

        self.role: Regular | Encode | Prefill | Decode
        if self._streams is None:
            assert self._embeddings and links.source
            self.role = Encode(model, calls, self._embeddings, links.source)
        elif links.receiver is None:
            self.role = Regular(model, self._streams, self._embeddings)
        elif links.source is None:
            self.role = Decode(model, self._streams, links.receiver, self._incoming)
        else:
            self.role = Prefill(model, self._streams, self._embeddings, links.source, links.receiver, buffer_bytes)

    def after_step(self, updates: list[Update]) -> None:
        assert self.model.engine and self._streams
        self.kv_events.publish(self.model.engine.take_cache_events())
        self._streams.deliver(updates)

    def flush_caches(self) -> None:
        if self._embeddings:
            self._embeddings.flush()
        if engine := self.model.engine:
            engine.flush_cache()
            self.kv_events.publish(engine.take_cache_events())

    def load(self) -> Load:
        """Whatever is accepted and not running counts as waiting, be it for an image or for another worker."""
        places = self.calls.places
        load = self.model.engine.load() if self.model.engine else Load(running=min(places, self._queued_pixels(), 1))
        return replace(load, waiting=places - load.running)

    def holdings(self) -> Holdings:
        load = self.load()
        rooms, outgoing = (self._source.rooms, self._source.bytes_held) if self._source else (0, 0)
        return Holdings(
            pages=load.used_tokens // PAGE_SIZE,
            rooms=rooms,
            running=load.running,
            waiting=load.waiting,
            buffered_bytes=self._queued_pixels() + outgoing + self._incoming.used,
        )

    def _queued_pixels(self) -> int:
        return self._embeddings.queued_bytes if self._embeddings else 0
