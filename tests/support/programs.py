"""Programs that some tests need, and that pip does not install."""

import os
import shutil

import pytest


def require_program(name, how_to_install, also_in=()):
    """Skip the test if the program is missing. CI installs them all, so there the test fails instead."""
    path = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *also_in]))
    if path is None:
        message = f"{name} is not on PATH: {how_to_install}"
        if os.environ.get("CI"):
            pytest.fail(message)
        pytest.skip(message)
    return path
