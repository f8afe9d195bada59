"""The templates in web/, and the filters that they use. Every value is escaped."""

import json
import time
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import click
import jinja2
from markupsafe import Markup

from corral.admin.ui.context import Page, PageContext, url
from corral.admin.ui.forms import fingerprint
from corral.admin.ui.graph import lay_out
from corral.domain import sources
from corral.domain.words import describe_cut, gist

_PACKAGE = Path(__file__).parents[2]
# A wheel carries the folder inside the package; a checkout has it at its root.
WEB = _PACKAGE / "web" if (_PACKAGE / "web").is_dir() else _PACKAGE.parents[1] / "web"

_UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))
_MAX_JSON_CHARACTERS = 4000


def render(ctx: PageContext, page: Page, *, full_page: bool, **frame: str) -> str:
    """The whole document, or only the content of its <main>."""
    shared = {"ctx": ctx, "may_change": ctx.caller.may_change, "now": time.time(), "full_page": full_page, **frame}
    return _environment(ctx.site.root_path).get_template(page.template).render(shared | page.values)


def duration(secs: float) -> str:
    if secs < 0.9995:
        return f"{secs * 1000:.0f} ms"
    if secs < 10:
        return f"{secs:.1f} s"
    unit, size = next((unit, size) for unit, size in _UNITS if secs >= 2 * size)
    return f"{secs // size:.0f} {unit}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _stamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S")


def _relative(moment: float | datetime) -> Markup:
    seconds = moment.timestamp() if isinstance(moment, datetime) else moment
    ahead = seconds - time.time()
    text = "just now" if -10 < ahead < 10 else f"in {duration(ahead)}" if ahead > 0 else f"{duration(-ahead)} ago"
    return Markup('<time datetime="{0}Z" title="{0} UTC">{1}</time>').format(_stamp(seconds), text)


def _pretty(value: Any) -> str:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    return text if len(text) <= _MAX_JSON_CHARACTERS else f"{text[:_MAX_JSON_CHARACTERS]}\n…"


def _compact(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@cache
def _environment(root_path: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(WEB / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    # Globals, since imported macros see no page's values.
    environment.globals.update(root_path=root_path, url=url, lay_out=lay_out, sources=sources)
    environment.filters.update(
        duration=duration,
        number=number,
        plural=plural,
        gist=gist,
        unstyled=click.unstyle,
        stamp=_stamp,
        relative=_relative,
        pretty=_pretty,
        compact=_compact,
        fingerprint=fingerprint,
        describe_cut=describe_cut,
    )
    return environment
