"""The state of a rotation of the secret key."""

from litestar import Router, get
from litestar.di import NamedDependency

from corral.fleet import key_rotation
from corral.fleet.key_rotation import SecretKeyStatus
from corral.fleet.service import Fleet


@get("/secret-key", operation_id="get_secret_key_status")
async def get_status(fleet: NamedDependency[Fleet]) -> SecretKeyStatus:
    """Each process's secret keys, by fingerprint, and what still needs the fallback key."""
    return await fleet.database.read(key_rotation.status)


routes = Router("/", tags=["keys"], route_handlers=[get_status])
