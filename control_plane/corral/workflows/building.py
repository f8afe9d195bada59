"""Turning declared steps into the definition that a job runs, and finding what is wrong with them."""

from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import msgspec
from msgspec.structs import replace

from corral.domain.declarations import LIFECYCLE_ACTIONS, DeclaredStep, DeclaredWorkflow, as_tuple
from corral.domain.decoding import InvalidValue, suggestion
from corral.domain.jobs import Definition, Step
from corral.workflows.definitions import CHECKS_TIMEOUT_SECS, REGISTER, REMOVE, RESUME, WORKER_WORKFLOWS, WORKFLOWS

_DEFAULT_RETRIES = {"http": 3}
_HOOK_TIMEOUT_SECS = {"http": 30.0, "exec": 600.0}
# A hook's step keeps its own time, so that it can end the hook and say what came.
_HOOK_MARGIN_SECS = 10.0
_SQL_TIMEOUT_SECS = 30.0
_SECOND_VERIFY = "verify_again"
_NEED_A_WORKER = ("check", "watch", *LIFECYCLE_ACTIONS)


def build(name: str, *declarations: DeclaredWorkflow) -> Definition:
    """The steps form one chain. A later declaration's step replaces an earlier one's of the same name."""
    builtin = WORKFLOWS[name].definition if name in WORKFLOWS else Definition()
    if not any(declared.steps or declared.on_failure for declared in declarations):
        return builtin
    steps, handlers = list(builtin.steps), list[Step]()
    for declared in declarations:
        declared = _with_gates_placed(name, declared)
        names = {step.name for _, step in declared.all_steps()}
        steps = _merge([step for step in steps if step.name not in names], declared.steps, declared)
        handlers = _merge([step for step in handlers if step.name not in names], declared.on_failure, declared)
    removes = name == REMOVE.name or any(step.kind == "remove" for step in (*steps, *handlers))
    description = builtin.description or declarations[-1].description
    return Definition(description, _chained(_verified_after_waits(steps)), _chained(handlers), outlives_subject=removes)


def declared_step(step: Step) -> DeclaredStep | None:
    return msgspec.convert(step.params["declared"], DeclaredStep) if "declared" in step.params else None


def timeout_of(step: DeclaredStep) -> float:
    """As declared, or its action's default. 0 if it has none."""
    return step.timeout_secs or _HOOK_TIMEOUT_SECS.get(step.action, 0)


def problems(name: str, declared: DeclaredWorkflow) -> Iterator[InvalidValue]:
    if name in WORKFLOWS.keys() - WORKER_WORKFLOWS.keys():
        yield InvalidValue("", f"the built-in workflow {name} takes no steps. These do: {', '.join(WORKER_WORKFLOWS)}")
        return
    builtin = [step.name for step in WORKFLOWS[name].steps] if name in WORKFLOWS else []
    if not (builtin or declared.steps):
        yield InvalidValue("steps", "a workflow needs at least one step")
    if builtin and (unset := [key for key, value in declared.params.items() if value is None]):
        yield InvalidValue(f"params.{unset[0]}", f"it needs a value, since no run of {name} can give one")
    declared = _with_gates_placed(name, declared)
    found = list(_step_problems(name, declared, builtin))
    for section, earlier in (("steps", builtin), ("on_failure", [])):
        found += _order_problems(section, earlier, getattr(declared, section))
    yield from found or _misplaced_steps(name, declared)


def _step_problems(name: str, declared: DeclaredWorkflow, builtin: Sequence[str]) -> Iterator[InvalidValue]:
    seen = {*builtin, _SECOND_VERIFY}
    for path, step in declared.all_steps():
        if step.name in seen:
            yield InvalidValue(f"{path}.name", f"{name} already has a step named {step.name!r}")
        seen.add(step.name)
        if builtin and step.action in LIFECYCLE_ACTIONS:
            message = f"a {step.action} step would cancel the {name} job that runs it; use a workflow of your own"
            yield InvalidValue(f"{path}.{step.action}", message)


def _order_problems(section: str, earlier: Sequence[str], steps: Sequence[DeclaredStep]) -> Iterator[InvalidValue]:
    names = [*earlier, *(step.name for step in steps)]
    unknown = [
        InvalidValue(f"{section}[{index}].{field}", f"there is no step {other!r}. {suggestion(other, names)}")
        for index, step in enumerate(steps)
        for field in ("before", "after")
        for other in as_tuple(getattr(step, field))
        if other not in names
    ]
    yield from unknown
    if unknown or len(set(names)) < len(names):
        return
    try:
        TopologicalSorter(_predecessors(earlier, steps)).prepare()
    except CycleError as error:
        cycle = error.args[1]
        index, step = next((n, s) for n, s in enumerate(steps) if s.name in cycle and (s.before or s.after))
        path = f"{section}[{index}].{'after' if step.after else 'before'}"
        yield InvalidValue(path, f"the steps form a cycle: {' > '.join(cycle)}")


