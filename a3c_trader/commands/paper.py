"""--mode paper: the account's directory, its lock and its stored settings."""

import contextlib
import json
import logging
import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from logging.handlers import MemoryHandler
from pathlib import Path

import pandas as pd
from filelock import FileLock

from a3c_trader.commands.context import RunContext, load_run_context
from a3c_trader.commands.model_status import log_fallback, report_model_age
from a3c_trader.data.company_names import get_company_names
from a3c_trader.evaluation.market_index import load_market_index, record_index
from a3c_trader.paper.evaluation import compute_paper_diagnostics, evaluate_paper_account
from a3c_trader.paper.integrity import validate_journal
from a3c_trader.paper.journal import JOURNAL_FILE, Journal, JournalEntry, ModelReference
from a3c_trader.paper.messages import log_pending_orders
from a3c_trader.paper.result import PaperResult
from a3c_trader.paper.session import PaperSession
from a3c_trader.paper.signals import SIGNALS_FILE, write_signals
from a3c_trader.paper.timing import validate_no_future_bars
from a3c_trader.paper.updates import build_next_entry, build_replacement_entry, validate_code_count
from a3c_trader.report.run_directory import LOCK_FILE, RunDirectory, open_log
from a3c_trader.report.summary import PaperStatus, RunSummary
from a3c_trader.serialization import JsonObject
from a3c_trader.settings import OPTIONS, Settings
from a3c_trader.settings.account import HoldingSettings
from a3c_trader.settings.data import SOURCE_SETTINGS
from a3c_trader.settings.resolve import export_values, parse_values
from a3c_trader.settings.run import ExperimentSettings
from a3c_trader.settings.scopes import PORTFOLIO
from a3c_trader.training.model import Model
from a3c_trader.utils import UserError, list_fallback_paths

log = logging.getLogger("a3c_trader")

# The settings that the journal does not store. The model's metadata has the fixed ones.
TRANSIENT_SETTINGS = {
    "mode",
    "load",
    "end_date",
    *HoldingSettings.get_options(),
    *ExperimentSettings.get_options(),
}
TRANSIENT_SETTINGS |= {name for name, option in OPTIONS.items() if option.is_fixed}
DERIVED_FILES = "summary.json ledger.csv orders.csv pl.png report.html"


def run_paper_session(settings: Settings, explicit_flags: Collection[str]) -> None:
    """Open or update the paper account --name. Unused `explicit_flags` get a warning."""
    if not settings.run.name:
        raise UserError("--mode paper requires --name, which identifies the account.")
    run = RunDirectory(Path(settings.run.home), settings.run.name)
    with lock_account(run), buffer_log(run) as flush_log:
        journal = Journal.from_directory(run.log_directory)
        validate_journal(journal, run)
        last_entry = journal.last_entry
        context, flags = load_paper_context(settings, run, last_entry)
        context.check_flags(explicit_flags)
        session, entry = update_journal(journal, run, context, flags, open_session)
        result = build_paper_result(journal, session, journal.entries[-1].model)
        log.info(f"\n{result}")
        log.info(f"Files are in {run.log_directory}")
        if entry or not has_current_files(run, journal):
            run.write_settings(context.settings)
            result.write_files(run)
            flush_log()
        run.validate_order_files()


def update_journal(
    journal: Journal,
    run: RunDirectory,
    context: RunContext,
    flags: JsonObject,
    open_session: Callable[..., PaperSession],
) -> tuple[PaperSession, JournalEntry | None]:
    """Append the new bars and orders to `journal`. The entry is None if nothing has changed."""
    last_entry = journal.last_entry
    validate_no_future_bars(context.price_data[0], context.settings.source.calendar)
    session = open_session(context, last_entry)
    if last_entry:
        validate_code_count(last_entry, session, flags)
        if entry := build_replacement_entry(journal, session, partial(open_session, context)):
            journal.append_entry(entry)
            session = open_session(context, entry)
    report_model_age(context.model, session.price_data)
    log_fallback(context.model, context.settings)
    model_reference = resolve_model_reference(context.model, journal)
    if entry := build_next_entry(journal, session, flags, model_reference):
        if not last_entry or model_reference != last_entry.model:
            context.model.save(run.log_directory / model_reference.directory, overwrite=True)
            log.info(f"The account uses {model_reference.name} until --load names another model.")
        journal.append_entry(entry)
    else:
        log_pending_orders(journal, session.clock, get_company_names(session.price_data))
    write_signals(journal, run.log_directory)
    return session, entry


