"""Lines that the commands print alike."""

import statistics
from collections.abc import Sequence


def spread(values: Sequence[float], digits: int = 0) -> str:
    """The median, and the range."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def verdict(value: float, target: float, unit: str = "") -> str:
    return f"target {target:g}{unit}: {'met' if value <= target else 'MISSED'}"


def paired_ratio(ours: Sequence[float], theirs: Sequence[float], target: float) -> str:
    """Run by run, so that a slow spell of the machine falls on both sides."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{spread(ratios, 2)}  {verdict(statistics.median(ratios), target)}"
