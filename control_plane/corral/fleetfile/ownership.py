"""What an apply may do with a worker or a setting that came from another source."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from corral.domain import sources
from corral.domain.errors import InvalidRequest
from corral.fleetfile.diff import FieldChange


@dataclass(frozen=True)
class Options:
    source: str
    #: None for a plan, which reads no secret and takes each to be unchanged.
    variables: Mapping[str, str] | None
    prune: bool = False
    #: Take over what is listed, whatever its source.
    adopt: bool = False
    #: Never pruned: workers by the identity of their address, and settings as `KIND NAME`.
    spared: Collection[str] = ()
    #: Succeed only once the listed workers serve.
    wait: bool = False

    def may_adopt(self, source: str) -> bool:
        return sources.is_file(self.source) and source != self.source and source not in sources.TRANSIENT_SOURCES

    def claim(self, name: str, source: str, *, is_contested: bool) -> dict[str, FieldChange]:
        """The change of its owner, if it is adopted. Raises if two owners' files would otherwise fight over it."""
        if not self.may_adopt(source):
            return {}
        if self.adopt:
            return {"owner": FieldChange(sources.describe(source), sources.describe(self.source))}
        if is_contested and sources.is_file(source):
            owner = sources.owner_of(source)
            whose = f"the owner {owner}" if owner else "a fleet file with no owner"
            raise InvalidRequest(f"{name} belongs to {whose}. To take it over, apply with --adopt")
        return {}

    def prunes(self, name: str, source: str, unlisted: list[str]) -> bool:
        """For a setting that is not listed. One that only lacks `prune` is added to `unlisted`."""
        if source != self.source:
            return False
        if not self.prune or name in self.spared:
            unlisted.append(name)
        return self.prune and name not in self.spared
