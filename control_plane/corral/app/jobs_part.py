"""Starting the part that runs jobs, probes and checks workers and sends notifications, and waking it."""

from functools import partial

from corral.app.data_dir import DataDir
from corral.app.process import RARELY_SECS, TICK_SECS, Process
from corral.app.router_part import start_direct_sender
from corral.app.settings import Settings
from corral.checks.checker import Checker
from corral.checks.progress import Progress
from corral.controllers.checks import CheckScheduler
from corral.controllers.discovery.reconciling import ProblemCounts
from corral.controllers.health import HealthSettings, Prober
from corral.controllers.notifications import Notifier
from corral.fleet.backlogs import Backlogs
from corral.fleet.deployment_metrics import DeploymentMetrics
from corral.fleet.feed import SnapshotFeed
from corral.hooks.programs import HooksDir, Programs
from corral.jobs import sweeper
from corral.jobs.dispatch import Dispatcher, LocalDispatcher
from corral.jobs.periodic import repeat
from corral.jobs.runner import Runner
from corral.store import jobs
from corral.store.database import Changes
from corral.store.stuck_drains import StuckDrains
from corral.workflows.steps import CATALOG
from corral.workflows.steps.base import Services


def start_jobs(process: Process, feed: SnapshotFeed, data_dir: DataDir) -> Dispatcher:
    settings, database = process.settings, process.database
    sender, progress = start_direct_sender(process), Progress(database, process.http)
    checker = Checker(sender, progress, settings.check_policy, lambda: feed.snapshot)
    services = Services(
        http=process.http,
        startup_timeout_secs=settings.worker_startup_timeout_secs,
        startup_check_interval_secs=settings.worker_startup_check_interval,
        probe_timeout_secs=settings.health_check_timeout_secs,
        drain_timeout_secs=settings.drain_timeout_secs,
        default_policies=settings.default_policies,
        database=database,
        feed=feed,
        checker=checker,
        programs=Programs(HooksDir(settings.hooks_dir), data_dir.hook_pids),
    )
    runner = Runner(database, CATALOG, services, process.id)
    problems, backlogs = ProblemCounts(database), Backlogs(database, runner.counts.add_workflows)
    stuck_drains, deployed = StuckDrains(database), DeploymentMetrics(database, feed)
    process.metrics.append(deployed.metrics)
    process.metrics.extend([runner.metrics, problems.metrics, checker.metrics, backlogs.metrics, stuck_drains.metrics])
    dispatcher = LocalDispatcher(settings.job_queue_concurrency)
    process.run_in_background(
        dispatcher.serve(runner.run),
        repeat(runner.renew_leases, jobs.LEASE_SECS / 4),
        repeat(partial(sweeper.dispatch_due, database, dispatcher), TICK_SECS),
        repeat(partial(sweeper.prune, database, settings.history_days * 86_400), RARELY_SECS),
        repeat(problems.refresh, TICK_SECS),
        Prober(database, feed, process.http, _health_settings(settings), process.id).run(),
        CheckScheduler(database, feed, checker, probes=not settings.disable_health_check, holder=process.id).run(),
        Notifier(database, process.id).run(),
        repeat(backlogs.refresh, TICK_SECS),
        repeat(stuck_drains.refresh, TICK_SECS),
        repeat(deployed.refresh, TICK_SECS),
    )
    return dispatcher


def connect_wake_ups(process: Process, feed: SnapshotFeed, own_runner: Dispatcher | None) -> None:
    link = None
    if process.settings.redis_url:
        from corral.jobs.redis_link import RedisLink  # only those who use Redis pay for loading it

        link = RedisLink(process.settings.redis_url, own_runner, feed.nudge)
        process.stack.push_async_callback(link.close)
        process.run_in_background(*link.loops())
    dispatcher = link or own_runner

    def announce(changes: Changes) -> None:
        if link and changes.revision is not None:
            link.announce_snapshot()
        if dispatcher:
            for job_id, delay_secs in changes.due_jobs.items():
                dispatcher.dispatch(job_id, delay_secs)

    process.database.on_commit(announce)


def _health_settings(settings: Settings) -> HealthSettings:
    return HealthSettings(
        timeout_secs=settings.health_check_timeout_secs,
        check_interval_secs=settings.health_check_interval_secs,
        success_threshold=settings.health_success_threshold,
        failure_threshold=settings.health_failure_threshold,
        disable_health_check=settings.disable_health_check,
        info_interval_secs=settings.model_info_interval_secs,
        probes_per_sec=settings.health_checks_per_sec,
    )