@contextlib.contextmanager
def lock_account(run: RunDirectory) -> Iterator[None]:
    """Hold the file lock of `run`, blocking until a concurrent session releases it.

    If a UserError leaves only the lock file, remove the directory so that its name is reusable.
    """
    has_lock_file = (run.log_directory / LOCK_FILE).exists()
    has_records = any((run.log_directory / name).exists() for name in (JOURNAL_FILE, SIGNALS_FILE))
    if not has_records and (
        run.model_directory.exists()
        or run.is_finished
        or (not has_lock_file and any(run.log_directory.glob("*.*")))
    ):
        raise UserError(
            f"A run named {run.name} exists, and is no paper account. Choose another --name."
        )
    run.log_directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(run.log_directory / LOCK_FILE):
            yield
    except UserError:
        if {path.name for path in run.log_directory.iterdir()} <= {LOCK_FILE}:
            shutil.rmtree(run.log_directory, ignore_errors=True)
        raise


@contextlib.contextmanager
def buffer_log(run: RunDirectory) -> Iterator[Callable[[], None]]:
    """Buffer the log records, and yield a function that appends them to the run.log of `run`.

    An exception also flushes them, because a scheduled session is unattended. A session that
    changes nothing does not flush.
    """
    memory_handler = MemoryHandler(10**6, logging.CRITICAL + 1, flushOnClose=False)

    def flush_log() -> None:
        with (
            contextlib.suppress(OSError),
            contextlib.closing(open_log(run.log_directory / "run.log")) as file_handler,
        ):
            memory_handler.setTarget(file_handler)
            memory_handler.flush()

    log.addHandler(memory_handler)
    try:
        yield flush_log
    except Exception as error:
        log.debug(f"Stopped: {error}")
        if (run.log_directory / JOURNAL_FILE).exists():
            flush_log()
        raise
    finally:
        log.removeHandler(memory_handler)
        memory_handler.close()


def load_paper_context(
    settings: Settings, run: RunDirectory, last_entry: JournalEntry | None
) -> tuple[RunContext, JsonObject]:
    """Return the run context, and the flags to store in the journal.

    The explicit values of `settings` override `last_entry.flags`.
    """
    explicit_values = settings.get_explicit_values()
    stored_model = None
    if last_entry is None:
        settings.holding.validate_cash()
    else:
        stored_values = parse_values(last_entry.flags)
        if explicit_values.keys() & {*SOURCE_SETTINGS}:
            stored_values = {
                name: value for name, value in stored_values.items() if name not in SOURCE_SETTINGS
            }
        if "split" in explicit_values:
            # The last ratio of a date applies, also if it repeats an earlier one.
            splits = stored_values.get("split", ()) + explicit_values["split"]
            explicit_values["split"] = tuple(dict.fromkeys(splits[::-1]))[::-1]
        if last_entry.is_portfolio:
            stored_values |= PORTFOLIO.values
        settings = Settings.from_values(stored_values | explicit_values)
        if not settings.run.load:
            stored_model = Model.from_directory(
                run.log_directory / last_entry.model.directory, last_entry.model.name
            )
    if (
        not settings.scope.combines_codes
        and max(map(len, (settings.source.code, settings.source.data))) > 1
    ):
        raise UserError(
            "A paper account trades one code, or a --portfolio. Use one --name for each code."
        )
    opening_date = last_entry.account.opening_date if last_entry else None
    context = load_run_context(settings, model=stored_model, opening_date=opening_date)
    # The source is always stored, so that a later model cannot change it.
    stored_names = (settings.explicit_names | {*SOURCE_SETTINGS}) - TRANSIENT_SETTINGS
    flags = {
        name: value
        for name, value in export_values(context.settings).items()
        if name in stored_names and value not in (None, [])
    }
    if not context.settings.scope.combines_codes:  # renaming a file must not change its market type
        flags["market"] = context.price_data[0].market
    return context, json.loads(json.dumps(flags))


