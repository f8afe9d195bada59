"""A full page's tokens, named by a hash of them and of all that came before."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b


@dataclass(frozen=True, slots=True)
class Block:
    hash: int
    parent: int | None
    tokens: bytes

    @classmethod
    def after(cls, parent: "Block | None", tokens: Sequence[int], images: bytes = b"") -> "Block":
        """`images` names those that begin in this page, whose tokens are the same whatever they show."""
        packed = array("I", tokens).tobytes()
        salt = parent.hash.to_bytes(8, signed=True) if parent else b""
        digest = blake2b(packed + images, digest_size=8, salt=salt).digest()
        return cls(int.from_bytes(digest, signed=True), parent.hash if parent else None, packed)

    @property
    def token_ids(self) -> list[int]:
        return array("I", self.tokens).tolist()


@dataclass(frozen=True, slots=True)
class Evicted:
    hash: int


class Cleared:
    pass


#: A block stands for its being stored.
CacheEvent = Block | Evicted | Cleared
