"""Builds the sections of report.html from a ledger's columns."""

import calendar
from collections.abc import Sequence

import numpy as np
import pandas as pd

from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.evaluation.fallback import NETWORK_LABEL
from a3c_trader.evaluation.metrics import compute_drawdown
from a3c_trader.evaluation.types import Evaluation
from a3c_trader.plotting import BLUE, GREEN, GREY, ORANGE, PURPLE, RED
from a3c_trader.report.html_report import HeatmapCell, Section, TextTable
from a3c_trader.report.series import PlotSeries, merge_coincident_series

MAX_LISTED_DRAWDOWNS = 5
EXTREME_TRADE_COUNT = 3  # of the best round trips, and of the worst
MAX_LISTED_FEATURES = 10
SMOOTHING_STEP_BARS = 250  # the rolling window grows by 4 bars per this many bars of data
IGNORES_FEATURES_MESSAGE = (
    "The policy does not depend on the features: no price or volume changes its actions."
)
EXPLANATIONS = (
    (
        "Fills",
        "An order is decided at a close and filled at the next open, in whole lots. Its spread and "
        "price impact are estimated from the bars.",
    ),
    (
        "The verdict",
        "p is the chance that a trader with no skill would do as well. Skill needs p under 0.05, "
        "and a profit after costs. Each earlier test of the same bars raises p.",
    ),
    (
        "Terms",
        "The Sharpe ratio is a year's mean return over its standard deviation. A drawdown is a "
        "fall from a "
        "peak. A monkey trades at random, at the same costs.",
    ),
)


def compute_drawdown_series(equity: pd.Series) -> pd.Series:
    """Return the drawdown of `equity` by date, as negative fractions."""
    return pd.Series(-compute_drawdown(equity.to_numpy()), equity.index)


def build_profit_section(series_list: Sequence[PlotSeries], curves: pd.DataFrame) -> Section:
    """Plot `series_list`, with the random baseline's percentile band if `curves` has one."""
    if "monkeys_5" in curves:
        band = curves[["monkeys_5", "monkeys_95"]] / curves["equity"].iloc[0] - 1
        series_list = [*series_list, PlotSeries("Monkeys, 5% to 95%", GREY, None, band)]
    return Section("Profit and loss", series_list=series_list)


def build_history_sections(
    curves: pd.DataFrame, strategy_label: str, benchmark_label: str
) -> list[Section]:
    """Return the calendar and drawdown sections. `curves` has `equity` and `baseline` by date."""
    color = PURPLE if strategy_label == NETWORK_LABEL else BLUE
    drawdown_series = [
        PlotSeries(benchmark_label, ORANGE, compute_drawdown_series(curves["baseline"])),
        PlotSeries(strategy_label, color, compute_drawdown_series(curves["equity"])),
    ]
    return [
        Section("Returns by month and year", table=build_calendar_table(curves, benchmark_label)),
        Section(
            "The worst drawdowns",
            table=build_drawdown_table(curves["equity"]),
            series_list=merge_coincident_series(drawdown_series)[::-1],
        ),
    ]


def compute_period_returns(equity: pd.Series, frequency: str) -> pd.Series:
    """Return the returns of `equity` per calendar period of `frequency`, such as "M" or "Y"."""
    end_equity = equity.groupby(equity.index.to_period(frequency)).last()
    start_equity = end_equity.shift(fill_value=equity.iloc[0])
    return ((end_equity - start_equity) / abs(start_equity)).fillna(0)


def build_calendar_table(curves: pd.DataFrame, benchmark_label: str) -> TextTable:
    monthly_returns = compute_period_returns(curves["equity"], "M")
    titles = {"equity": "Year", "baseline": benchmark_label, "index": "Index"}
    annual_returns = pd.DataFrame(
        {
            titles[name]: compute_period_returns(curves[name], "Y")
            for name in titles
            if name in curves
        }
    )
    scale = max(float(abs(monthly_returns).max()), 1e-9)
    heatmap = {
        (period.year, period.month): HeatmapCell(f"{value:+.1%}", value / scale)
        for period, value in monthly_returns.items()
    }
    rows = [
        [
            str(year),
            *(f"{value:+.1%}" for value in returns),
            *(heatmap.get((year.year, month), "") for month in range(1, 13)),
        ]
        for year, returns in annual_returns.iterrows()
    ]
    return TextTable(["", *annual_returns, *calendar.month_abbr[1:]], rows)


