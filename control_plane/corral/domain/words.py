"""Wording that messages share."""

from collections.abc import Iterable


def quote(text: str, secrets: Iterable[str], limit: int, *, mask: str = "[secret]") -> str:
    """Another program's words: on one line, shortened, and without the secrets or control characters."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, mask)
    return "".join(filter(str.isprintable, " ".join(text[: limit * 4].split())[:limit]))


def describe_cut(count: int) -> str:
    return "1 request was cut" if count == 1 else f"{count:,} requests were cut"


def gist(reason: str) -> str:
    """For where there is little room. A reason that quotes a log has the cause in its last line."""
    first, *rest = reason.strip().split("\n")
    return " … ".join([first, *rest[-1:]])
