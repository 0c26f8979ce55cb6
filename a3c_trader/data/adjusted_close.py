"""Validate a file's adjusted close, and scale its bars by it."""

import logging
from collections.abc import Mapping

import numpy as np
import pandas as pd

from a3c_trader.data import outliers
from a3c_trader.data.adjustments import (
    compute_overnight_gaps,
    compute_suffix_products,
    find_common_split_ratio,
    is_gap_reduced,
    rescale_prices,
)
from a3c_trader.data.bar_table import BarTable
from a3c_trader.data.outliers import format_bar_location

log = logging.getLogger("a3c_trader")

MAX_DIVIDEND_LOG_STEP = 0.2  # a larger step in the adjustment factor is a split or a data error
MAX_ADJUSTMENT_OUTLIER_COUNT = 5  # with more, the whole adjusted close column is rejected
MIN_ADJUSTMENT_FACTOR = 1e-4


def apply_adjusted_close(
    bars: BarTable,
    row_range: range,
    recorded_splits: Mapping[int, float],
    source: str,
    is_universe: bool,
) -> np.ndarray | None:
    """Scale `bars` in place by adjusted close / raw close, if that is valid in `row_range`.

    Return each bar's factor over the previous bar's, or None if `bars` was not scaled. If
    `is_universe`, an error affects only the bars from its date on.
    """
    if "adj_close" not in bars or not (abs(bars["adj_close"]) > 0).any():
        return None
    start = row_range.start
    stop = row_range.stop
    factors = (pd.Series(bars["adj_close"]).replace(0, np.nan) / bars["raw_close"]).ffill().bfill()
    is_outlier = outliers.detect_adjustment_outliers(factors)
    outlier_indices = start + np.flatnonzero(is_outlier[start:stop])
    factors = factors.mask(is_outlier).ffill()
    is_invalid = ~(np.isfinite(factors) & (factors > 0)).to_numpy()
    if is_universe:
        is_invalid[start:] = np.maximum.accumulate(is_invalid[start:])
    else:
        is_invalid[outlier_indices] |= len(outlier_indices) > MAX_ADJUSTMENT_OUTLIER_COUNT
    factors = factors.mask(is_invalid).ffill().bfill()

    factor_steps = (factors / factors.shift()).fillna(1.0).to_numpy()
    gaps = compute_overnight_gaps(bars)
    is_spurious = abs(np.log(gaps * factor_steps)) > abs(np.log(gaps)) + MAX_DIVIDEND_LOG_STEP
    spurious_steps = {
        row_index: factor_steps[row_index]
        for row_index in np.flatnonzero(is_spurious[:stop]).tolist()
    }
    factor_steps = np.where(is_spurious, 1.0, factor_steps)
    is_spurious[: start + 1] = False  # these affect only the warm-up, and are cancelled below
    is_unusable = not factors.iloc[start:stop].max() >= MIN_ADJUSTMENT_FACTOR
    is_invalid |= is_unusable
    if (has_error := (is_invalid | is_spurious)[start:stop]).any():
        error_index = start + has_error.argmax()
        reason = "jumps while the close does not" if is_spurious[error_index] else "is invalid"
        is_rejected = is_unusable or not is_universe
        log.warning(
            f"{source}: its adjusted close {reason} on {format_bar_location(bars, error_index)}, "
            f"so the plain prices are used{'' if is_rejected else ' there'}."
        )
        if is_rejected:
            return None
    outliers.report_adjusted_close_outliers(bars, outlier_indices, source, is_universe)
    rescale_prices(bars, factors.to_numpy() * compute_suffix_products(spurious_steps, len(bars)))

    # A dividend does not change the share count, so only a split's step rescales the volume.
    large_step_indices = np.flatnonzero(abs(np.log(factor_steps)) > MAX_DIVIDEND_LOG_STEP).tolist()
    splits = {
        row_index: find_common_split_ratio(factor_steps[row_index], 0.02) or 1.0
        for row_index in large_step_indices
    }
    splits |= select_splits_in_steps(recorded_splits, factor_steps)
    bars["volume"] = bars["volume"] * compute_suffix_products(splits, len(bars))
    return factor_steps


def select_splits_in_steps(
    splits: Mapping[int, float], factor_steps: np.ndarray
) -> dict[int, float]:
    """Return the `splits` for which the adjustment factor's `factor_steps` account."""
    return {
        row_index: ratio
        for row_index, ratio in splits.items()
        if is_gap_reduced(ratio, 1 / factor_steps[row_index])
    }
