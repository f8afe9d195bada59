"""Every kind of step. Importing a module of this package registers its kinds."""

from importlib import import_module
from pkgutil import iter_modules

from corral.domain.jobs import DEPLOYMENT, WORKER
from corral.jobs.workflow import Catalog
from corral.store import deployments, workers
from corral.workflows.definitions import WORKFLOWS
from corral.workflows.steps.base import STEP_KINDS

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

CATALOG = Catalog(WORKFLOWS, STEP_KINDS, subject_kinds={WORKER: workers.get, DEPLOYMENT: deployments.get})
