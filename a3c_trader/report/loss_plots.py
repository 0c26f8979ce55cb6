"""loss.png: plots of the training metrics of one or more runs."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from a3c_trader.plotting import COLOR_CYCLE, GREY, use_plot_style
from a3c_trader.report.plots import (
    add_legend,
    count_legend_columns,
    draw_heading,
    draw_series,
    save_figure,
)
from a3c_trader.report.series import Curve, PlotSeries, build_plot_series, join_labels

PANEL_TITLES = {
    "actor_loss": "Actor loss",
    "critic_loss": "Critic loss",
    "entropy": "Entropy",
    "total_loss": "Total loss",
    "forecast_loss": "Forecast loss",
    "reward": "Mean reward",
    "elbo": "ELBO",
    "best_value": "Highest action value",
    "validation_score": "Validation score",
}
TRANSIENT_FRACTION = 0.05  # the initial fraction of a curve that does not set the y-axis range
MAX_TRANSIENT_OVERSHOOT = 1.0  # as a multiple of the range of the remaining points

type MetricTables = Mapping[tuple[str, str], pd.DataFrame]  # by run name and ticker


def build_metric_series(tables: MetricTables, metric_name: str) -> list[PlotSeries]:
    """Return the column `metric_name` of `tables`, indexed by step.

    A run has the same colour for every metric, even if other runs lack the column.
    """
    curves = []
    for key, table in tables.items():
        rows = table.reindex(columns=["steps", metric_name]).dropna()
        curves.append(Curve(*key, rows.groupby("steps")[metric_name].last()))
    nonempty_curves = [curve for curve in curves if len(curve.values)]
    if not nonempty_curves:
        return []
    series_list = build_plot_series(curves if len(curves) <= len(COLOR_CYCLE) else nonempty_curves)
    return [series for series in series_list if series.values is not None and len(series.values)]


def merge_duplicate_tables(tables: MetricTables) -> MetricTables:
    """Drop empty `tables` and merge equal ones: a test run has a copy of its model's metrics."""
    groups: dict[bytes, list[tuple[str, str]]] = {}
    for key, table in tables.items():
        if len(table):
            groups.setdefault(table.to_numpy(float).tobytes(), []).append(key)
    return {
        (join_labels([run_name for run_name, _ in keys]), keys[0][1]): tables[keys[0]]
        for keys in groups.values()
    }


def format_metric_axes(axes: Axes, series_list: Sequence[PlotSeries]) -> None:
    """Format the step ticks of `axes`, and clip the initial transient of `series_list` in y."""
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    tables: list[pd.Series | pd.DataFrame] = [
        series.values if series.band is None else series.band for series in series_list
    ]
    steady_values = np.concatenate(
        [np.ravel(table[int(TRANSIENT_FRACTION * len(table) + 0.5) :]) for table in tables]
    )
    minimum = np.nanmin(steady_values)
    maximum = np.nanmax(steady_values)
    if not (value_range := maximum - minimum):
        return
    bottom, top = axes.get_ylim()
    overshoot = MAX_TRANSIENT_OVERSHOOT * value_range
    axes.set_ylim(max(bottom, minimum - overshoot), min(top, maximum + overshoot))


@use_plot_style()
def plot_losses(
    path: Path,
    tables: MetricTables,
    title: str,
    subtitle: str = "",
    checkpoint_step: int | None = None,
) -> None:
    """Write one subplot per metric in `tables` to `path`, with a line at any `checkpoint_step`."""
    tables = merge_duplicate_tables(tables)
    panels = {name: build_metric_series(tables, name) for name in PANEL_TITLES}
    panels = {name: series_list for name, series_list in panels.items() if series_list}
    if not panels:
        return
    legend_series = max(panels.values(), key=len) if len(tables) > 1 else []
    legend_height = 0.0
    if legend_series:
        legend_row_count = math.ceil(len(legend_series) / count_legend_columns(legend_series))
        legend_height = 0.2 * legend_row_count + 0.1
    row_count = math.ceil(len(panels) / 2)
    height = 2.6 * row_count + 1.1 + legend_height
    figure = Figure(figsize=(10, height))
    grid = figure.subplots(row_count, 2, squeeze=False).ravel()
    bottom = (0.55 + legend_height) / height
    figure.subplots_adjust(0.08, bottom, 0.98, 1 - 0.95 / height, wspace=0.18, hspace=0.42)
    draw_heading(figure, 0.08, title, subtitle)
    for axes, (name, series_list) in zip(grid, panels.items(), strict=False):
        lines = draw_series(axes, series_list)
        format_metric_axes(axes, series_list)
        axes.set(title=PANEL_TITLES[name], xlabel="Agent steps")
        if series_list is legend_series:
            add_legend(figure, lines, series_list)
        if checkpoint_step is not None:
            axes.axvline(checkpoint_step, color=GREY, linestyle=":")
    for axes in grid[len(panels) :]:
        axes.remove()
    save_figure(figure, path)
