"""Distributions of the time to first token, as an SVG."""

import math
import statistics
from collections.abc import Iterator

import numpy as np

# Middle tones on no background, which show on a light page and on a dark one.
_INK = "#7d8590"
_LINES = {
    "corral": ("Corral", "#2f81f7", "none"),
    "smg": ("SMG", "#db6d28", "7 3"),
    "round-robin": ("Round robin", _INK, "2 3"),
}
_TICKS = (0.1, 0.3, 1, 3, 10, 30, 100)
_PANEL_WIDTH, _PANEL_HEIGHT = 420, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 400, 32, 228


def draw(panels: dict[str, dict[str, list[float]]]) -> str:
    """A panel for each title, with a cumulative curve of each router's seconds."""
    columns = min(len(panels), 2)
    width, height = columns * _PANEL_WIDTH, math.ceil(len(panels) / columns) * _PANEL_HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        f' role="img" font-family="sans-serif" font-size="12" fill="{_INK}">',
        "<title>The share of requests that had their first token by each time</title>",
    ]
    for index, (title, curves) in enumerate(panels.items()):
        row, column = divmod(index, columns)
        parts.append(f'<g transform="translate({column * _PANEL_WIDTH} {row * _PANEL_HEIGHT})">')
        parts += [*_axes(title), *_curves(curves), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _axes(title: str) -> Iterator[str]:
    grid = f'stroke="{_INK}" stroke-opacity="0.25"'
    yield f'<text x="{_LEFT}" y="{_TOP - 12}" font-size="13" font-weight="bold">{title}</text>'
    for secs in _TICKS:
        yield f'<path d="M{_x(secs)} {_TOP}V{_BOTTOM}" {grid}/>'
        yield f'<text x="{_x(secs)}" y="{_BOTTOM + 16}" text-anchor="middle">{secs}</text>'
    for share in (0, 0.25, 0.5, 0.75, 1):
        yield f'<path d="M{_LEFT} {_y(share)}H{_RIGHT}" {grid}/>'
        yield f'<text x="{_LEFT - 6}" y="{_y(share) + 4}" text-anchor="end">{share:.0%}</text>'
    label = "Requests with a first token within this many seconds"
    yield f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 34}" text-anchor="middle">{label}</text>'


def _curves(curves: dict[str, list[float]]) -> Iterator[str]:
    shares = [step / 200 for step in range(201)]
    for index, (name, values) in enumerate(curves.items()):
        label, color, dashes = _LINES[name]
        pen = f'fill="none" stroke="{color}" stroke-width="2" stroke-dasharray="{dashes}"'
        quantiles = np.quantile(values, shares)
        points = " ".join(f"{_x(secs)},{_y(share)}" for secs, share in zip(quantiles, shares, strict=True))
        yield f'<polyline points="{points}" {pen}/>'
        y = _BOTTOM - 16 * (len(curves) - index) + 4
        yield f'<path d="M{_RIGHT - 26} {y}h22" {pen}/>'
        legend = f"{label}, mean {statistics.fmean(values):.1f} s"
        yield f'<text x="{_RIGHT - 32}" y="{y + 4}" text-anchor="end">{legend}</text>'


def _x(secs: float) -> float:
    low, high = _TICKS[0], _TICKS[-1]
    return round(_LEFT + (_RIGHT - _LEFT) * math.log(min(max(secs, low), high) / low, high / low), 1)


def _y(share: float) -> float:
    return round(_BOTTOM - (_BOTTOM - _TOP) * share, 1)
