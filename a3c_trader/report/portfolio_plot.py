"""The pl.png plot of a portfolio backtest."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from a3c_trader.evaluation.metrics import compute_drawdown, compute_returns
from a3c_trader.evaluation.types import STRESS_LABELS
from a3c_trader.plotting import BLUE, GREEN, GREY, ORANGE, PURPLE, RED
from a3c_trader.report.plots import (
    NotebookFigure,
    draw_heading,
    draw_profit_series,
    set_percent_axis,
)
from a3c_trader.report.series import PlotSeries, downsample_rows

STRESS_TEST_COLORS = {"costs_doubled": RED, "one_bar_late": GREEN}
MAX_LINEAR_SCALE_RATIO = 4.0  # of maximum to minimum equity; above it, the axis is logarithmic


def build_portfolio_figure(
    full_ledger: pd.DataFrame,
    decile_returns: Sequence[float],
    series_list: Sequence[PlotSeries],
    heading: Sequence[str],
    fold_dates: Sequence[np.datetime64],
    is_network: bool,
) -> Figure:
    """Draw `series_list`, the excess return and drawdown of `full_ledger`, and `decile_returns`.

    `heading` and `is_network` are as in `plots.build_backtest_figure`.
    """
    ledger = full_ledger.copy()
    initial_equity = full_ledger["equity"].iloc[0]
    color = PURPLE if is_network else BLUE
    benchmark_returns = compute_returns(ledger["benchmark"].to_numpy())
    for name in ("equity", *STRESS_TEST_COLORS):
        excess_returns = compute_returns(ledger[name].to_numpy()) - benchmark_returns
        ledger[f"{name}_excess"] = np.append(0, excess_returns.cumsum())
    for name in ("equity", "benchmark"):
        ledger[f"{name}_fall"] = -compute_drawdown(ledger[name].to_numpy())
    ledger = downsample_rows(ledger)
    dates = ledger["date"].to_numpy()
    figure = NotebookFigure(figsize=(9, 9))
    has_two_legend_rows = "index" in ledger
    top = 0.87 if has_two_legend_rows else 0.89
    grid = figure.add_gridspec(
        3, height_ratios=(4, 2.5, 1.5), left=0.1, right=0.98, top=top, bottom=0.27, hspace=0.12
    )
    equity_axes, excess_axes, drawdown_axes = np.ravel(grid.subplots(sharex=True))  # type: ignore[arg-type]
    decile_axes = figure.add_axes((0.1, 0.06, 0.88, 0.15))
    draw_heading(figure, 0.1, *heading)

    draw_profit_series(equity_axes, series_list, offset=1)
    excess_axes.plot(dates, ledger["equity_excess"], color=color, lw=1.8, zorder=4)
    for name, stress_color in STRESS_TEST_COLORS.items():
        relative_equity = ledger[name] / initial_equity
        equity_axes.plot(
            dates, relative_equity, color=stress_color, lw=0.9, label=STRESS_LABELS[name]
        )
        excess_axes.plot(dates, ledger[f"{name}_excess"], color=stress_color, lw=0.9)
    lower, upper = (ledger[f"monkeys_{percentile}"] / initial_equity for percentile in (5, 95))
    equity_axes.fill_between(
        dates, lower, upper, color=GREY, alpha=0.2, lw=0, label="Monkeys, 5% to 95%"
    )
    if 0 < equity_axes.dataLim.ymin < equity_axes.dataLim.ymax / MAX_LINEAR_SCALE_RATIO:
        equity_axes.set_yscale("log")
        equity_axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        equity_axes.yaxis.set_minor_formatter(NullFormatter())
    equity_axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    equity_axes.set_ylabel("Equity, from 1")
    equity_axes.legend(
        loc="lower left",
        bbox_to_anchor=(-0.01, 1),
        ncols=4 if has_two_legend_rows else 6,
        columnspacing=0.8,
        handlelength=1.2,
        handletextpad=0.4,
    )
    for date in fold_dates:
        equity_axes.axvline(date, color=GREY, linestyle=":", linewidth=0.9)
    excess_axes.axhline(0, color=ORANGE, linewidth=0.9)
    set_percent_axis(excess_axes, "Excess return, summed")
    drawdown_axes.fill_between(dates, ledger["equity_fall"], color=color, alpha=0.6, lw=0)
    drawdown_axes.plot(dates, ledger["benchmark_fall"], color=ORANGE, linewidth=0.9)
    set_percent_axis(drawdown_axes, "Drawdown")

    draw_decile_returns(decile_axes, decile_returns, color)
    figure.align_ylabels([equity_axes, excess_axes, drawdown_axes])
    return figure


def draw_decile_returns(axes: Axes, decile_returns: Sequence[float], color: str) -> None:
    deciles = range(1, len(decile_returns) + 1)
    axes.bar(deciles, decile_returns, color=color, alpha=0.8)
    axes.set_xticks(deciles)
    axes.set_xlabel("Decile of score, from the lowest to the highest")
    axes.grid(False, axis="x")
    set_percent_axis(axes, "Five-bar excess")
    if np.allclose(decile_returns, 0):
        axes.set_ylim(-0.01, 0.01)
        note = "No decile differs from the mean, as when all scores are equal."
        axes.text(0.5, 0.65, note, color=GREY, ha="center", transform=axes.transAxes)
