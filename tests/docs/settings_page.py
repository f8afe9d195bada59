"""Writes docs/settings.md from the flags themselves: python -m tests.docs.settings_page"""

import re

from corral.app.cli import serve
from tests.support.processes import ROOT

PATH = ROOT / "docs/settings.md"
_HEAD = """# Settings

The flags of `corral serve` and `corral up`. Each is also an environment variable: `--data-dir` is `CORRAL_DATA_DIR`.
None is stored, so give all of a fleet's processes the same. The worker's are [on its page](own-worker.md#flags).

| Flag | Default | Meaning |
|---|---|---|
"""


def _row(option):
    meaning, _, told = option.help.partition("  [default: ")
    is_plain = isinstance(option.default, int | float | str) and not option.is_flag
    default = told.removesuffix("]") or (str(option.default).removesuffix(".0") if is_plain else "")
    choices = getattr(option.type, "choices", ())
    meaning += f" One of {', '.join(choices)}." if 1 < len(choices) < 6 else ""
    cells = (re.sub(r"(--[\w-]+)", r"`\1`", cell).replace("|", r"\|") for cell in (option.opts[0], default, meaning))
    return f"| {' | '.join(cells)} |\n"


def page():
    return _HEAD + "".join(map(_row, serve.params))


if __name__ == "__main__":
    PATH.write_text(page())
