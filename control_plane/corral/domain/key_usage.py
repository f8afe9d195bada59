"""What each key has used, by model and day."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from msgspec import UNSET, Struct, UnsetType

Dimension = Literal["key", "model", "day"]
DIMENSIONS: tuple[Dimension, ...] = get_args(Dimension)


class UsageOf(NamedTuple):
    #: In UTC, as YYYY-MM-DD.
    day: str
    key_id: str
    model: str
    #: The key's name.
    key: str


class UsageCounts(Struct):
    requests: int = 0
    prompt_tokens: int = 0
    #: These are among the prompt tokens.
    cached_tokens: int = 0
    output_tokens: int = 0
    #: The requests whose tokens the engine did not report.
    estimated_requests: int = 0


class UsageRow(Struct):
    """It has only the dimensions that were asked for."""

    key: str | UnsetType = UNSET
    model: str | UnsetType = UNSET
    day: str | UnsetType = UNSET
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    estimated_requests: int = 0


@dataclass(frozen=True)
class UsageQuery:
    by: tuple[Dimension, ...] = DIMENSIONS
    #: Both days are included.
    first_day: str | None = None
    last_day: str | None = None
    key: str | None = None
    model: str | None = None
