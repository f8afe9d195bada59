"""What a replica's pod says of itself."""

import msgspec
from msgspec import Struct

from corral.drivers import presets
from corral.drivers.base import Instance
from corral.drivers.pod_manifests import BOOTSTRAP_PORT, CONTAINER, ENGINE, PORT

# The kubelet would try for ever, and someone must change the spec or the cluster.
_FATAL_WAITS = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError")


class _Metadata(Struct, rename="camel"):
    name: str
    namespace: str
    uid: str
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Explained(Struct, rename="camel"):
    reason: str = ""
    message: str = ""

    @property
    def words(self) -> str:
        return ": ".join(filter(None, (self.reason, self.message.strip())))


class _Condition(_Explained):
    type: str = ""
    status: str = ""


class _Exit(_Explained):
    exit_code: int = 0


class _ContainerState(Struct):
    waiting: _Explained | None = None
    terminated: _Exit | None = None


class _ContainerStatus(Struct):
    name: str
    state: _ContainerState = msgspec.field(default_factory=_ContainerState)


class _Status(_Explained):
    phase: str = ""
    ip: str = msgspec.field(default="", name="podIP")
    conditions: list[_Condition] = msgspec.field(default_factory=list)
    container_statuses: list[_ContainerStatus] = msgspec.field(default_factory=list)


class Pod(Struct):
    metadata: _Metadata
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def last_words(self) -> str | None:
        """The end of the engine's log, if it has failed. Reading this takes no right to logs."""
        ending = self._engine.terminated
        return ending.message if ending else None

    @property
    def instance(self) -> Instance:
        status, engine, annotations = self.status, self._engine, self.metadata.annotations
        if self.metadata.deletion_timestamp:
            return Instance("terminating", note="its pod was deleted")
        if ending := engine.terminated:
            return Instance(
                "exited", note=f"exited with status {ending.exit_code} ({ending.reason or 'no reason given'})"
            )
        if status.phase in ("Succeeded", "Failed"):
            return Instance("exited", note=f"has ended ({status.words or status.phase})")
        if engine.waiting and engine.waiting.reason in _FATAL_WAITS:
            return Instance("exited", note=f"cannot run ({engine.waiting.words})")
        if status.phase != "Running" or not status.ip or not annotations.get(PORT, "").isdecimal():
            unscheduled = (one for one in status.conditions if (one.type, one.status) == ("PodScheduled", "False"))
            cause = next(unscheduled, engine.waiting)
            return Instance("pending", note="its pod is pending" + (f" ({cause.words})" if cause else ""))
        url = presets.url_of(annotations.get(ENGINE, "command"), status.ip, int(annotations[PORT]))
        bootstrap_port = annotations.get(BOOTSTRAP_PORT, "")
        return Instance("running", url, int(bootstrap_port) if bootstrap_port.isdecimal() else None)

    @property
    def _engine(self) -> _ContainerState:
        return next((one.state for one in self.status.container_statuses if one.name == CONTAINER), _ContainerState())


class PodList(Struct):
    items: list[Pod]
