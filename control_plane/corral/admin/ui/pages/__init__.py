"""One module for each page, with what its forms do."""

from corral.admin.ui.pages import (
    adding,
    bulk,
    draining,
    events,
    fleet,
    jobs,
    keys,
    models,
    overview,
    playground,
    routers,
    signing_in,
    worker,
    workers,
)

_MODULES = (
    overview,
    workers,
    adding,
    bulk,
    worker,
    draining,
    jobs,
    models,
    fleet,
    playground,
    routers,
    events,
    keys,
    signing_in,
)
ROUTES = [route for module in _MODULES for route in module.ROUTES]
