"""Plot series for the images and the HTML report, aggregated so that each has a legend entry."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from a3c_trader.plotting import BLACK, BLUE, BROWN, COLOR_CYCLE

MAX_LINE_POINTS = 4000
MAX_BAND_COUNT = 6
MAX_BAND_POINTS = 500
MAX_LABEL_LENGTH = 40
MAX_INDEX_LABEL_LENGTH = 30  # it shares a legend's line with four others
MAX_MERGED_LABELS = 5
COINCIDENCE_TOLERANCE = 0.03  # as a fraction of two curves' range: a few line widths


class PlotSeries(NamedTuple):
    label: str
    colour: str
    values: pd.Series | None
    band: pd.DataFrame | None = None  # two columns: the lower and the upper bound
    is_dashed: bool = False


class Curve(NamedTuple):
    run_name: str
    code: str
    values: pd.Series


def downsample_rows(
    table: pd.Series | pd.DataFrame, max_rows: int = MAX_LINE_POINTS
) -> pd.Series | pd.DataFrame:
    """Return at most `max_rows` evenly spaced rows of `table`, including the first and last."""
    return table.iloc[np.linspace(0, len(table) - 1, min(len(table), max_rows)).astype(int)]


def truncate_label(label: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Replace the middle of `label` with an ellipsis if it is longer than `max_length`."""
    half_length = max_length // 2
    if len(label) <= max_length:
        return label
    return f"{label[: half_length - 1]}…{label[-half_length:]}"


def compute_cumulative_returns(equity: pd.Series) -> pd.Series:
    return equity / equity.iloc[0] - 1


def build_index_series(label: str, equity: pd.Series) -> PlotSeries:
    return PlotSeries(
        truncate_label(label, MAX_INDEX_LABEL_LENGTH),
        BROWN,
        compute_cumulative_returns(equity),
        is_dashed=True,
    )


def are_curves_coincident(first: pd.Series | None, second: pd.Series | None) -> bool:
    """Return whether `first` and `second` have equal indexes and approximately equal values."""
    if first is None or second is None or not first.index.equals(second.index):
        return False
    values = np.array([first, second], float)
    return bool(np.abs(values[0] - values[1]).max() <= COINCIDENCE_TOLERANCE * np.ptp(values))


def join_labels(labels: Sequence[str]) -> str:
    """Return one legend label for the coincident curves with these `labels`."""
    if len(labels) > MAX_MERGED_LABELS:
        return f"{truncate_label(labels[0])} = {len(labels) - 1:,} coinciding curves"
    return " = ".join(map(truncate_label, labels))


def merge_coincident_series(series_list: Sequence[PlotSeries]) -> list[PlotSeries]:
    """Keep the first of every group of coincident series in `series_list`, and join the labels."""
    groups: list[list[PlotSeries]] = []
    for series in series_list:
        matches = (
            group for group in groups if are_curves_coincident(group[0].values, series.values)
        )
        if series.band is None and (group := next(matches, None)):
            group.append(series)
        else:
            groups.append([series])
    return [
        group[0]._replace(label=join_labels([series.label for series in group])) for group in groups
    ]


def aggregate_curves(label: str, colour: str, curves: Sequence[pd.Series]) -> PlotSeries:
    """Return the median of `curves`, with a band from their minimum to their maximum."""
    if len(curves) == 1:
        return PlotSeries(label, colour, curves[0])
    indexes = [downsample_rows(curve, MAX_BAND_POINTS).index for curve in curves]
    union_index = pd.Index(np.unique(np.concatenate(indexes)))
    common_index = downsample_rows(union_index.to_series(), MAX_BAND_POINTS).index
    table = pd.concat([curve.reindex(common_index, method="ffill") for curve in curves], axis=1)
    band = pd.concat([table.min(axis=1), table.max(axis=1)], axis=1)
    return PlotSeries(label, colour, table.median(axis=1), band)


def build_plot_series(curves: Sequence[Curve]) -> list[PlotSeries]:
    """Return a line for each of `curves`, or a band for each ticker if colors run out.

    With more than `MAX_BAND_COUNT` tickers, a single band covers all the curves.
    """
    if len(curves) <= len(COLOR_CYCLE):
        return [
            PlotSeries(curve.run_name, colour, curve.values)
            for curve, colour in zip(curves, COLOR_CYCLE, strict=False)
        ]
    values_by_code: dict[str, list[pd.Series]] = {}
    for curve in curves:
        values_by_code.setdefault(curve.code, []).append(curve.values)
    if len(values_by_code) > MAX_BAND_COUNT:
        label = f"{len(curves):,} runs: median and range"
        return [aggregate_curves(label, BLUE, [curve.values for curve in curves])]
    return [
        aggregate_curves(f"{code}: median and range of {len(group):,}", colour, group)
        for (code, group), colour in zip(values_by_code.items(), COLOR_CYCLE, strict=False)
    ]


def build_comparison_series(
    equity_curves: Sequence[Curve], baseline_equity: Mapping[str, pd.Series], baseline_label: str
) -> list[PlotSeries]:
    """Return the cumulative returns of `equity_curves`, and of `baseline_equity` as dashed lines.

    A run that coincides with its ticker's baseline appears only in the label of that baseline.
    """
    baseline_returns = {
        code: compute_cumulative_returns(equity) for code, equity in baseline_equity.items()
    }
    coincident_runs: dict[str, list[str]] = {code: [] for code in baseline_returns}
    curves = []
    for curve in equity_curves:
        returns = compute_cumulative_returns(curve.values)
        if are_curves_coincident(returns, baseline_returns[curve.code]):
            coincident_runs[curve.code].append(curve.run_name)
        else:
            curves.append(curve._replace(values=returns))
    series_list = build_plot_series(curves)
    if len(baseline_returns) == 1 or len(baseline_returns) > MAX_BAND_COUNT:
        run_names = [name for names in coincident_runs.values() for name in names]
        if len(baseline_returns) == 1:
            label = join_labels([baseline_label, *run_names])
        else:
            suffix = f" ({len(run_names):,} runs only held)" if run_names else ""
            label = f"{baseline_label}, median{suffix}"
        median = aggregate_curves(label, BLACK, list(baseline_returns.values()))
        return [*merge_coincident_series(series_list), median._replace(band=None, is_dashed=True)]
    # A baseline has the colour of its ticker's first series, or else an unused one.
    codes = [curve.code for curve in curves]
    if len(series_list) != len(curves):
        codes = list(dict.fromkeys(codes))
    codes += [code for code in baseline_returns if code not in codes]
    return merge_coincident_series(series_list) + [
        PlotSeries(
            join_labels([f"{baseline_label} {code}", *coincident_runs[code]]),
            COLOR_CYCLE[codes.index(code) % len(COLOR_CYCLE)],
            returns,
            is_dashed=True,
        )
        for code, returns in baseline_returns.items()
    ]
