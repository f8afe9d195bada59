"""What the legs of a split request are told, so that they find each other."""

import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from corral.domain.address import Address
from corral.domain.specs import MOONCAKE, NIXL, ROLES, Role
from corral.domain.workers import Handoff, Worker
from corral.engines.base import BadAnswer, positive_int

_DEFAULT_BOOTSTRAP_PORT = 8998


class Room(NamedTuple):
    """Where a worker fetches what another has made."""

    host: str
    port: int
    number: int


def room_fields(room: Room) -> dict[str, Any]:
    return {"bootstrap_host": room.host, "bootstrap_port": room.port, "bootstrap_room": room.number}


def bootstrap_address(source: Worker) -> Address:
    return Address("http", source.endpoint.address.host, source.bootstrap_port or _DEFAULT_BOOTSTRAP_PORT)


def read_room_handoff(arguments: Mapping[str, Any]) -> Handoff:
    """From the launch arguments, which SGLang and TokenSpeed name alike."""
    mode, transport = arguments.get("disaggregation_mode"), arguments.get("disaggregation_transfer_backend")
    role: Role | None = "regular" if mode == "null" else next((role for role in ROLES if role == mode), None)
    return Handoff(
        "rooms",
        transport[:40] if isinstance(transport, str) and transport.isprintable() else None,
        role,
        positive_int(arguments.get("disaggregation_bootstrap_port")),
        language_only=any(arguments.get(name) is True for name in ("language_only", "language_model_only")),
    )


class TransferParameters:
    """vLLM's `kv_transfer_params`, for one prompt's way from prefill to decode."""

    def __init__(self, prefill: Worker, rank: int | None) -> None:
        assert prefill.handoff
        self._connector = prefill.spec.kv_connector or prefill.handoff.transport
        self._source: dict[str, Any] = {}
        self.for_prefill: dict[str, Any] = {"do_remote_decode": True, "do_remote_prefill": False}
        if self._connector == MOONCAKE:
            # Its prefill answers with nothing, so the router says it all.
            engine_id = prefill.spec.kv_engine_id or prefill.handoff.engine_id
            self.for_prefill["transfer_id"] = f"xfer-{uuid.uuid4()}"
            self._source = {
                "remote_engine_id": engine_id if rank is None else f"{engine_id}_dp{rank}",
                "remote_bootstrap_addr": f"http://{bootstrap_address(prefill).authority}",
            }

    def for_decode(self, answered: Any) -> Any:
        """None with a connector that passes the cache through a store, and so needs no directions."""
        if self._source:
            return self.for_prefill | {"do_remote_decode": False, "do_remote_prefill": True} | self._source
        if answered is None and self._connector == NIXL:
            raise BadAnswer("The prefill worker gave no kv_transfer_params; is it launched as a KV producer?")
        return answered
