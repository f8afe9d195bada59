"""The routing policies, by name."""

from corral.domain.plugins import find_named_classes
from corral.domain.policies import POLICY_NAMES
from corral.routing.policies.base import Policy

POLICIES: dict[str, type[Policy]] = find_named_classes(__name__, Policy, POLICY_NAMES)