def open_session(
    context: RunContext, last_entry: JournalEntry | None, last_date: str | None = None
) -> PaperSession:
    """Return the session of the account in `last_entry`, on the bars up to `last_date`."""
    model = context.model
    if last_entry and last_entry.is_portfolio != (model.metadata.scope is PORTFOLIO):
        raise UserError(
            "A paper account cannot change between one code and a portfolio. Choose another --name."
        )
    (price_data,) = context.price_data
    if last_date:
        stop_index = int(price_data.dates.searchsorted(last_date, "right"))
        price_data = replace(price_data, rows=range(price_data.rows.start, stop_index))
    return context.pipeline.open_paper_session(price_data, model, context.settings, last_entry)


def resolve_model_reference(model: Model, journal: Journal) -> ModelReference:
    """Return the last reference in `journal` if it identifies `model`, or else a new one."""
    reference = journal.last_entry.model if journal.last_entry else None
    if reference and (reference.name, reference.created_at) == (model.name, model.metadata.created):
        return reference
    return ModelReference(model.name, model.metadata.created, f"model-{len(journal.entries) + 1}")


def build_paper_result(
    journal: Journal, session: PaperSession, model_reference: ModelReference
) -> PaperResult:
    last_entry = journal.entries[-1]
    signal, _ = journal.signals[-1]
    header = RunSummary(
        mode="paper",
        code=last_entry.code,
        model=session.settings.run.model,
        loaded_model=model_reference.name,
        bars=session.price_data.summarize_range(),
        prediction=signal.prediction,
        paper=PaperStatus(
            len(journal.entries),
            last_entry.account.cash,
            last_entry.account.equity,
            is_replay=bool(journal.replayed_signal_count),
        ),
    )
    diagnostics = compute_paper_diagnostics(journal)
    is_fallback = all(entry.is_fallback for entry in journal.entries)
    evaluation = evaluate_paper_account(
        diagnostics, last_entry.bars_per_year, last_entry.is_portfolio, is_fallback
    )
    evaluation.liquidation_dates = [
        bar.date for bar in journal.bars if bar.totals.get("liquidated")
    ]
    if last_entry.account.is_closed:
        evaluation.closed_date = next(
            entry.account.date for entry in journal.effective_entries if entry.account.is_closed
        )
    dates = pd.DatetimeIndex(diagnostics["date"])
    index = load_market_index(session.price_data, dates, session.settings, is_required=False)
    record_index(index, evaluation, diagnostics, float(diagnostics["equity"].iloc[0]))
    return PaperResult(
        company_names=get_company_names(session.price_data),
        settings=session.settings,
        header=header,
        instrument=session.instrument,
        evaluation=evaluation,
        journal=journal,
        diagnostics=diagnostics,
    )


def has_current_files(run: RunDirectory, journal: Journal) -> bool:
    """Return whether the derived files of `run` exist and are up to date with `journal`.

    A session may have been interrupted between appending its entry and writing these files.
    """
    try:
        status = run.read_summary().paper
    except UserError:
        return False
    if status is None or status.entry_count != len(journal.entries):
        return False
    paths = [run.log_directory / name for name in DERIVED_FILES.split()]
    has_locked_file = any(list_fallback_paths(path) for path in run.log_directory.glob("*.csv"))
    return all(path.exists() for path in paths) and not has_locked_file
