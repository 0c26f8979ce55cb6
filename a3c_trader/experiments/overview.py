"""The report on several finished runs, with verdicts corrected for their number."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
from matplotlib.figure import Figure

from a3c_trader.console import format_table
from a3c_trader.evaluation.fallback import NETWORK_PREFIX
from a3c_trader.evaluation.significance import classify_significance
from a3c_trader.evaluation.types import SingleEvaluation, TaskEvaluation
from a3c_trader.evaluation.verdicts import explain_experiment, list_skilled_runs
from a3c_trader.experiments.corrections import Correction, UncorrectedTest, correct_p_values
from a3c_trader.experiments.finished_runs import (
    FinishedRun,
    TradingRun,
    list_leaf_runs,
    read_finished_run,
)
from a3c_trader.experiments.holdout_registry import HoldoutTestRegistry
from a3c_trader.experiments.summary_table import (
    build_row,
    compute_sharpe_spread,
    describe_best_run,
    describe_cost_difference,
    find_best_run,
    format_plain_table,
    format_stress_table,
    format_trading_table,
)
from a3c_trader.plotting import use_plot_style
from a3c_trader.report import plots
from a3c_trader.report.html_report import ReportConclusion, Section, TextTable, write_html_report
from a3c_trader.report.run_directory import RunDirectory, escape_csv_formula
from a3c_trader.report.sections import EXPLANATIONS, compute_drawdown_series, compute_period_returns
from a3c_trader.report.series import (
    Curve,
    PlotSeries,
    build_comparison_series,
    build_index_series,
    build_plot_series,
    merge_coincident_series,
)
from a3c_trader.report.summary import BestRun, RunSummary
from a3c_trader.serialization import JsonObject
from a3c_trader.settings import Settings

log = logging.getLogger("a3c_trader")

SELECTION_NOTE = (
    "Choose among runs by their validation scores. Choosing by the test spoils its verdict."
)
DETAILS_NOTE = "Each run's own report.html has its months, its round trips and its costs."
NETWORK_COLUMNS = (
    *("return", "sharpe", "max_drawdown", "exposure", "trades", "turnover", "costs"),
    *("excess_return", "information_ratio", "rank_ic", "p_value", "p_value_alone", "verdict"),
)


def report_runs(
    experiment: RunDirectory,
    directories: Sequence[RunDirectory],
    failures: Mapping[str, str],
    settings: Settings,
) -> RunSummary:
    """Report on the `directories` inside `experiment`. See `Overview.write_files`."""
    runs = [
        read_finished_run(leaf, leaf.name.removeprefix(f"{experiment.name}/"))
        for directory in directories
        for leaf in list_leaf_runs(directory)
    ]
    registry = HoldoutTestRegistry.from_home(experiment.root_directory)
    overview = Overview(f"{len(runs)} runs in {experiment.name}", runs, registry)
    with use_plot_style():
        return overview.write_files(experiment, failures, settings)


@dataclass(frozen=True)
class Overview:
    title: str
    runs: Sequence[FinishedRun]
    registry: HoldoutTestRegistry

    @cached_property
    def accounts(self) -> list[TradingRun]:
        """The runs that traded, each followed by its trained network if it fell back."""
        trading_runs = (run for run in self.runs if isinstance(run, TradingRun))
        return [account for run in trading_runs for account in (run, run.network) if account]

    @cached_property
    def task_evaluations(self) -> dict[str, TaskEvaluation]:
        return {run.label: test for run in self.runs if (test := run.summary.task_evaluation)}

    @cached_property
    def hypotheses(self) -> dict[int, UncorrectedTest]:
        """The out-of-sample tests, by index in `accounts`. The random baseline is no hypothesis."""
        return {
            index: UncorrectedTest(account.holdout_test, account.label, p_value, test.test_count)
            for index, account in enumerate(self.accounts)
            if not (test := account.evaluation.significance).is_random
            and (p_value := test.uncorrected_p_value) is not None
        }

    @cached_property
    def corrections(self) -> dict[int, Correction]:
        corrections = correct_p_values(list(self.hypotheses.values()), self.registry)
        return dict(zip(self.hypotheses, corrections, strict=True))

    @cached_property
    def account_rows(self) -> list[JsonObject]:
        rows = [build_row(account) for account in self.accounts]
        for index, (p_value, test_count) in self.corrections.items():
            evaluation = self.accounts[index].evaluation
            pattern = evaluation.significance.position_pattern
            verdict = classify_significance(p_value, evaluation.profit, pattern, False)
            rows[index] |= {"p_value": p_value, "verdict": verdict, "looks": test_count}
        return rows

    @cached_property
    def rows(self) -> list[JsonObject]:
        """The rows of summary.csv: one for each run, with its network in further columns."""
        account_rows = iter(self.account_rows)
        rows = []
        for run in self.runs:
            if not isinstance(run, TradingRun):
                rows.append(build_row(run))
                continue
            row = next(account_rows)
            network = next(account_rows) if run.network else {}
            names = [name for name in NETWORK_COLUMNS if name in network]
            rows.append(row | {NETWORK_PREFIX + name: network[name] for name in names})
        return rows

    @cached_property
    def table(self) -> TextTable:
        if self.accounts:
            return format_trading_table(self.accounts, self.account_rows)
        return format_plain_table(self.rows)

    @cached_property
    def profit_series(self) -> list[PlotSeries]:
        accounts = self.accounts
        curves = [Curve(run.curve_label, str(run.summary.code), run.equity) for run in accounts]
        benchmarks = {str(run.summary.code): run.benchmark_equity for run in accounts}
        labels = {run.evaluation.benchmark_label for run in accounts}
        label = labels.pop() if len(labels) == 1 else SingleEvaluation.benchmark_label
        series_list = build_comparison_series(curves, benchmarks, label)
        indexed_runs = [run for run in accounts if run.index_equity is not None]
        # The members by market cap differ between universes, so only one universe's are drawn.
        keys = {(run.full_evaluation.index_name, str(run.summary.code)) for run in indexed_runs}
        if len(keys) == 1:
            run = indexed_runs[0]
            series_list.append(
                build_index_series(run.full_evaluation.index_label, run.index_equity)
            )
        return series_list

    @cached_property
    def figure(self) -> Figure | None:
        if self.accounts:
            return plots.build_profit_figure(self.profit_series, self.title)
        tests = self.task_evaluations
        return plots.build_task_score_figure(tests, self.title) if tests else None

    @cached_property
    def candidates(self) -> list[TradingRun]:
        """The tested accounts that compete for the best, if several do. A fallback only holds."""
        accounts = [self.accounts[index] for index in self.hypotheses]
        accounts = [account for account in accounts if not account.network]
        return accounts if len(accounts) > 1 else []

    @cached_property
    def best_run(self) -> BestRun | None:
        return find_best_run(self.candidates) if self.candidates else None

    def build_verdict(self, language: str) -> ReportConclusion:
        if self.accounts:
            has_skill = bool(list_skilled_runs(self.rows))
            return ReportConclusion(*explain_experiment(self.rows, language), has_skill, language)
        tests = self.task_evaluations
        label = max(tests, key=lambda label: tests[label].mean_return)
        sentence = f"The highest mean return is that of {label}."
        return ReportConclusion(sentence, "Runs within two standard errors cannot be told apart.")

    def list_notes(self) -> list[str]:
        lines = []
        run_count = len(
            {
                UncorrectedTest.make_key(test.holdout_test, test.label)
                for test in self.hypotheses.values()
            }
        )
        if run_count > 1:
            lines.append(
                f"The p-values and verdicts are corrected for {run_count:,} runs (Holm's method)."
            )
        test_counts = (test_count for _, test_count in self.corrections.values())
        if extra_count := max(test_counts, default=run_count) - run_count:
            noun = "tests" if extra_count > 1 else "test"
            lines.append(f"They allow for up to {extra_count:,} more {noun} on the same bars.")
        if self.best_run:
            lines += describe_best_run(self.best_run, compute_sharpe_spread(self.candidates))
        return lines + describe_cost_difference(self.runs)

    def write_files(
        self, experiment: RunDirectory, failures: Mapping[str, str], settings: Settings
    ) -> RunSummary:
        """Log the table, and write summary.csv, pl.png and report.html into `experiment`.

        `failures` are error messages by run. Returns the summary, for the caller to complete.
        """
        notes = self.list_notes()
        if self.rows:
            fields = [list(map(str, row)) for row in self.table.rows]
            log.info("\n".join([format_table(self.table.header, fields), *notes]))
        rows = self.rows + [{"run": run, "error": error} for run, error in failures.items()]
        experiment.write_table("summary.csv", pd.DataFrame(rows).map(escape_csv_formula))
        if self.figure:
            plots.save_figure(self.figure, experiment.log_directory / "pl.png")
            verdict = self.build_verdict(settings.run.language)
            log.info(verdict.text)
            notes += [f"{run} failed: {error}" for run, error in failures.items()]
            write_html_report(
                experiment.log_directory, self.title, verdict, self.build_sections(notes), settings
            )
        return RunSummary(
            mode=settings.run.mode,
            code=None,
            model=settings.run.model if settings.run.mode != "compare" else None,
            runs=rows,
            best_run=self.best_run,
            sharpe_spread=compute_sharpe_spread(self.candidates) if self.candidates else None,
        )

    def build_sections(self, notes: list[str]) -> list[Section]:
        accounts = self.accounts
        if not accounts:
            return [Section("The runs", notes, self.table)]
        yearly = pd.concat(
            [compute_period_returns(run.equity, "Y") for run in accounts], axis=1
        ).sort_index()
        rows = [
            [run.curve_label, *("" if pd.isna(value) else f"{value:+.1%}" for value in returns)]
            for run, returns in zip(accounts, yearly.to_numpy().T, strict=True)
        ]
        drawdowns = [
            Curve(run.curve_label, str(run.summary.code), compute_drawdown_series(run.equity))
            for run in accounts
        ]
        return [
            Section("The runs", [*notes, SELECTION_NOTE], self.table),
            Section("Profit and loss", series_list=self.profit_series),
            Section("Returns by year", table=TextTable(["Run", *map(str, yearly.index)], rows)),
            Section("Drawdowns", series_list=merge_coincident_series(build_plot_series(drawdowns))),
            Section("Each run's whole test", [DETAILS_NOTE], format_stress_table(accounts)),
            Section("Assumptions", definitions=EXPLANATIONS),
        ]
