from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ReceiverMessage(_message.Message):
    __slots__ = ("claim", "waiting", "receipt")
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    claim: Claim
    waiting: Waiting
    receipt: Receipt
    def __init__(self, claim: _Optional[_Union[Claim, _Mapping]] = ..., waiting: _Optional[_Union[Waiting, _Mapping]] = ..., receipt: _Optional[_Union[Receipt, _Mapping]] = ...) -> None: ...

class SourceMessage(_message.Message):
    __slots__ = ("waiting", "offer", "outcome", "piece_bytes")
    WAITING_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    PIECE_BYTES_FIELD_NUMBER: _ClassVar[int]
    waiting: Waiting
    offer: Offer
    outcome: Outcome
    piece_bytes: int
    def __init__(self, waiting: _Optional[_Union[Waiting, _Mapping]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., outcome: _Optional[_Union[Outcome, _Mapping]] = ..., piece_bytes: _Optional[int] = ...) -> None: ...

class Claim(_message.Message):
    __slots__ = ("room", "backend")
    ROOM_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    room: int
    backend: str
    def __init__(self, room: _Optional[int] = ..., backend: _Optional[str] = ...) -> None: ...

class Waiting(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Offer(_message.Message):
    __slots__ = ("header_json", "sizes", "ticket", "mooncake", "inline")
    HEADER_JSON_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    MOONCAKE_FIELD_NUMBER: _ClassVar[int]
    INLINE_FIELD_NUMBER: _ClassVar[int]
    header_json: str
    sizes: _containers.RepeatedScalarFieldContainer[int]
    ticket: bytes
    mooncake: MooncakeRoute
    inline: bool
    def __init__(self, header_json: _Optional[str] = ..., sizes: _Optional[_Iterable[int]] = ..., ticket: _Optional[bytes] = ..., mooncake: _Optional[_Union[MooncakeRoute, _Mapping]] = ..., inline: _Optional[bool] = ...) -> None: ...

class MooncakeRoute(_message.Message):
    __slots__ = ("port", "addresses")
    PORT_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    port: int
    addresses: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, port: _Optional[int] = ..., addresses: _Optional[_Iterable[int]] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("error", "failed_peers")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    FAILED_PEERS_FIELD_NUMBER: _ClassVar[int]
    error: str
    failed_peers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, error: _Optional[str] = ..., failed_peers: _Optional[_Iterable[str]] = ...) -> None: ...
