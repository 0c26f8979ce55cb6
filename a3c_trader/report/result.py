"""The result of a backtest or a paper account: to read, to plot and to save."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import pandas as pd
from msgspec import structs

from a3c_trader.backtesting.fill_rules import MIN_EQUITY_FRACTION
from a3c_trader.console import (
    METRIC_COLUMNS,
    MetricColumns,
    format_metric_values,
    format_metrics_table,
)
from a3c_trader.data.company_names import CompanyNames
from a3c_trader.data.instruments import Instrument
from a3c_trader.evaluation.fallback import (
    FALLBACK_LABEL,
    FALLBACK_SUFFIX,
    NETWORK_LABEL,
    NETWORK_PREFIX,
)
from a3c_trader.evaluation.types import (
    IN_SAMPLE,
    SKILL,
    VARIANT_LABELS,
    Evaluation,
    Metrics,
)
from a3c_trader.evaluation.verdicts import explain_with_network, suggest_next_step
from a3c_trader.plotting import BLUE, ORANGE, PURPLE, use_plot_style
from a3c_trader.report.html_report import ReportConclusion, Section, TextTable, write_html_report
from a3c_trader.report.run_directory import RunDirectory
from a3c_trader.report.sections import (
    EXPLANATIONS,
    IGNORES_FEATURES_MESSAGE,
    build_history_sections,
    build_profit_section,
    build_round_trip_section,
)
from a3c_trader.report.series import (
    PlotSeries,
    build_index_series,
    compute_cumulative_returns,
    merge_coincident_series,
)
from a3c_trader.report.summary import RANDOM_MODEL, RULE_MODEL, RunSummary
from a3c_trader.serialization import JsonObject, to_json_object
from a3c_trader.settings import Settings
from a3c_trader.utils import UserError, expand_home

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CASH_LABEL = "Benchmark: cash"
MAX_LISTED_DATES = 5
STRATEGY_LABELS: dict[str | None, str] = {RANDOM_MODEL: "One monkey", RULE_MODEL: "Your rule"}
FALLBACK_NOTE = (
    "Where the network failed validation, the agent fell back to the baseline policy. "
    "predict and paper follow the agent, or with --no_fallback the network."
)
INDEX_ASSUMPTION = (
    "The index",
    "What could have been held instead, from the first close and at no cost. It has dividends only "
    "if its prices are adjusted for them.",
)


def label_random_baseline(evaluation: Evaluation) -> dict[str, Metrics]:
    """Return the row of the random baseline in `evaluation`, keyed by its label."""
    metrics = evaluation.random_baseline
    return {f"{metrics.account_count:,} monkeys (median)": metrics} if metrics else {}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result[EvaluationT: Evaluation](ABC):
    """Printing it gives the table and the verdict that the command line shows.

    Attributes:
        header: The part of summary.json that does not depend on the evaluation.
        instrument: The traded instrument, or a portfolio's first.
        company_names: The names for the tables that the result derives itself.
        fold_dates: The dates on which a walk-forward switched its model.
        network: The trained network's result, if the agent fell back to the baseline policy.
    """

    long_benchmark_label: ClassVar[str]
    columns: ClassVar[MetricColumns] = METRIC_COLUMNS

    settings: Settings
    header: RunSummary
    instrument: Instrument
    evaluation: EvaluationT
    company_names: CompanyNames = field(default_factory=CompanyNames)
    fold_dates: Sequence[np.datetime64] = ()
    network: Self | None = None

    @property
    def summary(self) -> JsonObject:
        """The metrics and the verdict, as `test` in summary.json."""
        return self.evaluation.to_summary()

    @property
    @abstractmethod
    def ledger(self) -> pd.DataFrame:
        """A row for each tested bar, as in ledger.csv."""

    @property
    @abstractmethod
    def trades(self) -> pd.DataFrame:
        """The round trips, as in trades.csv."""

    @property
    @abstractmethod
    def curves(self) -> pd.DataFrame:
        """By date: the `equity`, the benchmark's equity as `baseline`, and the diagnostics."""

    @property
    def index(self) -> pd.Series | None:
        """By date, the equity of the same balance in the index, if there is one."""
        return self.curves.get("index")

    @abstractmethod
    def get_baseline_metrics(self) -> dict[str, Metrics]:
        """Return the last rows of the table of metrics, by label."""

    @abstractmethod
    def list_notes(self) -> list[str]:
        """Return the lines between the table of metrics and the verdict."""

    def build_model_sections(self) -> list[Section]:
        """Return the report's sections on the model's features and outputs."""
        return []

    @abstractmethod
    def build_figure(self) -> Figure: ...

    @abstractmethod
    def write_tables(self, run: RunDirectory) -> None: ...

    def write_other_plots(self, run: RunDirectory) -> None:  # noqa: B027
        """Write any image or video besides pl.png."""

    # Quoted, so that `inspect.signature` works before Matplotlib is imported.
    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":  # noqa: UP037
        """Return the figure of pl.png, which a notebook displays.

        Args:
            path: A file to write the figure to as well.
        """
        from a3c_trader.report import plots

        with use_plot_style():
            figure = self.build_figure()
            if path:
                plots.save_figure(figure, Path(expand_home(os.fspath(path))))
        return figure

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the result as a run's logs, which `--mode compare --runs` accepts.

        Args:
            folder: The directory to write to.
            overwrite: Whether to replace another result in that directory.
        """
        run = RunDirectory(Path(), str(Path(expand_home(os.fspath(folder))).absolute()))
        if run.is_finished and not overwrite:
            raise UserError(
                f"{run.log_directory} holds a result. Choose a new directory, or overwrite=True."
            )
        run.log_directory.mkdir(parents=True, exist_ok=True)
        run.write_settings(self.settings)
        self.write_files(run)

    def with_network(self, network: Self) -> Self:
        """Return this result with `network` as the trained network's result."""
        evaluation = structs.replace(self.evaluation, network=network.evaluation)
        return replace(self, evaluation=evaluation, network=network)

    def __repr__(self) -> str:
        table = format_metrics_table(self.build_metric_rows(), self.columns)
        verdicts = explain_with_network(self.evaluation, self.settings.run.language)
        return "\n".join([f"After costs, {self.period}:", table, *self.list_all_notes(), *verdicts])

    @property
    def period(self) -> str:
        test = self.evaluation.significance
        return f"{'in-sample' if test.verdict == IN_SAMPLE else 'held out'} {test.period}"

    @property
    def title(self) -> str:
        return f"{self.header.model} on {self.header.code}, {self.period}"

    @property
    def benchmark_label(self) -> str:
        return CASH_LABEL if self.evaluation.market else self.long_benchmark_label

    def label_benchmarks(self, label: str) -> dict[str, Metrics]:
        """Return the metrics of the benchmark under `label`, or of the market and of cash."""
        evaluation = self.evaluation
        if not evaluation.market:
            return {label: evaluation.benchmark}
        return {"Market, at no cost": evaluation.market, CASH_LABEL: evaluation.benchmark}

    @property
    def strategy_label(self) -> str:
        return FALLBACK_LABEL if self.network else STRATEGY_LABELS.get(self.header.model, "Agent")

    def build_metric_rows(self) -> Mapping[str, Mapping[str, float]]:
        """Return the table of metrics: the values of each account, by its label."""
        evaluation = self.evaluation
        rows: dict[str, Metrics] = {self.strategy_label: evaluation.metrics}
        if evaluation.parent_metrics:
            label = "After the update" + (FALLBACK_SUFFIX if self.network else "")
            rows = {"Before the update": evaluation.parent_metrics, label: evaluation.metrics}
        if self.network:  # the fallback's stress tests are only in summary.json
            evaluation = self.network.evaluation
            rows[NETWORK_LABEL] = evaluation.metrics
        rows |= {f"  {VARIANT_LABELS[name]}": row for name, row in evaluation.variants.items()}
        if evaluation.index:
            rows[evaluation.index_label] = evaluation.index
        rows |= self.get_baseline_metrics()
        return {label: to_json_object(metrics) for label, metrics in rows.items()}

    def list_all_notes(self) -> list[str]:
        """Return `list_notes`, or after a fallback its warnings and the network's notes."""
        if not self.network:
            return self.list_notes()
        return [
            FALLBACK_NOTE,
            *(f"{FALLBACK_LABEL}. {line}" for line in self.list_warnings()),
            *(f"{NETWORK_LABEL}. {line}" for line in self.network.list_notes()),
        ]

    def list_warnings(self) -> list[str]:
        evaluation = self.evaluation
        lines = []
        if dates := evaluation.liquidation_dates:
            suffix = " and later" if len(dates) > MAX_LISTED_DATES else ""
            lines.append(f"Liquidated on {', '.join(dates[:MAX_LISTED_DATES])}{suffix}.")
        if evaluation.closed_date:
            lines.append(
                f"The account reached its loss limit of {1 - MIN_EQUITY_FRACTION:.0%} on "
                f"{evaluation.closed_date}, so it was closed and only exited its positions."
            )
        lines += self.list_liquidity_warnings()
        if evaluation.lookahead:
            lines.append(f"The exposure {evaluation.lookahead}, which indicates look-ahead bias.")
        if evaluation.ignores_features:
            lines.append(IGNORES_FEATURES_MESSAGE)
        return lines

    def list_liquidity_warnings(self) -> list[str]:
        return []

    def write_files(self, run: RunDirectory) -> None:
        """Write the tables, the plots, report.html and finally summary.json into `run`."""
        # Arrow formats the tables without the GIL, so they are written while the plot is drawn.
        with ThreadPoolExecutor(1) as pool:
            table_task = pool.submit(self.write_all_tables, run)
            self.plot(run.log_directory / "pl.png")
        table_task.result()
        self.write_other_plots(run)
        evaluation = self.evaluation
        language = self.settings.run.language
        verdict = ReportConclusion(
            "\n".join(explain_with_network(evaluation, language)),
            suggest_next_step(evaluation, language),
            evaluation.significance.verdict == SKILL,
            language,
        )
        write_html_report(
            run.log_directory, self.title, verdict, self.build_sections(), self.settings
        )
        costs = self.instrument.costs
        run.write_summary(structs.replace(self.header, costs=costs, evaluation=evaluation))

    def write_all_tables(self, run: RunDirectory) -> None:
        self.write_tables(run)
        run.write_numeric_table("trades.csv", self.trades)
        if self.network:
            self.network.write_network_tables(run)

    def write_network_tables(self, run: RunDirectory) -> None:
        """Write the files of this result as the `network` of another, for `compare` to read."""
        repeated = ["baseline", *self.ledger.columns[1:]]
        diagnostics = self.curves.reset_index().drop(columns=repeated, errors="ignore")
        run.write_numeric_table(f"{NETWORK_PREFIX}ledger.csv", self.ledger)
        run.write_numeric_table(f"{NETWORK_PREFIX}evidence.csv", diagnostics)
        run.write_numeric_table(f"{NETWORK_PREFIX}trades.csv", self.trades)

    def build_profit_series(self) -> list[PlotSeries]:
        """Return the PL curves of the network, agent, benchmark and index.

        The first three are merged if they coincide.
        """
        curves = self.curves
        series = [
            PlotSeries(
                self.benchmark_label, ORANGE, compute_cumulative_returns(curves["baseline"])
            ),
            PlotSeries(self.strategy_label, BLUE, compute_cumulative_returns(curves["equity"])),
        ]
        if self.network:
            series.append(
                PlotSeries(
                    NETWORK_LABEL, PURPLE, compute_cumulative_returns(self.network.curves["equity"])
                )
            )
        series = merge_coincident_series(series)[::-1]
        if "index" in curves:
            series.append(build_index_series(self.evaluation.index_label, curves["index"]))
        return series

    def build_sections(self) -> list[Section]:
        """Return the sections of report.html."""
        rows = [
            [label, *format_metric_values(values, self.columns)]
            for label, values in self.build_metric_rows().items()
        ]
        table = TextTable(["", *(title for title, _ in self.columns.values())], rows)
        # A fallback's months and round trips are the benchmark's, so the network's are shown.
        if self.network:
            details = [
                replace(section, title=f"{NETWORK_LABEL}: {section.title.lower()}")
                for section in self.network.build_detail_sections(NETWORK_LABEL)
            ]
        else:
            details = self.build_detail_sections(self.strategy_label)
        return [
            Section("Metrics, after costs", self.list_all_notes(), table),
            build_profit_section(self.build_profit_series(), (self.network or self).curves),
            *details,
            Section("Assumptions", definitions=self.list_assumptions()),
        ]

    def build_detail_sections(self, label: str) -> list[Section]:
        """Return the report's months, drawdowns, round trips and model, with `label` as name."""
        return [
            *build_history_sections(self.curves, label, self.benchmark_label),
            build_round_trip_section(self.trades),
            *self.build_model_sections(),
        ]

    def list_assumptions(self) -> list[tuple[str, str]]:
        costs = self.instrument.format_summary() + self.settings.account.describe_stops()
        costs += self.settings.execution.describe_flags()
        bars = f"It traded {self.evaluation.significance.period}"
        bars += f", from a balance of {self.curves['equity'].iloc[0]:,.10g}."
        training = self.header.training
        if training and training.last_date:
            bars += f" The model learned from bars up to {training.last_date}."
        index = [INDEX_ASSUMPTION] if self.evaluation.index_name else []
        return [("Bars", bars), ("Costs", costs), *EXPLANATIONS, *index]
