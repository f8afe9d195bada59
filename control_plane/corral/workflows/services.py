"""What steps may use besides SQL."""

from collections.abc import Mapping
from dataclasses import dataclass

from corral.domain.policies import PolicyName
from corral.domain.specs import Role
from corral.engines.http import HttpPool
from corral.jobs.workflow import Context


@dataclass(frozen=True)
class Services:
    http: HttpPool
    startup_timeout_secs: float
    startup_check_interval_secs: float
    probe_timeout_secs: float
    drain_timeout_secs: float
    default_policies: Mapping[Role, PolicyName]


StepContext = Context[Services]
