"""Traffic through two routers, while workers come and go and every part is made to fail."""

from .faults import FAULTS
from .run import Chaos

__all__ = ["FAULTS", "Chaos"]
