"""Finding the policies and the engine adapters, so that a new one needs no entry in a table."""

import inspect
import pkgutil
from collections.abc import Sequence
from importlib import import_module
from typing import Any


def find_named_classes(package: str, base: type, names: Sequence[str]) -> dict[str, Any]:
    """The subclasses of `base` in a package's modules that set a `name`, in the order of `names`."""
    modules = [
        import_module(f"{package}.{found.name}") for found in pkgutil.iter_modules(import_module(package).__path__)
    ]
    classes = [one for module in modules for _, one in inspect.getmembers(module, inspect.isclass)]
    by_name = {vars(one)["name"]: one for one in classes if "name" in vars(one) and issubclass(one, base)}
    if unlisted := by_name.keys() - names:
        raise ValueError(f"{package} has a class named {unlisted.pop()!r}, which is not one of {', '.join(names)}")
    return {name: by_name[name] for name in names if name in by_name}
