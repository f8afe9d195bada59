"""Which pods are workers, and of which role."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from corral.domain.specs import Role

SELECTOR_FLAGS: dict[Role, str] = {
    "regular": "--selector",
    "encode": "--encode-selector",
    "prefill": "--prefill-selector",
    "decode": "--decode-selector",
}


@dataclass(frozen=True)
class Selection:
    #: The labels that a role's pods have. There is at least one role, and each has at least one label.
    selectors: Mapping[Role, Mapping[str, str]]
    #: None for all.
    namespace: str | None
    default_port: int
    #: `namespace`, `label:KEY` or `annotation:KEY`.
    model_id_from: str | None
    api_key: str | None = field(default=None, repr=False)

    def roles_of(self, labels: Mapping[str, str]) -> list[Role]:
        return [role for role, wanted in self.selectors.items() if wanted.items() <= labels.items()]

    @property
    def label_selector(self) -> str:
        """One query that every role's pods meet. With one watch for all, a pod never vanishes as it changes roles."""
        selectors = self.selectors.values()
        shared = set.intersection(*map(set, selectors))
        return ",".join(f"{key} in ({','.join(sorted({s[key] for s in selectors}))})" for key in sorted(shared))

    @property
    def place(self) -> str:
        return f"the namespace {self.namespace}" if self.namespace else "all namespaces"

    def as_flags(self) -> str:
        return " ".join(
            " ".join([SELECTOR_FLAGS[role], *(f"{key}={value}" for key, value in labels.items())])
            for role, labels in self.selectors.items()
        )
