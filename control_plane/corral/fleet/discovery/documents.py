"""The parts of the Kubernetes API's answers that discovery reads."""

from msgspec import Struct, field


class Metadata(Struct, rename="camel"):
    uid: str = ""
    name: str = ""
    namespace: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    next_page: str | None = field(default=None, name="continue")


class Condition(Struct):
    type: str
    status: str


class PodStatus(Struct):
    phase: str = ""
    ip: str = field(default="", name="podIP")
    conditions: list[Condition] = []


class PodDocument(Struct):
    metadata: Metadata
    status: PodStatus = field(default_factory=PodStatus)


class PodList(Struct):
    metadata: Metadata
    items: list[PodDocument]


class Refusal(Struct):
    code: int
    message: str = ""
