"""What steps are given, and the decorators that make a function a step kind of the same name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any

from corral.checks.checker import Checker
from corral.domain.deployments import Deployment
from corral.domain.policies import PolicyName
from corral.domain.specs import Role
from corral.domain.workers import Worker
from corral.engines.http import HttpPool
from corral.fleet.feed import SnapshotFeed
from corral.hooks.programs import Programs
from corral.jobs.workflow import Action, Context, Effect, Outcome
from corral.store.database import Database, Transaction


@dataclass(frozen=True)
class Services:
    http: HttpPool
    startup_timeout_secs: float
    startup_check_interval_secs: float
    probe_timeout_secs: float
    drain_timeout_secs: float
    default_policies: Mapping[Role, PolicyName]
    #: For reading. A step writes only through its effect.
    database: Database
    #: Loading on top of its snapshot reads only the rows that have changed since.
    feed: SnapshotFeed
    checker: Checker
    programs: Programs


WorkerContext = Context[Services, Worker]
DeploymentContext = Context[Services, Deployment]
FleetContext = Context[Services, None]

STEP_KINDS: dict[str, Action[Services]] = {}


def step(action: Action[Services]) -> Action[Services]:
    assert action.__name__ not in STEP_KINDS, f"two step kinds are named {action.__name__}"
    STEP_KINDS[action.__name__] = action
    return action


def sql_step(work: Callable[[Transaction, Context[Services, Any]], Outcome]) -> Action[Services]:
    """For a step that does no other I/O. The whole function is its effect."""

    @wraps(work)
    async def action(context: Context[Services, Any]) -> Effect:
        return lambda tx: work(tx, context)

    return step(action)
