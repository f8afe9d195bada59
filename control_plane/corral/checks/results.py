"""How one check went on one worker."""

from dataclasses import dataclass
from typing import Literal

from corral.checks.answers import Answer
from corral.checks.requests import prompt_of
from corral.domain.check_policy import ModelCheck
from corral.domain.checks import CheckFailure, FailureCode
from corral.domain.words import quote
from corral.domain.workers import Worker

#: `busy` says nothing about the worker yet. `skipped` and `no_partners` mean that the check cannot be run on it.
Outcome = Literal["passed", "failed", "busy", "skipped", "no_partners"]
_MAX_SHOWN = 1000
_MAX_SHOWN_IN_REASON = 200


@dataclass(frozen=True)
class Result:
    asked: ModelCheck
    outcome: Outcome
    note: str = ""
    answer: Answer | None = None
    failure: CheckFailure | None = None
    #: The worker that a failed request named, which may be a partner.
    failed_worker_id: str | None = None
    is_key_refused: bool = False
    #: A refused request means that the check does not apply, unless other workers of the model take it.
    failure_if_peers_pass: CheckFailure | None = None
    #: It has answered a check that compares, and no peer has.
    lacks_peers: bool = False

    @property
    def code(self) -> FailureCode | None:
        return self.failure.code if self.failure else None


def failure_of(
    asked: ModelCheck, worker: Worker, code: FailureCode, problem: str, got: str, expected: str | None = None
) -> CheckFailure:
    """`problem` and `got` may hold an engine's words."""
    check, secrets = asked.check, [worker.api_key or ""]
    expected = expected or (f"a match for {check.expect}" if check.expect is not None else "an answer")
    return CheckFailure(
        asked.model,
        check.name,
        code,
        f"the check {check.name!r} of {asked.model} failed: {quote(problem, secrets, 2 * _MAX_SHOWN_IN_REASON)}",
        *(quote(text, secrets, _MAX_SHOWN) for text in (prompt_of(check), expected, got)),
    )


def excerpt(answer: Answer, worker: Worker) -> str:
    return repr(quote(str(answer), [worker.api_key or ""], _MAX_SHOWN_IN_REASON))
