"""Which checks a worker gets, and how long it may be silent, by its models' settings and the flags."""

from dataclasses import dataclass
from typing import NamedTuple

from corral.domain.checks import DEFAULT_TIMEOUT_SECS, GENERATES, Check
from corral.domain.snapshot import Snapshot
from corral.domain.specs import ModelSettings
from corral.domain.workers import Worker


class ModelCheck(NamedTuple):
    model: str
    check: Check

    @property
    def key(self) -> tuple[str, str]:
        return self.model, self.check.name


@dataclass(frozen=True)
class CheckPolicy:
    has_builtin_check: bool = True
    first_token_timeout_secs: float | None = None

    def first_token_timeout(self, settings: ModelSettings) -> float | None:
        return settings.first_token_timeout_secs or self.first_token_timeout_secs

    def silence_limit(self, settings: ModelSettings) -> float:
        return self.first_token_timeout(settings) or DEFAULT_TIMEOUT_SECS

    def has_checks(self, settings: ModelSettings) -> bool:
        return self.has_builtin_check if settings.checks is None else bool(settings.checks)

    def checks_of(self, worker: Worker, snapshot: Snapshot) -> list[ModelCheck]:
        """The built-in check goes to one model only, since an engine may list hundreds, and load each on demand."""
        settings = {model.id: snapshot.settings_of(model.id) for model in worker.models}
        declared = [ModelCheck(name, check) for name, one in settings.items() for check in one.checks or ()]
        unset = [name for name, one in settings.items() if one.checks is None and self.has_builtin_check]
        return declared + [ModelCheck(name, GENERATES) for name in unset[:1]]

    def hang_check(self, worker: Worker, snapshot: Snapshot) -> ModelCheck | None:
        """The built-in check also tells whether a worker has hung, for a model that declares checks of its own."""
        checked = (model.id for model in worker.models if self.has_checks(snapshot.settings_of(model.id)))
        return next((ModelCheck(name, GENERATES) for name in checked), None)
