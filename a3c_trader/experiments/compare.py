"""`--mode compare`: finished runs, evaluated again on their common dates."""

import logging
from collections.abc import Sequence
from functools import reduce
from itertools import chain
from pathlib import Path

import pandas as pd

from a3c_trader.backtesting.portfolio_ledger import LEDGER_COLUMNS
from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.evaluation.contributions import LONG_SHORT_COLUMNS
from a3c_trader.evaluation.fallback import NETWORK_PREFIX
from a3c_trader.evaluation.metrics import ACCUMULATED_COLUMNS
from a3c_trader.evaluation.portfolio import compute_benchmark_metrics, evaluate_portfolio_ledger
from a3c_trader.evaluation.significance import HoldoutStatus
from a3c_trader.evaluation.single import evaluate_single_ledger
from a3c_trader.evaluation.types import HELD, Evaluation, PaperEvaluation, SingleEvaluation
from a3c_trader.experiments.finished_runs import (
    FinishedRun,
    TradingRun,
    list_leaf_runs,
    read_index_equity,
    read_market_equity,
)
from a3c_trader.experiments.holdout_registry import HoldoutTestRegistry, read_holdout_test
from a3c_trader.experiments.overview import Overview
from a3c_trader.paper.evaluation import evaluate_paper_account
from a3c_trader.plotting import use_plot_style
from a3c_trader.report.loss_plots import plot_losses
from a3c_trader.report.pdf import render_metric_pages, render_table_pages, write_pdf
from a3c_trader.report.run_directory import RunDirectory
from a3c_trader.settings import Settings
from a3c_trader.training.splits import MIN_EVALUATION_BARS
from a3c_trader.utils import UserError, decode_surrogates, format_suggestion

log = logging.getLogger("a3c_trader")


def compare_runs(settings: Settings, experiment: RunDirectory) -> None:
    if not settings.experiment.runs:
        raise UserError("Name the runs to compare, as in --runs first second.")
    named = (find_run(experiment.root_directory, name) for name in settings.experiment.runs)
    directories = list(dict.fromkeys(leaf for run in named for leaf in list_leaf_runs(run)))
    runs: Sequence[FinishedRun] = [read_tested_run(directory) for directory in directories]
    is_task = {bool(run.summary.task_evaluation) for run in runs}
    if len(is_task) != 1:
        raise UserError("Trading runs and Gymnasium runs cannot be compared. Name one kind.")
    title = "Test returns"
    if False in is_task:
        runs = aligned_runs = align_runs(directories, runs)
        title = f"After costs, {aligned_runs[0].evaluation.significance.period}"
    log.info(f"{title}:")

    experiment.write_settings(settings)
    overview = Overview(title, runs, HoldoutTestRegistry.from_home(experiment.root_directory))
    tables = {
        (run.label, str(run.summary.code)): directory.read_metrics()
        for directory, run in zip(directories, runs, strict=True)
    }
    plot_losses(experiment.log_directory / "loss.png", tables, "Training losses")
    with use_plot_style():
        summary = overview.write_files(experiment, {}, settings)
        assert overview.figure
        notes = [*overview.build_verdict("en")[:2], *overview.list_notes()]
        pages = chain(
            render_table_pages(title, notes, overview.table),
            [overview.figure],
            render_metric_pages(tables),
        )
        write_pdf(experiment.log_directory / "report.pdf", pages)
    experiment.write_summary(summary)


def read_tested_run(run: RunDirectory) -> FinishedRun:
    """Read the summary of `run`, which must have a test."""
    label = decode_surrogates(run.log_directory.name if Path(run.name).is_absolute() else run.name)
    summary = run.read_summary()
    if not (summary.task_evaluation or (summary.evaluation and summary.evaluation.has_metrics)):
        raise UserError(f"{label} has no test to compare. Leave it out of --runs.")
    return FinishedRun(label, summary)


def find_run(home: Path, name: str) -> RunDirectory:
    run = RunDirectory(home, Path(name).as_posix())
    if not run.log_directory.is_dir() and (home / name).is_dir():
        run = RunDirectory(home, run.name.removeprefix("logs/"))
    if (
        not run.log_directory.is_dir() and Path(name).is_dir()
    ):  # a result that was saved outside `home`
        run = RunDirectory(home, Path(name).absolute().as_posix())
    if not run.log_directory.is_dir():
        hint = format_suggestion(name, (path.name for path in (home / "logs").iterdir()))
        raise UserError(
            f"There is no run {run.log_directory}.{hint or ' Check --runs and --home.'}"
        )
    return run


