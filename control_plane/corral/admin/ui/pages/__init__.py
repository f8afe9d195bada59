"""One module per page, with its form handlers. Every `@page` and `@action` in this package becomes a route."""

from importlib import import_module
from pkgutil import iter_modules

from litestar.handlers import HTTPRouteHandler

_MODULES = [import_module(f"{__name__}.{found.name}") for found in iter_modules(__path__)]
ROUTES = [value for module in _MODULES for value in vars(module).values() if isinstance(value, HTTPRouteHandler)]
