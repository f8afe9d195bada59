"""`corral worker`, of this version or of 0.1, whose model only sleeps. It prints what is measured inside it.

The first argument is what to measure: `nothing`, `scheduling` or `waits`. The others are the worker's flags.
"""

import sys
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from corral_worker.cli import main
from corral_worker.process import limit_threads

STEP_SECS = 0.03
_IS_RELEASE = find_spec("corral_worker.runner") is not None


def _find(now: str, in_release: str) -> Any:
    return import_module(f"corral_worker.{in_release if _IS_RELEASE else now}")


def _replace_model() -> None:
    import torch

    states = torch.randn(1024, 64)

    def sleep(model: Any, batch: Any, caches: Any) -> torch.Tensor:
        time.sleep(STEP_SECS)
        return states[: len(batch.logit_rows)]

    setattr(_find("models.llama", "models.llama").Llama, "final_states" if _IS_RELEASE else "hidden_states", sleep)


def _time_scheduling() -> None:
    scheduler = _find("engine.scheduler", "scheduler.scheduler").Scheduler
    spent = 0.0

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            nonlocal spent
            started = time.thread_time()
            result = function(*arguments)
            spent += time.thread_time() - started
            return result

        return call

    def commit_and_print(*arguments: Any) -> Any:
        nonlocal spent
        outputs = commit(*arguments)
        print(f"step of {len(outputs)}: {spent}")
        spent = 0.0
        return outputs

    runner, commit = _find("engine.runner", "runner.runner"), scheduler.commit
    runner.build_batch = timed(runner.build_batch)
    scheduler.schedule, scheduler.commit = timed(scheduler.schedule), commit_and_print


def _count_waits() -> None:
    from tests.worker.kernels.waits import Waits

    engine = _find("engine.engine", "scheduler.engine").Engine
    step = engine.step

    def counted(self: Any) -> Any:
        with Waits() as waits:
            outputs = step(self)
        print(f"step of {len(outputs)}: {len(waits.names)}")
        return outputs

    engine.step = counted


if __name__ == "__main__":
    limit_threads(1)
    _replace_model()
    {"nothing": lambda: None, "scheduling": _time_scheduling, "waits": _count_waits}[sys.argv[1]]()
    main(sys.argv[2:])
