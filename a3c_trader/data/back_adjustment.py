"""Apply a file's adjusted close, rolls, splits and dividends in order, each of them once."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from a3c_trader.data import adjustments, dividends, rolls
from a3c_trader.data.adjusted_close import apply_adjusted_close, select_splits_in_steps
from a3c_trader.data.bar_table import BarTable
from a3c_trader.data.instruments import DERIVATIVE_MARKET_TYPES
from a3c_trader.data.symbols import can_split

SAME_SPLIT_LOG_TOLERANCE = 0.02

type Splits = Mapping[int, float]  # new shares per old share, by the row index of the ex-date


class AdjustmentOptions(NamedTuple):
    """The arguments of `clean_bars` with the same names."""

    is_adjusted: bool
    is_universe: bool
    skip_applied_splits: bool


def adjust_prices(
    bars: BarTable,
    row_range: range,
    code: str,
    market_type: str,
    declared_splits: Splits,
    recorded_splits: Splits,
    options: AdjustmentOptions,
    source: str,
) -> dict[str, np.ndarray]:
    """Back-adjust `bars` in place, and return its corporate action columns, if any.

    `declared_splits` come from --split, and override the file's `recorded_splits` on the same row.
    """
    steps = apply_adjusted_close(bars, row_range, recorded_splits, source, options.is_universe)
    if market_type == "futures" or rolls.has_futures_contracts(bars):
        is_back_adjusted = steps is not None and not np.allclose(bars["close"], bars["raw_close"])
        rolls.adjust_for_rolls(
            bars, row_range, code, options.is_adjusted or is_back_adjusted, source
        )
    factor_steps = np.ones(len(bars)) if steps is None else steps
    factor_splits = select_splits_in_steps(recorded_splits, factor_steps) | {
        row_index: ratio
        for row_index, ratio in declared_splits.items()
        if ratio != 1 and is_same_split(ratio, factor_steps[row_index])
    }
    splits = apply_known_splits(
        bars,
        row_range,
        declared_splits,
        recorded_splits,
        factor_splits,
        options._replace(is_adjusted=options.is_adjusted or steps is not None),
        source,
    )
    factor_steps[list(factor_splits)] /= list(factor_splits.values())
    yields = dividends.compute_dividend_yields(bars, source)
    yields = dividends.apply_dividends(bars, yields, factor_steps, options.is_adjusted, source)
    if can_split(code, market_type) and not options.is_adjusted:
        adjustments.validate_overnight_gaps(bars, row_range, declared_splits, market_type, source)
    if "adj_volume" in bars:
        volumes = abs(bars["adj_volume"])
        bars["volume"] = np.where(np.isnan(volumes), bars["volume"], volumes)
    is_rescaled = "real_close" in bars or (bars["close"] != bars["raw_close"]).any()
    if market_type in DERIVATIVE_MARKET_TYPES or not is_rescaled:
        return {}
    return dividends.classify_adjustments(bars, splits, yields, bars.columns)


def is_same_split(ratio: float, other_ratio: float) -> bool:
    """Return whether `other_ratio` is `ratio`, apart from rounding and a dividend."""
    is_near = abs(np.log(ratio / other_ratio)) < SAME_SPLIT_LOG_TOLERANCE
    return bool(is_near) and adjustments.is_gap_reduced(ratio, 1 / other_ratio)


def apply_known_splits(
    bars: BarTable,
    row_range: range,
    declared_splits: Splits,
    recorded_splits: Splits,
    factor_splits: Splits,
    options: AdjustmentOptions,
    source: str,
) -> dict[int, float]:
    """Apply the recorded and declared splits that `bars` still shows as gaps.

    The adjusted close has applied `factor_splits`. Return all splits between the quoted closes.
    """
    recorded_splits = omit_rows(recorded_splits, factor_splits)
    gap_splits = adjustments.find_unapplied_splits(bars, recorded_splits, options.is_adjusted)
    source_splits = omit_rows(recorded_splits, gap_splits)  # already applied to the raw closes
    adjustments.add_quoted_closes(bars, source_splits)
    applied_splits = source_splits | dict(factor_splits)
    declared_splits = {
        row_index: ratio
        for row_index, ratio in declared_splits.items()
        if not is_same_split(ratio, applied_splits.get(row_index, 1.0))
    }
    gap_splits = {
        row_index: ratio
        for row_index, ratio in omit_rows(gap_splits, declared_splits).items()
        if row_index < row_range.stop
    }
    adjustments.apply_recorded_splits(bars, gap_splits, source)
    if options.skip_applied_splits:
        declared_splits = adjustments.find_unapplied_splits(bars, declared_splits)
    adjustments.apply_declared_splits(bars, declared_splits, source)
    return applied_splits | gap_splits | declared_splits


def omit_rows(splits: Splits, omitted_splits: Splits) -> dict[int, float]:
    return {index: ratio for index, ratio in splits.items() if index not in omitted_splits}
