"""Starting Kubernetes discovery from the settings."""

import re
from collections.abc import Coroutine
from importlib.util import find_spec
from itertools import permutations
from typing import Any

from corral.app.settings import Settings
from corral.controllers.discovery.pods import SELECTOR_FLAGS, Selection
from corral.domain.errors import StartupError
from corral.domain.specs import Role, check_api_key
from corral.fleet.service import Fleet

# Kubernetes' own rules for names and labels.
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_VALUE = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_KEY = rf"({_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_VALUE}"


async def discovery_loops(settings: Settings, fleet: Fleet, process_id: str) -> list[Coroutine[Any, Any, Any]]:
    selection = read_selection(settings)
    if selection is None or "jobs" not in settings.parts:
        return []
    if find_spec("kubernetes_asyncio") is None:
        raise StartupError("--service-discovery needs Corral's `kubernetes` extra: pip install '.[kubernetes]'")
    from corral.controllers.discovery.cluster import USER
    from corral.controllers.discovery.controller import Discoverer
    from corral.drivers.cluster import load_configuration

    # Missing credentials stop start-up. An unreachable cluster does not, since the known workers still serve.
    await load_configuration(USER)
    return [Discoverer(fleet, selection, process_id).run()]


def read_selection(settings: Settings) -> Selection | None:
    """None if discovery is off."""
    given: dict[Role, tuple[str, ...]] = {
        "regular": settings.selector,
        "encode": settings.encode_selector,
        "prefill": settings.prefill_selector,
        "decode": settings.decode_selector,
    }
    selectors = {role: _labels(SELECTOR_FLAGS[role], words) for role, words in given.items() if words}
    namespace, port = settings.service_discovery_namespace, settings.service_discovery_port
    naming = settings.model_id_from
    if not (settings.service_discovery or settings.discovery_provider):
        is_given = {SELECTOR_FLAGS[role]: True for role in selectors} | {
            "--service-discovery-namespace": namespace is not None,
            "--service-discovery-port": port != Settings.service_discovery_port,
            "--service-discovery-api-key": settings.service_discovery_api_key is not None,
            "--model-id-from": naming is not None,
        }
        if idle := next(filter(is_given.get, is_given), None):
            raise StartupError(f"{idle} does nothing without --service-discovery; add that, or leave it out")
        return None
    if not selectors:
        raise StartupError("--service-discovery needs --selector KEY=VALUE, or a selector for each role")
    for wide, narrow in permutations(selectors, 2):
        if selectors[wide].items() <= selectors[narrow].items():
            overlap = f"{SELECTOR_FLAGS[wide]} matches every pod that {SELECTOR_FLAGS[narrow]} does"
            raise StartupError(f"{overlap}; add a label that tells them apart")
    if namespace is not None and not re.fullmatch(_DNS_LABEL, namespace):
        raise StartupError(f"--service-discovery-namespace is {namespace!r}; name one namespace, or leave it out")
    if naming is not None and not re.fullmatch(rf"namespace|(label|annotation):{_KEY}", naming, re.ASCII):
        raise StartupError(f"--model-id-from is {naming!r}; give namespace, label:KEY or annotation:KEY")
    check_api_key(settings.service_discovery_api_key, "--service-discovery-api-key")
    return Selection(selectors, namespace, port, naming, settings.service_discovery_api_key)


def _labels(flag: str, words: tuple[str, ...]) -> dict[str, str]:
    pairs = " ".join(words).replace(",", " ").split()
    # To Kubernetes an empty selector means every pod, and it is usually a variable that was not set.
    if not pairs or not all(word.strip() for word in words):
        raise StartupError(f"{flag} is empty; give the pods' labels, as in {flag} app=my-model")
    labels: dict[str, str] = {}
    for pair in pairs:
        if not re.fullmatch(rf"{_KEY}={_VALUE}", pair, re.ASCII):
            raise StartupError(f"{flag} has {pair!r}; give Kubernetes labels as KEY=VALUE, as in app=my-model")
        key, _, value = pair.partition("=")
        if labels.setdefault(key, value) != value:
            raise StartupError(f"{flag} gives {key} two values, which no pod can have; keep one")
    return labels
