#!/usr/bin/env python3
"""make-secrets FOLDER: write the secrets that are missing there, and keep the others."""

import os
import secrets
import sys
from pathlib import Path

NAMES = ("admin_key", "secret_key", "postgres_password", "redis_password")


def write(path: Path, text: str) -> None:
    """The file appears whole, so a crash never leaves half a secret to be kept."""
    draft = path.with_name(f".{path.name}.new")
    with draft.open("w") as file:
        print(text, file=file, flush=True)
        os.fsync(file.fileno())
    draft.replace(path)


def main(folder: Path) -> None:
    os.umask(0o077)
    for name in NAMES:
        if not (folder / name).exists():
            write(folder / name, secrets.token_hex(32))
            print(f"made {name}")
    # Redis reads no password file, and a flag would show in process lists.
    write(folder / "redis.conf", f"requirepass {(folder / 'redis_password').read_text().strip()}")
    print("Show the admin key with: docker compose exec api cat /secrets/admin_key")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        main(Path(sys.argv[1]))
    except OSError as error:
        sys.exit(f"Error: cannot write the secrets: {error}")
