"""Making another program's words fit to store and show."""

from collections.abc import Iterable


def quote(text: str, secrets: Iterable[str], limit: int, *, mask: str = "[secret]") -> str:
    """On one line, shortened, and without the secrets or control characters."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, mask)
    return "".join(filter(str.isprintable, " ".join(text[: limit * 4].split())[:limit]))
