"""Derive traded quantities, halts and volume spikes from a file's volume column."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from a3c_trader.data import rolling
from a3c_trader.data.rolling import shift_values

# A multiple of the median volume. News causes such a spike, and a data error does not.
MIN_VOLUME_SPIKE_RATIO = 3.0
MIN_CHANGE_COUNT = 10  # a series that has changed this often does not repeat a bar by chance
# Flat bars with volume are stale if they recur in a code whose other bars are wide.
STALE_WINDOW_BARS = 100
MIN_STALE_RUN_COUNT = 5
MIN_STALE_MEAN_RANGE = 0.005  # as a fraction of the price


def compute_cumulative_any(mask: np.ndarray) -> np.ndarray:
    """Return a mask that is True from the first True element of `mask` onward."""
    result = mask.copy()
    if mask.any():
        result[mask.argmax() :] = True  # np.maximum.accumulate is five times slower
    return result


def mask_unrecorded_volume(volumes: np.ndarray) -> np.ndarray:
    """Return `volumes` with NaN before the file starts to record volume, where 0 means unknown."""
    is_positive = volumes > 0
    # Recording starts at two consecutive positive values, so an isolated value is ignored.
    is_recorded = compute_cumulative_any(is_positive & shift_values(is_positive, fill_value=True))
    return np.where(is_recorded, volumes, np.nan)


def compute_volume_columns(
    columns: Mapping[str, np.ndarray], is_close_only: np.ndarray, has_real_volume: bool
) -> dict[str, np.ndarray]:
    """Return `volume` for the features, and `traded` and `halted`, which have no look-ahead.

    `is_close_only` marks the bars in `columns` whose open, high and low were missing.
    """
    closes = columns["close"]
    unknown_volumes = np.full(len(closes), np.nan)
    volumes = abs(columns.get("volume", columns.get("adj_volume", unknown_volumes)))
    quantities = mask_unrecorded_volume(volumes) if has_real_volume else unknown_volumes
    is_unchanged = closes == shift_values(closes)
    is_flat_without_volume = (
        (columns["high"] == columns["low"]) & (volumes == 0) & compute_cumulative_any(volumes > 0)
    )
    is_halted = (quantities == 0) | (is_unchanged & is_flat_without_volume & has_real_volume)
    if "tick_volume" in columns and not (volumes > 0).any():
        volumes = abs(columns["tick_volume"])
    is_halted |= is_unchanged & is_close_only & ~(volumes > 0)
    if is_unchanged.any() and "change" not in columns:  # an exchange's own records are not stale
        is_halted |= detect_stale_bars(columns, volumes)
    return {"volume": np.fmax(volumes, 0.0), "traded": quantities, "halted": is_halted}


def detect_stale_bars(columns: Mapping[str, np.ndarray], volumes: np.ndarray) -> np.ndarray:
    """Return a mask of the bars in `columns` that a vendor has filled from the previous bar.

    Such a bar repeats the previous bar's prices or its close. With a volume of its own it could be
    a real one, so it is stale only if such bars recur.
    """
    opens, highs, lows, closes = (columns[name] for name in ("open", "high", "low", "close"))
    previous_closes = shift_values(closes)
    is_unchanged = closes == previous_closes
    is_flat = is_unchanged & (opens == closes) & (highs == lows)
    is_repeated = np.logical_and.reduce(
        [values == shift_values(values) for values in (opens, highs, lows, closes)]
    )
    has_same_volume = volumes == shift_values(volumes)
    has_copied_volume = (
        has_same_volume & (volumes > 0) & (np.cumsum(~has_same_volume) > MIN_CHANGE_COUNT)
    )
    has_moved = np.cumsum(~is_unchanged) > MIN_CHANGE_COUNT
    is_copied = (is_flat | is_repeated) & has_moved & (np.isnan(volumes) | has_copied_volume)

    run_ends = np.cumsum(~is_flat & shift_values(is_flat, fill_value=False))
    run_counts = run_ends - shift_values(run_ends, STALE_WINDOW_BARS, 0)
    ranges = np.fmax(highs - lows, abs(closes - previous_closes)) / np.fmax(abs(closes), 1e-12)
    is_wide = rolling.compute_mean(ranges, STALE_WINDOW_BARS) > MIN_STALE_MEAN_RANGE
    return is_copied | (is_flat & (volumes > 0) & (run_counts >= MIN_STALE_RUN_COUNT) & is_wide)


def compute_relative_volume(volumes: np.ndarray) -> np.ndarray:
    """Return `volumes` over the median positive volume of the previous 20 bars, NaN if unknown."""
    positive_volumes = pd.Series(np.where(volumes > 0, volumes, np.nan))
    return volumes / shift_values(positive_volumes.rolling(20, min_periods=3).median().to_numpy())
