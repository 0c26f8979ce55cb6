"""The choice between one run, a batch of runs, a comparison and an account."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from a3c_trader.commands.context import load_run_context
from a3c_trader.commands.modes import execute_run
from a3c_trader.data.codes_file import merge_codes_file
from a3c_trader.data.providers.connections import share_connections
from a3c_trader.experiments.holdout_registry import register_holdout_tests
from a3c_trader.experiments.plan import validate_plan
from a3c_trader.processes import StopEvent
from a3c_trader.report.run_directory import RunDirectory, create_run_directory
from a3c_trader.settings import Settings
from a3c_trader.settings.resolve import warn_unused_flags

log = logging.getLogger("a3c_trader")


@share_connections()
def dispatch_command(
    settings: Settings, stop: StopEvent, explicit_flags: Collection[str] = ()
) -> int:
    """Run the command, and return its exit status. Unused `explicit_flags` get a warning."""
    settings = merge_codes_file(settings)
    if settings.run.mode == "trade":
        from a3c_trader.commands.trade import run_trade_session

        run_trade_session(settings, explicit_flags)
        return 0
    if settings.run.mode == "paper":
        from a3c_trader.brokers.order_journal import validate_not_at_broker
        from a3c_trader.commands.paper import run_paper_session

        validate_not_at_broker(Path(settings.run.home, "logs", settings.run.name or ""))
        run_paper_session(settings, explicit_flags)
        return 0
    if settings.run.mode != "compare":
        validate_plan(settings)
        if settings.is_batch:
            from a3c_trader.experiments.batch import run_batch

            return run_batch(settings, execute_run, stop, explicit_flags)
    if settings.run.mode == "search":
        from a3c_trader.experiments.batch import lock_batch, open_batch

        run, settings = open_batch(settings)
        if run.is_finished:
            log.info(f"That search has finished. Its files are in {run.log_directory}")
            return 0
        recording = lock_batch(run)
    else:
        run = create_run_directory(settings.run.home, settings.run.name)
        recording = run.capture_log()
    with recording:
        run_in_process(settings, replace(run, stop_event=stop), explicit_flags)
        log.info(f"Files are in {run.log_directory}")
    return 0


def run_in_process(settings: Settings, run: RunDirectory, explicit_flags: Collection[str]) -> None:
    if settings.run.mode == "compare":
        from a3c_trader.experiments.compare import compare_runs

        warn_unused_flags(settings, explicit_flags)
        return compare_runs(settings, run)
    context = load_run_context(settings)
    context.check_flags(explicit_flags)
    execute_run(context, run)
    register_holdout_tests(run)
