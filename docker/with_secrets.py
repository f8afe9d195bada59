#!/usr/bin/env python3
"""with-secrets COMMAND...: run the command with the secrets that CORRAL_*_FILE variables point to.

They reach only the command's environment, so `docker inspect` and process lists do not show them.
"""

import os
import sys
from pathlib import Path
from urllib.parse import quote, urlsplit


def read(variable: str, *, may_be_missing: bool = False) -> str | None:
    if not (path := os.environ.get(variable)):
        return None
    try:
        secret = Path(path).read_text().strip()
    except OSError as error:
        if may_be_missing and isinstance(error, FileNotFoundError):
            return None
        sys.exit(f"Error: cannot read {path} ({variable}): {error.strerror}")
    # Corral takes an empty variable for an unset one, and would make a key of its own.
    return secret or sys.exit(f"Error: {path} ({variable}) is empty")


def with_password(url: str, password: str) -> str:
    parts = urlsplit(url)
    address = parts.netloc.rpartition("@")[2]
    return parts._replace(netloc=f"{parts.username or ''}:{quote(password, safe='')}@{address}").geturl()


def main(command: list[str]) -> None:
    for variable in ("CORRAL_ADMIN_KEY", "CORRAL_SECRET_KEY"):
        if key := read(f"{variable}_FILE"):
            os.environ[variable] = key
    # There is one only during a rotation.
    if key := read("CORRAL_FALLBACK_SECRET_KEY_FILE", may_be_missing=True):
        os.environ["CORRAL_FALLBACK_SECRET_KEY"] = key
    for server in ("CORRAL_DATABASE", "CORRAL_REDIS"):
        if (url := os.environ.get(f"{server}_URL")) and (password := read(f"{server}_PASSWORD_FILE")):
            os.environ[f"{server}_URL"] = with_password(url, password)
    try:
        os.execvp(command[0], command)  # so that signals go to the command itself
    except OSError as error:
        sys.exit(f"Error: cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
