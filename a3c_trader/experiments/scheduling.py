"""Scheduling of runs on local processes or on a cluster."""

import logging
from collections.abc import Callable, Mapping

from a3c_trader.commands.context import RunContext
from a3c_trader.experiments.cluster import ClusterExecutor
from a3c_trader.experiments.executors import Executor, Failure, JobFunction, LocalExecutor
from a3c_trader.experiments.holdout_registry import register_holdout_tests
from a3c_trader.processes import StopEvent
from a3c_trader.report.run_directory import RunDirectory
from a3c_trader.settings import Settings
from a3c_trader.utils import UserError, get_cpu_count

log = logging.getLogger("a3c_trader")


def create_executor(
    settings: Settings, job_function: JobFunction, stop_event: StopEvent, run_count: int
) -> tuple[Executor, int | None]:
    """Return an executor for `run_count` runs, and the worker count per run (None: the default)."""
    worker_count = settings.budget.workers
    if address := settings.experiment.cluster:
        worker_count = worker_count or 1
        return ClusterExecutor(job_function, address, worker_count, stop_event), worker_count
    core_count = get_cpu_count()
    job_count = min(settings.experiment.jobs or 1, core_count, run_count)
    if job_count > 1:
        worker_count = min(worker_count or core_count, core_count // job_count)
    return LocalExecutor(job_function, job_count, stop_event), worker_count


def run_jobs(
    context_loaders: Mapping[RunDirectory, Callable[[], RunContext]],
    executor: Executor,
    stop_event: StopEvent,
    total_count: int,
    deferred_count: int = 0,
) -> dict[RunDirectory, Failure]:
    """Execute the runs in `context_loaders`, and return the failures by run.

    A context is loaded only when `executor` has capacity. For the progress messages, `total_count`
    also includes the runs that have finished and the `deferred_count` runs of later calls.
    """
    pending_runs = list(context_loaders)
    completed_count = total_count - deferred_count - len(context_loaders)
    running_count = 0
    failures = {}
    with stop_event.enable_graceful_stop():
        while running_count or (pending_runs and not stop_event.is_set()):
            failure: Failure | None
            if (
                pending_runs
                and not stop_event.is_set()
                and (not running_count or executor.has_capacity())
            ):
                run = pending_runs.pop(0)
                try:
                    # With no running job to checkpoint, a signal may interrupt a slow download.
                    with stop_event.enable_graceful_stop(running_count > 0):
                        context = context_loaders[run]()
                except UserError as error:
                    failure = Failure(str(error), 2)
                else:
                    if not stop_event.is_set():
                        executor.submit(context, run)
                        running_count += 1
                    continue
            else:
                run, failure = executor.collect_result()
                running_count -= 1
            if failure and stop_event.is_set():
                if run.model_directory.exists():
                    log.info(f"A checkpoint is in {run.model_directory}.")
                continue
            completed_count += 1
            if failure:
                failures[run] = failure
            else:
                register_holdout_tests(run)
            outcome = f"failed: {failure.message}" if failure else "finished."
            log.info(f"[{completed_count}/{total_count}] {run.log_directory.name} {outcome}")
    stop_event.raise_if_set()
    return failures
