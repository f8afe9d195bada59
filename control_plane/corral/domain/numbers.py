"""Numbers as people type them."""

import re

# Only groups of three count, so that a decimal comma, as in 1,5, is refused and not read as 15.
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:[,_'\s][0-9]{3})+(?:\.[0-9]+)?")


def ungrouped(text: str) -> str:
    """Without the separators of 200,000, 2 000 000 or 2_000. Any other text is only stripped."""
    text = text.strip()
    return re.sub(r"[^0-9.]", "", text) if _GROUPED.fullmatch(text) else text


def whole_number(text: str) -> int | None:
    """None if it is not one. 200.000 is not, since it means 200 to some people and 200,000 to others."""
    digits = ungrouped(text)
    return int(digits) if re.fullmatch(r"-?[0-9]{1,18}", digits) else None
