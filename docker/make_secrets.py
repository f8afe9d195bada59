#!/usr/bin/env python3
"""make-secrets FOLDER: write the secrets that are missing there, and keep the others.
make-secrets FOLDER rotate 1|2|3: take that step of rotating the secret key.
"""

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
    for name in NAMES:
        if not (folder / name).exists():
            write(folder / name, secrets.token_hex(32))
            print(f"made {name}")
    # Redis reads no password file, and a flag would show in process lists.
    write(folder / "redis.conf", f"requirepass {(folder / 'redis_password').read_text().strip()}")
    print("Show the admin key with: docker compose exec api cat /secrets/admin_key")


def rotate(folder: Path, step: str) -> None:
    """A step can be repeated, also after a crash. One out of order is refused, since it could lose a key."""
    # Nothing reads `new`. It exists from step 1 to step 2, and tells which of the two keys is the new one.
    key, fallback, new = (folder / name for name in ("secret_key", "fallback_secret_key", "new_secret_key"))
    current = key.read_text().strip()
    due = "2" if new.exists() else "3" if fallback.exists() else "1"
    last = {"1": "3", "2": "1", "3": "2"}[due]
    if step not in (due, last):
        sys.exit(f"Error: the next step of the rotation is {due}. Nothing was changed")
    if step == "1":
        if not new.exists():
            write(new, secrets.token_hex(32))
        if new.read_text().strip() != current:  # or step 2 was cut short, and the fallback is the old key's only copy
            write(fallback, new.read_text().strip())
    elif step == "2" and new.exists():
        if new.read_text().strip() != current:
            write(fallback, current)
            write(key, new.read_text().strip())
        new.unlink()
    elif step == "3":
        fallback.unlink(missing_ok=True)
    print(f"Step {step} is written. Now run: docker compose restart api jobs router")


if __name__ == "__main__":
    os.umask(0o077)
    try:
        match sys.argv[1:]:
            case [folder]:
                main(Path(folder))
            case [folder, "rotate", "1" | "2" | "3" as step]:
                rotate(Path(folder), step)
            case _:
                sys.exit(__doc__)
    except OSError as error:
        sys.exit(f"Error: cannot write the secrets: {error}")