def _misplaced_steps(name: str, declared: DeclaredWorkflow) -> Iterator[InvalidValue]:
    paths, is_removed = {step.name: path for path, step in declared.all_steps()}, False
    steps = build(name, declared).steps
    for index, step in enumerate(steps):
        own, later = declared_step(step), {one.kind for one in steps[index:]}
        if own and is_removed and step.kind in _NEED_A_WORKER:
            yield InvalidValue(f"{paths[step.name]}.{step.kind}", "the worker has been removed by then")
        elif own and name in (REGISTER.name, RESUME.name):
            needed = {"watch": "activate", "check": "load_tokenizer"}.get(step.kind)
            if needed in later:
                yield InvalidValue(f"{paths[step.name]}.{step.kind}", f"it can only run after {needed}")
            elif own.when and own.when.model and "probe_model_info" in later:
                yield InvalidValue(
                    f"{paths[step.name]}.when.model", "a worker's models are unknown before probe_model_info"
                )
        is_removed |= step.kind in ("remove", "delete_worker") and not (own and own.when)


def _with_gates_placed(name: str, declared: DeclaredWorkflow) -> DeclaredWorkflow:
    """An approval that gives no place goes before the last built-in step. After that it would decide nothing."""
    last = WORKFLOWS[name].steps[-1].name if name in WORKFLOWS else None
    if last not in ("activate", "delete_worker"):
        return declared
    steps = (
        replace(s, before=last) if s.action == "approval" and not (s.before or s.after) else s for s in declared.steps
    )
    return replace(declared, steps=tuple(steps))


def _verified_after_waits(steps: list[Step]) -> list[Step]:
    """An approval may take days, and `ready` must mean that the worker can generate now."""
    kinds = [step.kind for step in steps]
    if "verify" not in kinds:
        return steps
    verify, activate = kinds.index("verify"), kinds.index("activate")
    again = [replace(steps[verify], name=_SECOND_VERIFY)] if {"approval", "wait"} & {*kinds[verify:activate]} else []
    return [*steps[:activate], *again, *steps[activate:]]


def _predecessors(earlier: Sequence[str], steps: Sequence[DeclaredStep]) -> dict[str, list[str]]:
    graph: dict[str, list[str]] = {name: [] for name in (*earlier, *(step.name for step in steps))}
    for first, second in pairwise([*earlier, *(step.name for step in steps if not (step.before or step.after))]):
        graph[second].append(first)
    for step in steps:
        graph[step.name] += as_tuple(step.after)
        for other in as_tuple(step.before):
            graph[other].append(step.name)
    return graph


def _merge(earlier: Sequence[Step], added: Sequence[DeclaredStep], declared: DeclaredWorkflow) -> list[Step]:
    """In the order written, as far as `before` and `after` allow. An added step stands beside the one it names."""
    by_name = {step.name: step for step in earlier} | {step.name: _to_step(step, declared) for step in added}
    graph, placed = _predecessors([step.name for step in earlier], added), dict[str, Step]()
    followers = [step for step in added if step.after and not step.before] if earlier else []

    def place(name: str) -> None:
        if name in placed:
            return
        for other in graph[name]:
            place(other)
        placed[name] = by_name[name]
        for follower in followers:
            if name in as_tuple(follower.after) and placed.keys() >= {*as_tuple(follower.after)}:
                place(follower.name)

    for name in graph:
        place(name)
    return list(placed.values())


def _to_step(step: DeclaredStep, declared: DeclaredWorkflow) -> Step:
    attempt_secs = {"check": step.timeout_secs or CHECKS_TIMEOUT_SECS, "watch": CHECKS_TIMEOUT_SECS}
    if step.action in _HOOK_TIMEOUT_SECS:
        attempt_secs[step.action] = timeout_of(step) + _HOOK_MARGIN_SECS
    return Step(
        step.name,
        kind=step.action,
        params={"declared": msgspec.to_builtins(step)} | ({"defaults": declared.params} if declared.params else {}),
        retries=_DEFAULT_RETRIES.get(step.action, 0) if step.retries is None else step.retries,
        retry_delay_secs=step.retry_delay_secs,
        timeout_secs=attempt_secs.get(step.action, _SQL_TIMEOUT_SECS),
        on_failure=step.on_failure,
    )


def _chained(steps: Sequence[Step]) -> tuple[Step, ...]:
    return tuple(replace(step, after=(steps[index - 1].name,) if index else ()) for index, step in enumerate(steps))
