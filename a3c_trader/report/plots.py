"""The Matplotlib plots in a run's log directory."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, PercentFormatter

from a3c_trader.evaluation.metrics import compute_drawdown
from a3c_trader.evaluation.types import TaskEvaluation
from a3c_trader.plotting import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, use_plot_style
from a3c_trader.report.series import PlotSeries, downsample_rows, truncate_label
from a3c_trader.utils import atomic_write

CHARACTERS_PER_INCH = 14.5
MAX_LEGEND_COLUMNS = 3
MAX_LEGEND_LINE_CHARACTERS = 135  # across a figure 10 inches wide


class NotebookFigure(Figure):
    """A Figure that IPython can display without pyplot."""

    def _repr_png_(self) -> bytes:
        with use_plot_style(), io.BytesIO() as buffer:
            self.savefig(buffer, dpi=96)
            return buffer.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` atomically, in the format of the suffix of `path`."""
    with atomic_write(path) as temporary_path:
        # A lower PNG compression level is faster.
        options: Any = {"pil_kwargs": {"compress_level": 3}} if path.suffix == ".png" else {}
        figure.savefig(temporary_path, format=path.suffix[1:] or "png", **options)


def set_percent_axis(axes: Axes, label: str) -> None:
    axes.set_ylabel(label)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def add_top_legend(axes: Axes, column_count: int) -> None:
    axes.legend(
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=column_count,
        borderaxespad=0,
        borderpad=0.2,
        columnspacing=0.8,
        handlelength=1.2,
        handletextpad=0.4,
    )


def draw_heading(figure: Figure, left_margin: float, title: str, *notes: str) -> None:
    """Draw `title` and up to two lines of `notes` in the top 0.75 inches of `figure`.

    `left_margin` is a fraction of the figure's width.
    """
    width, height = figure.get_size_inches()
    figure.text(left_margin, 1 - 0.28 / height, title, fontsize=12, fontweight="bold")
    line_length = width * (1 - left_margin) * CHARACTERS_PER_INCH
    font_size = mpl.rcParams["font.size"]
    if len(notes) > 1:
        # Each note gets one line, in a smaller font if the longest would not fit.
        font_size *= min(line_length / max(map(len, notes)), 1)
        text = "\n".join(notes)
    else:
        text = textwrap.fill("".join(notes), int(line_length))
    figure.text(left_margin, 1 - 0.38 / height, text, color="#333333", va="top", fontsize=font_size)


def draw_series(axes: Axes, series_list: Sequence[PlotSeries]) -> list[Line2D]:
    """Draw each of `series_list` with its band, if any, and return the lines."""
    lines = []
    for series in series_list:
        if series.band is not None:
            lower, upper = series.band.to_numpy(float).T
            axes.fill_between(series.band.index, lower, upper, color=series.colour, alpha=0.2, lw=0)
        points = downsample_rows(series.values)
        line_style: Any = {"linestyle": "--", "linewidth": 0.8} if series.is_dashed else {}
        marker = "." if len(points) < 25 else ""
        lines += axes.plot(points, color=series.colour, marker=marker, **line_style)
    return lines


