"""The workers that `corral up` is asked for, and each one's share of this machine."""

import os
import re
from collections import Counter
from dataclasses import dataclass

from corral.domain.deployment_specs import DeploymentSpec, Roles, RoleSpec
from corral.domain.specs import Role

MAX_WORKERS = 64
_ROLES: dict[str, Role] = {"e": "encode", "p": "prefill", "d": "decode"}


def parse_topology(text: str) -> tuple[Role, ...]:
    """Each worker's role, from `2` or `2e1p1d`. Raises `ValueError`."""
    counts: dict[Role, int]
    parts = re.findall(r"([0-9]+)([epd])", text.lower())
    if text.isdecimal():
        counts = {"regular": int(text)}
    elif parts and "".join(map("".join, parts)) == text.lower() and len({letter for _, letter in parts}) == len(parts):
        counts = dict.fromkeys(_ROLES.values(), 0) | {_ROLES[letter]: int(count) for count, letter in parts}
        if missing := [role for role, count in counts.items() if not count and role != "encode"]:
            raise ValueError(f"{text!r} has no {' and no '.join(missing)} worker, so it could serve nothing")
    else:
        raise ValueError(f"{text!r} is neither a number of workers nor a count for each role, such as 1p1d or 2e1p1d")
    if not 1 <= sum(counts.values()) <= MAX_WORKERS:
        raise ValueError(f"{text!r} is not from 1 to {MAX_WORKERS} workers")
    return tuple(role for role, count in counts.items() for _ in range(count))


@dataclass(frozen=True)
class LocalPlan:
    model: str
    roles: tuple[Role, ...]
    devices: tuple[str, ...]
    cache_mb: int | None
    message_mb: int

    @property
    def count(self) -> int:
        return len(self.roles)

    @property
    def spec(self) -> DeploymentSpec:
        counts = Counter(self.roles)
        if "regular" in counts:
            return DeploymentSpec("corral", model=self.model, replicas=self.count)
        return DeploymentSpec(
            "corral", model=self.model, roles=Roles(**{role: RoleSpec(n) for role, n in counts.items()})
        )

    def name(self, index: int) -> str:
        role = self.roles[index]
        return f"{'worker' if role == 'regular' else role} {self.roles[: index + 1].count(role)}"

    def arguments(self, index: int) -> list[str]:
        """One worker's share of the cores, the devices, and each device's cache memory."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        assigned = [self.devices[i % len(self.devices)] for i in range(self.count)]
        role = self.roles[index]
        options = {
            "--model": self.model,
            "--role": role,
            "--host": "127.0.0.1",
            "--port": 0,
            "--grpc-max-message-mb": self.message_mb,
            "--device": assigned[index],
            "--threads": max(cores // self.count, 1),
        }
        if role in ("encode", "prefill"):
            options["--bootstrap-port"] = 0  # the router learns which one it got
        if role != "encode":  # which has no KV cache
            caches = [device for device, other in zip(assigned, self.roles, strict=True) if other != "encode"]
            sharing = caches.count(assigned[index])
            options |= (
                {"--cache-mb": max(self.cache_mb // sharing, 1)} if self.cache_mb else {"--memory-share": 1 / sharing}
            )
        return [f"{flag}={value}" for flag, value in options.items()]
