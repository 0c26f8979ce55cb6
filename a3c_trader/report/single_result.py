"""The result of a single code."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from a3c_trader.backtesting.ledger import EXIT_COLUMNS, LEDGER_COLUMNS
from a3c_trader.environment import ACTION_NAMES
from a3c_trader.evaluation.round_trips import compute_round_trips, extract_ledger_events
from a3c_trader.evaluation.types import Metrics, PredictionError, SingleEvaluation
from a3c_trader.evaluation.verdicts import explain_with_network
from a3c_trader.report.html_report import Section
from a3c_trader.report.result import Result, label_random_baseline
from a3c_trader.report.run_directory import RunDirectory
from a3c_trader.report.sections import build_feature_importance_section, build_rolling_mean_section

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger("a3c_trader")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SingleResult(Result[SingleEvaluation]):
    """The backtest of one code.

    Attributes:
        full_ledger: The ledger, with every field of the simulator.
        benchmark_ledger: The same for buy-and-hold.
        diagnostics: The rows of evidence.csv.
        prediction_errors: DVRL's squared error and the naive one, on each bar.
    """

    long_benchmark_label = SingleEvaluation.benchmark_label

    full_ledger: pd.DataFrame
    benchmark_ledger: pd.DataFrame
    diagnostics: pd.DataFrame
    prediction_errors: Sequence[tuple[float, float]] = ()

    @property
    def ledger(self) -> pd.DataFrame:
        columns = LEDGER_COLUMNS.split()
        if self.settings.account.has_stops or self.full_ledger["exit_quantity"].any():
            columns += EXIT_COLUMNS.split()
        return self.full_ledger[columns]

    @property
    def buy_and_hold(self) -> pd.DataFrame:
        """The benchmark's ledger, as in buy_and_hold.csv."""
        return self.benchmark_ledger[LEDGER_COLUMNS.split()]

    @cached_property
    def trades(self) -> pd.DataFrame:
        code = str(self.header.code)
        closes = {code: self.full_ledger["close"].iloc[-1]}
        events = extract_ledger_events(self.full_ledger, code)
        trades = compute_round_trips(events, closes, {code: self.instrument.multiplier})
        return self.company_names.append_column(trades, "entry_date")

    @property
    def curves(self) -> pd.DataFrame:
        return self.diagnostics.assign(
            equity=self.full_ledger["equity"], baseline=self.benchmark_ledger["equity"]
        ).set_index("date")

    def get_baseline_metrics(self) -> dict[str, Metrics]:
        evaluation = self.evaluation
        return {self.benchmark_label: evaluation.benchmark, **label_random_baseline(evaluation)}

    def list_notes(self) -> list[str]:
        difference = self.evaluation.difference
        line = "Sharpe ratio less buy-and-hold's: {:+.2f} (95% interval {:+.2f} to {:+.2f})."
        return [line.format(difference.sharpe, *difference.interval), *self.list_warnings()]

    def list_liquidity_warnings(self) -> list[str]:
        lines = []
        if count := self.evaluation.capped_fill_count:
            lines.append(
                f"The volume capped {count:,} fills. A smaller --balance would trade freely."
            )
        if date := self.evaluation.frozen_since:
            lines.append(
                f"It ends with a position frozen since {date}, whose true value is unknown."
            )
        return lines

    def build_model_sections(self) -> list[Section]:
        sections = build_feature_importance_section(self.evaluation, "its probabilities move")
        probabilities = self.curves.filter(ACTION_NAMES[self.settings.account.orders])
        if len(probabilities.columns):
            note = "It takes the likeliest action, at a size that follows its lead over the next."
            sections.append(
                build_rolling_mean_section("Its probabilities over time", probabilities, note)
            )
        return sections

    def build_figure(self) -> Figure:
        from a3c_trader.report.plots import build_backtest_figure

        return build_backtest_figure(
            (self.network or self).full_ledger,
            self.benchmark_ledger,
            self.diagnostics,
            self.build_profit_series(),
            [self.title, *explain_with_network(self.evaluation)],
            self.fold_dates,
            is_network=bool(self.network),
        )

    def write_tables(self, run: RunDirectory) -> None:
        run.write_numeric_table("ledger.csv", self.ledger)
        run.write_numeric_table("buy_and_hold.csv", self.buy_and_hold)
        run.write_numeric_table("evidence.csv", self.diagnostics)

    def write_other_plots(self, run: RunDirectory) -> None:
        if self.settings.run.video:
            from a3c_trader.report.video import record_trading

            record_trading(run.log_directory / "video.mp4", self.build_figure)
        report_prediction_errors(run, self.prediction_errors)


def report_prediction_errors(run: RunDirectory, errors: Sequence[tuple[float, float]]) -> None:
    """Log and plot DVRL's `errors` in predicting each next observation, if there are any."""
    if mean := PredictionError.from_steps(errors):
        from a3c_trader.report.plots import plot_prediction_errors

        log.info(
            "Squared error in predicting the next observation: "
            f"{mean.model:.3g} (naive: {mean.naive:.3g})."
        )
        plot_prediction_errors(run.log_directory / "prediction.png", np.array(errors))
