"""The result of a portfolio."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from a3c_trader.backtesting.portfolio_ledger import LEDGER_COLUMNS
from a3c_trader.console import PORTFOLIO_METRIC_COLUMNS
from a3c_trader.evaluation.contributions import describe_contributions
from a3c_trader.evaluation.fallback import NETWORK_PREFIX
from a3c_trader.evaluation.types import Metrics, PortfolioEvaluation
from a3c_trader.evaluation.verdicts import explain_with_network
from a3c_trader.report.html_report import Section
from a3c_trader.report.result import Result, label_random_baseline
from a3c_trader.report.run_directory import RunDirectory, escape_text_columns
from a3c_trader.report.sections import build_feature_importance_section, build_rolling_mean_section

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SURVIVORSHIP_WARNING = (
    "Almost no code ends early, which indicates survivorship bias. "
    "That inflates every metric: add the delisted codes."
)
BENCHMARK_ASSUMPTION = (
    "The benchmark",
    "All the members in equal weight, or futures at equal risk, at no cost. A portfolio's skill is "
    "measured beyond it. IR is the excess return over its standard deviation. "
    "The costs above are the first code's.",
)
CASH_ASSUMPTION = (
    "The benchmark",
    "Cash, without interest, because the account may sell short. Beta and alpha refer to the "
    "market: all the members in equal weight, or futures at equal risk. Every share is assumed "
    "to be available to borrow. The costs above are the first code's.",
)
NEUTRAL_BAN_EFFECT = "where the long side was only as large as the open shorts could hedge."
BAN_EFFECT = "where the long weights were traded without their hedge."


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PortfolioResult(Result[PortfolioEvaluation]):
    """The backtest of a portfolio.

    Attributes:
        full_ledger: The columns of ledger.csv and of evidence.csv.
        fills: The rows of fills.csv.
        scores: The rows of scores.csv.
        holdings: The positions at the last close, as in holdings.csv.
    """

    long_benchmark_label = PortfolioEvaluation.benchmark_label
    columns = PORTFOLIO_METRIC_COLUMNS

    full_ledger: pd.DataFrame
    fills: pd.DataFrame
    scores: pd.DataFrame
    holdings: pd.DataFrame
    round_trips: pd.DataFrame

    @property
    def ledger(self) -> pd.DataFrame:
        return self.full_ledger[LEDGER_COLUMNS.split()]

    @property
    def trades(self) -> pd.DataFrame:
        return self.round_trips

    @property
    def curves(self) -> pd.DataFrame:
        return self.full_ledger.rename(columns={"benchmark": "baseline"}).set_index("date")

    def build_figure(self) -> Figure:
        from a3c_trader.report.portfolio_plot import build_portfolio_figure

        detailed = self.network or self
        return build_portfolio_figure(
            detailed.full_ledger,
            detailed.evaluation.decile_returns,
            self.build_profit_series(),
            [self.title, *explain_with_network(self.evaluation)],
            self.fold_dates,
            is_network=bool(self.network),
        )

    def write_tables(self, run: RunDirectory) -> None:
        run.write_numeric_table("ledger.csv", self.ledger)
        run.write_numeric_table(
            "evidence.csv", self.full_ledger.drop(columns=LEDGER_COLUMNS.split()[1:])
        )
        run.write_numeric_table("fills.csv", self.fills)
        run.write_numeric_table("scores.csv", self.scores)
        run.write_table("holdings.csv", escape_text_columns(self.holdings))

    def write_network_tables(self, run: RunDirectory) -> None:
        super().write_network_tables(run)
        run.write_numeric_table(f"{NETWORK_PREFIX}fills.csv", self.fills)

    def get_baseline_metrics(self) -> dict[str, Metrics]:
        evaluation = (self.network or self).evaluation  # whose turnover the random accounts have
        return self.label_benchmarks("Benchmark, at no cost") | label_random_baseline(evaluation)

    def list_notes(self) -> list[str]:
        evaluation = self.evaluation
        lines = [
            f"Rank IC {evaluation.rank_ic:.3f}; beta {evaluation.beta:.2f}; "
            f"alpha {evaluation.alpha:+.1%} a year.",
            *describe_contributions(evaluation.contributions),
            *self.list_warnings(),
        ]
        if evaluation.banned_bar_count:
            effect = NEUTRAL_BAN_EFFECT if self.settings.account.market_neutral else BAN_EFFECT
            lines.append(
                f"New shorts were banned on {evaluation.banned_bar_count:,} bars, {effect}"
            )
        return [*lines, SURVIVORSHIP_WARNING] if evaluation.has_survivorship_bias else lines

    def build_model_sections(self) -> list[Section]:
        measure = "its scores move, in standard deviations,"
        sections = build_feature_importance_section(self.evaluation, measure)
        rank_ics = self.curves[["rank_ic"]].set_axis(["Rank IC"], axis=1)
        if rank_ics["Rank IC"].count():
            note = "How well its scores ranked the members' returns over the next five bars."
            sections.append(
                build_rolling_mean_section(
                    "Its forecasts over time", rank_ics, note, min_window_bars=20
                )
            )
        return sections

    def list_assumptions(self) -> list[tuple[str, str]]:
        benchmark = CASH_ASSUMPTION if self.evaluation.market else BENCHMARK_ASSUMPTION
        return [*super().list_assumptions(), benchmark]
