"""What an apply may do with a worker or a setting that came from another source."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from corral.domain import sources
from corral.domain.errors import InvalidRequest
from corral.fleetfile.diff import FieldChange

SettingKind = Literal["model", "route", "workflow", "notification", "deployment"]


def setting_name(kind: SettingKind, name: str) -> str:
    """Stored diffs have these names, and a rollback compares them, so the form must not change."""
    return f"{kind} {name}"


@dataclass(frozen=True)
class Options:
    source: str
    #: None for a plan, which reads no secret and takes each to be unchanged.
    variables: Mapping[str, str] | None
    prune: bool = False
    #: Take over what is listed, whatever its source.
    adopt: bool = False
    #: Never pruned: workers by the identity of their address, and settings by `setting_name`.
    spared: Collection[str] = ()
    #: Succeed only once the listed workers serve.
    wait: bool = False

    def may_adopt(self, source: str) -> bool:
        return sources.is_file(self.source) and source != self.source and source not in sources.TRANSIENT_SOURCES

    def claim(self, name: str, source: str, *, is_changed: bool) -> dict[str, FieldChange]:
        """The change of its owner, if it is adopted. Raises if two owners' files would otherwise fight over it."""
        if not self.may_adopt(source):
            return {}
        if self.adopt:
            return {"owner": FieldChange(sources.describe(source), sources.describe(self.source))}
        # With no owner, an export of every team's part must still apply back.
        if self.rivals(source) and (is_changed or (sources.owner_of(source) and sources.owner_of(self.source))):
            raise InvalidRequest(f"{name} belongs to {sources.whose(source)}. To take it over, apply with --adopt")
        return {}

    def rivals(self, source: str) -> bool:
        """Whether that source is another owner's files, which this apply must leave alone."""
        return self.may_adopt(source) and sources.is_file(source) and not self.adopt

    def prunes(self, name: str, source: str, unlisted: list[str]) -> bool:
        """For a setting that is not listed. One that only lacks `prune` is added to `unlisted`."""
        if source != self.source:
            return False
        if not self.prune or name in self.spared:
            unlisted.append(name)
        return self.prune and name not in self.spared
