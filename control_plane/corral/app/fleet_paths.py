"""Reading the fleet files at the paths that an operator names."""

import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from corral.domain.errors import InvalidRequest
from corral.fleetfile.format import MAX_FILES, File
from corral.fleetfile.tree import MAX_BYTES

_SUFFIXES = (".yaml", ".yml", ".json")


def read(paths: Sequence[Path]) -> list[File]:
    """`-` is standard input. Past the limit on their size the rest is left unread, for the parser to refuse."""
    files, room = [], MAX_BYTES + 1
    try:
        found = {file.resolve(): file for file in islice(_expand(paths), MAX_FILES + 1)}
        if len(found) > MAX_FILES:
            raise InvalidRequest(f"A fleet may have at most {MAX_FILES} files")
        for path in found.values():
            with open(sys.stdin.fileno() if str(path) == "-" else path, "rb", closefd=str(path) != "-") as file:
                files.append(File(path.as_posix(), file.read(room)))
            room -= len(files[-1].content)
    except OSError as error:
        raise InvalidRequest(f"Cannot read the fleet file {error.filename}: {error.strerror}") from None
    return files


def _expand(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.is_dir():
            yield path
        elif files := list(_files_under(path)):
            yield from files
        else:
            raise InvalidRequest(f"The folder {path} has no file that ends in {', '.join(_SUFFIXES)}")


def _files_under(folder: Path) -> Iterator[Path]:
    """Not with a glob, which passes over a folder that it cannot read. A prune would then remove its workers."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _files_under(path)
        elif path.suffix.lower() in _SUFFIXES:
            yield path