def count_legend_columns(series_list: Sequence[PlotSeries]) -> int:
    max_label_length = max(len(series.label) for series in series_list)
    return min(max(MAX_LEGEND_LINE_CHARACTERS // (max_label_length + 5), 1), MAX_LEGEND_COLUMNS)


def add_legend(figure: Figure, lines: Sequence[Line2D], series_list: Sequence[PlotSeries]) -> None:
    """Add a legend at the bottom of `figure`, with the labels of `series_list` for `lines`."""
    column_count = count_legend_columns(series_list)
    legend = figure.legend(lines, ["-"] * len(lines), loc="lower center", ncols=column_count)
    for text, series in zip(legend.get_texts(), series_list, strict=True):
        # Set the text afterwards, because legend() omits labels that start with an underscore.
        text.set_text(truncate_label(series.label, MAX_LEGEND_LINE_CHARACTERS))


def build_series_figure(series_list: Sequence[PlotSeries], title: str, note: str = "") -> Figure:
    figure = NotebookFigure(figsize=(10, 5.6))
    axes = figure.subplots()
    legend_row_count = -(-len(series_list) // count_legend_columns(series_list))
    figure.subplots_adjust(
        left=0.08, right=0.98, top=0.86 if note else 0.92, bottom=0.11 + 0.035 * legend_row_count
    )
    draw_heading(figure, 0.08, title, note)
    add_legend(figure, draw_series(axes, series_list), series_list)
    return figure


def build_profit_figure(series_list: Sequence[PlotSeries], title: str, note: str = "") -> Figure:
    figure = build_series_figure(series_list, title, note)
    set_percent_axis(figure.axes[0], "Profit and loss")
    return figure


def draw_profit_series(axes: Axes, series_list: Sequence[PlotSeries], offset: float = 0) -> None:
    """Draw one result's `series_list` plus `offset`, with the first series on top and thicker."""
    series_list = [
        series._replace(values=series.values + offset)
        for series in series_list
        if series.values is not None
    ]
    lines = draw_series(axes, series_list)
    for index, (line, series) in enumerate(zip(lines, series_list, strict=True)):
        line.set(label=series.label, linewidth=1.2 if index else 1.8, zorder=3 if index else 4)


def build_backtest_figure(
    full_ledger: pd.DataFrame,
    benchmark_ledger: pd.DataFrame,
    diagnostics: pd.DataFrame,
    series_list: Sequence[PlotSeries],
    heading: Sequence[str],
    fold_dates: Sequence[np.datetime64] = (),
    is_network: bool = False,
) -> Figure:
    """Draw the profit curves `series_list`, and the fills, position and drawdown of `full_ledger`.

    `heading` is the title and the significance results. With `is_network`, the ledger is that of a
    trained network that the baseline policy replaced.
    """
    initial_equity = full_ledger["equity"].iloc[0]
    color = PURPLE if is_network else BLUE
    label_prefix = "Network's " if is_network else ""
    ledger, benchmark = (
        downsample_rows(table.assign(fall=-compute_drawdown(table["equity"].to_numpy())))
        for table in (full_ledger, benchmark_ledger)
    )
    diagnostics = downsample_rows(diagnostics)
    dates = ledger["date"].to_numpy()
    figure = NotebookFigure(figsize=(9, 8))
    price_axes, profit_axes, position_axes, drawdown_axes = figure.subplots(
        4, sharex=True, height_ratios=(3, 4, 1.5, 1.5)
    )
    figure.subplots_adjust(left=0.1, right=0.98, top=0.88, bottom=0.05, hspace=0.2)
    draw_heading(figure, 0.1, *heading)

    price_axes.plot(dates, ledger["close"], color="#333333", linewidth=0.9, label="Close")
    trades = downsample_rows(full_ledger[full_ledger["quantity"] != 0])
    marker_size = 22 if len(trades) < 150 else 7
    for sign, marker, side_color, side in ((1, "^", GREEN, "buy"), (-1, "v", RED, "sell")):
        fills = trades[trades["quantity"] * sign > 0]
        price_axes.scatter(
            fills["date"],
            fills["price"],
            marker_size,
            side_color,
            marker=marker,
            label=(label_prefix + side).capitalize(),
            zorder=3,
        )
    price_axes.set_ylabel("Price")
    add_top_legend(price_axes, 3)

    lower, median, upper = (
        diagnostics[f"monkeys_{percentile}"] / initial_equity - 1 for percentile in (5, 50, 95)
    )
    draw_profit_series(profit_axes, series_list)
    profit_axes.fill_between(
        dates, lower, upper, color=GREY, alpha=0.2, lw=0, label="Monkeys, 5% to 95%"
    )
    profit_axes.plot(dates, median, color=GREY, linewidth=0.8)
    set_percent_axis(profit_axes, "Profit and loss")
    add_top_legend(profit_axes, 5)

    position_axes.fill_between(dates, ledger["exposure"], step="post", color=color, alpha=0.6, lw=0)
    y_limit = 1.1 * max(1.0, ledger["exposure"].abs().quantile(0.99))
    position_axes.set_ylim(-y_limit, y_limit)
    set_percent_axis(position_axes, "Position")
    drawdown_axes.fill_between(dates, ledger["fall"], color=color, alpha=0.6, lw=0)
    drawdown_axes.plot(dates, benchmark["fall"], color=ORANGE, linewidth=0.9)
    set_percent_axis(drawdown_axes, "Drawdown")
    for date in fold_dates:
        profit_axes.axvline(date, color=GREY, linestyle=":", linewidth=0.9)
    figure.align_ylabels()
    return figure


@use_plot_style()
def plot_prices(path: Path, bars: pd.DataFrame, title: str) -> None:
    bars = downsample_rows(bars)
    figure = Figure(figsize=(9, 5))
    price_axes, volume_axes = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    figure.subplots_adjust(left=0.1, right=0.98, top=0.92, bottom=0.08, hspace=0.08)
    price_axes.set_title(title, fontsize=12, fontweight="bold")
    price_axes.plot(bars.index, bars["close"], linewidth=0.9, label="Close, adjusted")
    if not bars["close"].equals(bars["raw_close"]):
        price_axes.plot(bars.index, bars["raw_close"], linewidth=0.7, label="Close in the file")
        add_top_legend(price_axes, 2)
    price_axes.set_ylabel("Price")
    volume_axes.plot(bars.index, bars["volume"], color=GREY, linewidth=0.5)
    volume_axes.set_ylabel("Volume")
    volume_axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    save_figure(figure, path)


@use_plot_style()
def plot_prediction_errors(path: Path, errors: np.ndarray) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    rolling_means = pd.DataFrame(errors).rolling(len(errors) // 100 + 1, min_periods=1).mean()
    axes.plot(
        downsample_rows(rolling_means), label=["The model's prediction", "The same as last time"]
    )
    axes.set(xlabel="Step", ylabel="Mean squared error, on scaled observations", ylim=0)
    axes.set_title("Predicting the next observation", fontsize=12, fontweight="bold")
    figure.legend(loc="outside lower center", ncols=2)
    save_figure(figure, path)


def build_task_score_figure(evaluations: Mapping[str, TaskEvaluation], title: str) -> Figure:
    """Plot the mean return of each of `evaluations`, with error bars of two standard errors."""
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    axes = figure.subplots()
    means = [evaluation.mean_return for evaluation in evaluations.values()]
    standard_errors = np.array([evaluation.standard_error for evaluation in evaluations.values()])
    axes.errorbar(means, range(len(evaluations)), xerr=2 * standard_errors, fmt="o", capsize=4)
    axes.set_yticks(range(len(evaluations)), list(evaluations))
    axes.set_ylim(len(evaluations) - 0.5, -0.5)
    axes.margins(x=0.1)
    axes.set_xlabel("Mean test return, with two standard errors")
    axes.set_title(title, fontsize=12, fontweight="bold")
    return figure
