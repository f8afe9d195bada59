"""URL sets: ranges and lists in braces, as in `http://gpu{01..04}:{8000,8001}`."""

import math
import re
from collections.abc import Sequence
from itertools import product

from corral.domain.address import MAX_URL_LENGTH
from corral.domain.errors import InvalidRequest

_GROUP = re.compile(r"\{([^{}]*)\}")
_RANGE = re.compile(r"\s*([0-9]{1,9})\s*\.\.\s*([0-9]{1,9})\s*")
_MAX_LENGTH = 100_000


class TooManyUrls(Exception):
    pass


def expand(pattern: str, limit: int) -> list[str]:
    """The set's URLs, in order. Their number is checked against the limit before any is built."""
    if len(pattern) > _MAX_LENGTH:
        raise InvalidRequest(f"the URL set is longer than {_MAX_LENGTH} characters", param="url")
    pieces = _GROUP.split(pattern.strip())
    if any("{" in text or "}" in text for text in pieces[::2]):
        raise InvalidRequest("braces must come in pairs, and cannot be nested", param="url")
    groups = [_choices(group) for group in pieces[1::2]]
    if math.prod(len(choices) for choices, _ in groups) > limit:
        raise TooManyUrls
    template = "{}".join(pieces[::2])
    written = [[str(choice).zfill(width) for choice in choices] for choices, width in groups]
    if len(template.format(*(max(choices, key=len) for choices in written))) > MAX_URL_LENGTH:
        raise InvalidRequest(f"a URL is longer than {MAX_URL_LENGTH} characters", param="url")
    return [template.format(*picked) for picked in product(*written)]


def _choices(group: str) -> tuple[Sequence[int | str], int]:
    """What a group stands for, and the width to which zeros pad it."""
    if bounds := _RANGE.fullmatch(group):
        first, last = bounds.groups()
        if int(first) > int(last):
            raise InvalidRequest(f"the range {{{group}}} runs backwards", param="url")
        return range(int(first), int(last) + 1), len(first) if first.startswith("0") else 0
    choices = [choice.strip() for choice in group.split(",")]
    if len(choices) < 2 or not all(choices) or ".." in group:
        raise InvalidRequest(f"{{{group[:40]}}} is neither a range like {{1..4}} nor a list like {{a,b}}", param="url")
    return choices, 0