def align_runs(
    directories: Sequence[RunDirectory], runs: Sequence[FinishedRun]
) -> list[TradingRun]:
    """Evaluate `runs`, which are in `directories`, on the period that all of them traded."""
    evaluations = [run.summary.evaluation for run in runs if run.summary.evaluation]
    ledgers = list(map(read_ledger, directories, evaluations, strict=True))
    dates = find_common_dates(ledgers)
    aligned_runs = []
    for directory, run, original, ledger in zip(
        directories, runs, evaluations, ledgers, strict=True
    ):
        evaluation, benchmark_equity = reevaluate_ledger(directory, original, ledger, dates)
        if (index_equity := read_index_equity(directory, original)) is not None:
            index_equity = index_equity[dates]
            evaluation.index_name = original.index_name
            evaluation.index = compute_benchmark_metrics(
                index_equity.index, index_equity.to_numpy(), original.bars_per_year
            )
        market_equity = read_market_equity(directory, original)
        is_in_sample = evaluation.significance.p_value is None
        aligned = TradingRun(
            f"{run.label} (in-sample)" if is_in_sample else run.label,
            run.summary,
            evaluation,
            original,
            ledger["equity"][dates],
            benchmark_equity,
            read_holdout_test(directory),
            index_equity,
            None if market_equity is None else market_equity[dates],
        )
        if network := original.network:
            ledger = read_ledger(directory, network, NETWORK_PREFIX)
            evaluation, _ = reevaluate_ledger(directory, network, ledger, dates, NETWORK_PREFIX)
            aligned = aligned.with_network(evaluation, ledger["equity"][dates])
        aligned_runs.append(aligned)
    return aligned_runs


def find_common_dates(ledgers: Sequence[pd.DataFrame]) -> slice:
    first_date = max(ledger.index[0] for ledger in ledgers)
    last_date = min(ledger.index[-1] for ledger in ledgers)
    if (
        len(reduce(pd.Index.intersection, (ledger.index for ledger in ledgers)))
        < MIN_EVALUATION_BARS
    ):
        raise UserError(
            f"These runs share fewer than {MIN_EVALUATION_BARS} dates: one starts on "
            f"{format_timestamp(first_date)} and one ends on {format_timestamp(last_date)}. "
            "Give them the same --holdout date."
        )
    return slice(first_date, last_date)


def read_ledger(run: RunDirectory, evaluation: Evaluation, prefix: str = "") -> pd.DataFrame:
    """Read the table of `run` that `evaluation` came from. `prefix` begins the file's name."""
    if isinstance(evaluation, PaperEvaluation):  # whose ledger includes the user's corrections
        return run.read_time_series("evidence.csv", ("equity", "benchmark", "counted"))
    columns = LEDGER_COLUMNS.split()[1:] if evaluation.is_portfolio else ACCUMULATED_COLUMNS
    return run.read_time_series(f"{prefix}ledger.csv", columns)


def read_aligned_table(
    run: RunDirectory, file: str, columns: Sequence[str], ledger: pd.DataFrame
) -> pd.DataFrame:
    """Read `file` of `run`, which must have the `columns` and the dates of `ledger`."""
    table = run.read_time_series(file, columns)
    if not ledger.index.equals(table.index):
        raise UserError(
            f"A table in {run.log_directory} has lost or gained rows. Run that test again."
        )
    return table


def reevaluate_ledger(
    run: RunDirectory, original: Evaluation, ledger: pd.DataFrame, dates: slice, prefix: str = ""
) -> tuple[Evaluation, pd.Series]:
    """Repeat the `original` evaluation of `ledger` on `dates`. Also returns the benchmark's equity.

    `prefix` begins the name of its evidence.csv in `run`.
    """
    test = original.significance
    bars_per_year = original.bars_per_year
    is_held = test.position_pattern == HELD
    status = HoldoutStatus(test.p_value is not None, test.test_count, test.is_random)
    file = f"{prefix}evidence.csv"
    evaluation: Evaluation
    if isinstance(original, SingleEvaluation):
        benchmark = read_aligned_table(run, "buy_and_hold.csv", ACCUMULATED_COLUMNS, ledger).loc[
            dates
        ]
        terms = read_aligned_table(run, file, ["timing"], ledger).loc[dates, "timing"].to_numpy()
        evaluation = evaluate_single_ledger(
            ledger.loc[dates], benchmark, terms[:-2], bars_per_year, original.multiplier, status
        )
        return evaluation, benchmark["equity"]
    if isinstance(original, PaperEvaluation):
        ledger = ledger.loc[dates]
        evaluation = evaluate_paper_account(ledger, bars_per_year, original.is_portfolio, is_held)
    else:
        diagnostics = read_aligned_table(run, file, ["exposure", "fills"], ledger)
        columns = ["exposure", "fills", "rank_ic", "benchmark_noise"]
        columns += LONG_SHORT_COLUMNS if original.market else ()
        ledger = ledger.join(diagnostics.reindex(columns=columns)).loc[dates]
        evaluation = evaluate_portfolio_ledger(ledger, bars_per_year, status, is_held)
    return evaluation, ledger["benchmark"]
