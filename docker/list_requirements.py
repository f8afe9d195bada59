"""list_requirements.py PYPROJECT FOLDER: write corral.txt, and a requirements file for each extra that an image has."""

import sys
import tomllib
from pathlib import Path

# Not `dev`, so that a new test tool leaves the images' layers as they are.
EXTRAS = ("kubernetes", "otel", "worker")


def main(pyproject: Path, folder: Path) -> None:
    project = tomllib.loads(pyproject.read_text())["project"]
    lists = {"corral": project["dependencies"]} | {name: project["optional-dependencies"][name] for name in EXTRAS}
    folder.mkdir()
    for name, requirements in lists.items():
        (folder / f"{name}.txt").write_text("\n".join(requirements) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
