"""Starting Kubernetes discovery from the settings."""

from collections.abc import Coroutine
from typing import Any

from corral.app.settings import Settings
from corral.fleet.service import Fleet


async def discovery_loops(settings: Settings, fleet: Fleet, process_id: str) -> list[Coroutine[Any, Any, Any]]:
    return []