def find_largest_drawdowns(equity: pd.Series) -> pd.DataFrame:
    """Return the `depth` and the `trough`, `end` and `peak` rows of the largest drawdowns.

    `end` is the row of recovery, or `len(equity)` if there is none.
    """
    drawdowns = pd.Series(compute_drawdown(equity.to_numpy()))
    episodes = drawdowns.groupby((drawdowns == 0).cumsum())
    table = pd.DataFrame(
        {"depth": episodes.max(), "trough": episodes.idxmax(), "end": episodes.size().cumsum()}
    )
    table["peak"] = table["end"] - episodes.size()
    return table[table["depth"] > 0].nlargest(MAX_LISTED_DRAWDOWNS, "depth")


def build_drawdown_table(equity: pd.Series) -> TextTable | None:
    dates = equity.index
    drawdowns = find_largest_drawdowns(equity)
    rows = [
        [
            format_timestamp(dates[peak_row]),
            f"{depth:.1%}",
            format_timestamp(dates[trough_row]),
            format_timestamp(dates[end_row]) if end_row < len(dates) else "not yet",
            f"{min(end_row, len(dates) - 1) - peak_row:,}",
        ]
        for depth, trough_row, end_row, peak_row in drawdowns.itertuples(index=False)
    ]
    return TextTable(["From", "Depth", "Lowest on", "Recovered on", "Bars"], rows) if rows else None


def build_round_trip_section(trades: pd.DataFrame) -> Section:
    """Summarize the round trips `trades`, and list the most and least profitable."""
    if trades.empty:
        return Section("Round trips", ["There were none."])
    sorted_trades = trades.sort_values("profit", ascending=False)
    best_trades = sorted_trades[:EXTREME_TRADE_COUNT]
    worst_trades = sorted_trades[EXTREME_TRADE_COUNT:][-EXTREME_TRADE_COUNT:]
    rows = [
        [
            f"{trade['code']} {trade.get('name', '')}".strip(),
            trade["side"],
            format_timestamp(trade["entry_date"]),
            "still open" if pd.isna(trade["exit_date"]) else format_timestamp(trade["exit_date"]),
            f"{trade['return']:+.1%}",
            f"{trade['profit']:+,.0f}",
        ]
        for trade in pd.concat([best_trades, worst_trades]).to_dict("records")
    ]
    returns = trades["return"]
    note = (
        f"Of {len(trades):,} in all, {(trades['profit'] > 0).mean():.0%} made money after costs. "
        f"The mean return is {returns.mean():+.2%}, and the median {returns.median():+.2%}. "
        "The best and the worst are above, and trades.csv has them all."
    )
    return Section(
        "Round trips", [note], TextTable(["Code", "Side", "From", "To", "Return", "Profit"], rows)
    )


def build_feature_importance_section(evaluation: Evaluation, measure: str) -> list[Section]:
    """Return the feature importance section, or no section if `evaluation` has no importances.

    `measure` is the clause that names the measured quantity in the caption.
    """
    if evaluation.feature_importance is None:
        return []
    title = "What the agent uses"
    top_features = list(evaluation.feature_importance.items())[:MAX_LISTED_FEATURES]
    if evaluation.ignores_features:
        return [Section(title, [IGNORES_FEATURES_MESSAGE])]
    if not top_features:
        return [
            Section(title, ["The policy depends on the features together, but on no single one."])
        ]
    max_importance = top_features[0][1]
    bars = [
        (name, importance / max_importance, f"{importance:.1%}")
        for name, importance in top_features
    ]
    note = f"How far {measure} when one feature is held at its mean, on a sample of the test."
    return [Section(title, [note], bars=bars)]


def build_rolling_mean_section(
    title: str, table: pd.DataFrame, note: str, min_window_bars: int = 1
) -> Section:
    """Plot rolling means of the columns of `table`, over at least `min_window_bars` bars."""
    window_bars = max(len(table) // SMOOTHING_STEP_BARS * 4, min_window_bars)
    means = table.rolling(window_bars, min_periods=window_bars // 2 + 1).mean()
    colors = (GREEN, GREY, RED) if len(table.columns) > 1 else (BLUE,)
    series_list = [
        PlotSeries(name, color, means[name]) for name, color in zip(table, colors, strict=False)
    ]
    if window_bars > 1:
        note += f" Each point is the mean of {window_bars:,} bars."
    return Section(
        title,
        [note],
        series_list=series_list if np.isfinite(means.to_numpy()).any() else (),
        is_percentage=len(series_list) > 1,
    )
