"""The little of a request that routing needs."""

import re
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from corral.domain.decoding import invalid_field, invalid_json
from corral.routing.target import Reservation

T = TypeVar("T")

_BATCH = re.compile(rb'\[\s*["\[]')


class _Envelope(msgspec.Struct):
    model: str
    n: Any = None
    prompt: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)

    def count_choices(self) -> int:
        # A list of numbers is one prompt; a list of texts, or of such lists, is several.
        is_batch = _BATCH.match(memoryview(self.prompt)) is not None
        prompts = len(decode_body(bytes(self.prompt), list[msgspec.Raw])) if is_batch else 1
        return prompts * (self.n if isinstance(self.n, int) else 1)


@dataclass(frozen=True, slots=True)
class InferenceRequest:
    is_chat: bool
    body: bytes
    model: str
    choices: int

    @classmethod
    def parse(cls, body: bytes, *, is_chat: bool) -> "InferenceRequest":
        envelope = decode_body(body, _Envelope)
        return cls(is_chat, body, envelope.model, envelope.count_choices())

    def body_for(self, model: str) -> bytes:
        """The body under another model name, with every other value exactly as the client wrote it."""
        if model == self.model:
            return self.body
        fields: dict[str, Any] = decode_body(self.body, dict[str, msgspec.Raw])
        return msgspec.json.encode(fields | {"model": model})


def decode_body(body: bytes, into: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=into)
    except msgspec.ValidationError as error:
        raise invalid_field(error) from None
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise invalid_json(body, error) from None


def routed_header(reservation: Reservation) -> tuple[bytes, bytes]:
    return b"x-smg-routed-worker-id", reservation.engine.endpoint.address.url.encode()
