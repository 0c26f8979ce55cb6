"""Detect splits and adjust prices for them, so that none is recorded as a gain or a loss.

A split ratio is new shares per old share. A `*_splits` mapping is keyed by the row index of the
first bar after the split. `row_range` is the requested date range; earlier rows are warm-up.
"""

import logging
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np
import pandas as pd

from a3c_trader.data import outliers
from a3c_trader.data.bar_table import BarTable
from a3c_trader.data.ex_dates import detect_unadjusted_ex_dates
from a3c_trader.data.outliers import (
    MAX_KOREAN_PRICE_RATIO,
    MAX_PRICE_RATIO,
    PRICE_COLUMNS,
    format_currency_unit_hint,
    format_truncated_list,
)
from a3c_trader.data.rolling import shift_values
from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.data.volume import MIN_VOLUME_SPIKE_RATIO, compute_relative_volume
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")

MAX_NORMAL_LOG_GAP = 0.1
# An overnight gap outside these (lower, upper) bounds may be a split.
GAP_RATIO_BOUNDS = (0.55, MAX_PRICE_RATIO)
KOREAN_GAP_RATIO_BOUNDS = (2 - MAX_KOREAN_PRICE_RATIO, MAX_KOREAN_PRICE_RATIO)
COMMON_SPLIT_RATIOS = np.array(
    [5 / 4, 4 / 3, 1.5, 2.5, *range(2, 11), 12, *range(15, 45, 5), 50, 100, 200, 250, 500, 1000]
)
MAX_GENUINE_GAP_RATIO = 5.0
MIN_INTEGER_GAP_VOLUME_RATIO = 8.0  # relative volume that confirms a gap near an integer ratio


class SplitError(UserError):
    """Raised for gaps that may be splits. `suggested_splits` are DATE:RATIO values for --split."""

    def __init__(self, message: str, suggested_splits: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.suggested_splits = suggested_splits


def compute_overnight_gaps(bars: BarTable) -> np.ndarray:
    """Return abs(open / previous close) for each of `bars`, or NaN where either price is 0."""
    opens = bars["open"]
    previous_closes = shift_values(bars["close"])
    return abs(opens / np.where((opens == 0) | (previous_closes == 0), np.nan, previous_closes))


def rescale_prices(bars: BarTable, factors: np.ndarray | float) -> None:
    """Multiply the prices in `bars` by `factors` in place, preserving the traded value."""
    for column in PRICE_COLUMNS:
        bars[column] = bars[column] * factors
    bars["traded"] = bars["traded"] / factors


def compute_suffix_products(ratios: Mapping[int, float], row_count: int) -> np.ndarray:
    """Return, for each of `row_count` rows, the product of `ratios` at greater row indices."""
    factors = np.ones(row_count + 1)
    factors[list(ratios)] = list(ratios.values())
    return np.cumprod(factors[:0:-1])[::-1]


def apply_splits(bars: BarTable, splits: Mapping[int, float]) -> None:
    """Back-adjust the prices and volumes in `bars` for `splits`, in place."""
    if splits:
        cumulative_ratios = compute_suffix_products(splits, len(bars))
        rescale_prices(bars, 1 / cumulative_ratios)
        bars["volume"] = bars["volume"] * cumulative_ratios


def map_splits_to_rows(
    bars: BarTable, splits_by_date: Mapping[pd.Timestamp, float]
) -> dict[int, float]:
    """Return `splits_by_date` keyed by the index of the first of `bars` on or after each date.

    A split without bars on both sides is omitted.
    """
    splits = {int(bars.index.searchsorted(date)): ratio for date, ratio in splits_by_date.items()}
    return {row_index: ratio for row_index, ratio in splits.items() if 0 < row_index < len(bars)}


def find_common_split_ratio(ratio: float, log_tolerance: float) -> float | None:
    """Return the common split or reverse split ratio within `log_tolerance` of `ratio`, or None."""
    candidates = np.append(COMMON_SPLIT_RATIOS, 1 / COMMON_SPLIT_RATIOS)
    distances = abs(np.log(candidates / ratio))
    return float(candidates[distances.argmin()]) if distances.min() < log_tolerance else None


def is_gap_reduced(split_ratio: float, gap: float) -> bool:
    """Return whether adjusting `gap` by `split_ratio` brings it closer to 1."""
    return bool(abs(np.log(gap * split_ratio)) < abs(np.log(gap)))


def find_unapplied_splits(
    bars: BarTable, splits: Mapping[int, float], is_adjusted: bool = False
) -> dict[int, float]:
    """Return the `splits` that still appear as overnight gaps in `bars`."""
    if not splits:
        return {}
    gaps = compute_overnight_gaps(bars)
    row_indices = sorted(splits)
    # A small split resembles a normal gap, so the earlier splits count as evidence for it.
    is_unadjusted = detect_unadjusted_ex_dates(
        bars, np.array(row_indices), np.array([splits[index] for index in row_indices]), is_adjusted
    )
    return {
        row_index: splits[row_index]
        for row_index, has_gap in zip(row_indices, is_unadjusted, strict=True)
        if (
            is_gap_reduced(splits[row_index], gaps[row_index])
            if abs(np.log(splits[row_index])) > MAX_NORMAL_LOG_GAP
            else has_gap
        )
    }


def add_quoted_closes(bars: BarTable, applied_splits: Mapping[int, float]) -> None:
    """Add a `real_close` column to `bars` that reverses the source's `applied_splits`.

    Yahoo adjusts even its raw close for splits, so the quoted close must be reconstructed.
    """
    if applied_splits:
        cumulative_ratios = compute_suffix_products(applied_splits, len(bars))
        bars["real_close"] = (bars["raw_close"] * cumulative_ratios).round(8)


def get_quoted_closes(bars: BarTable | pd.DataFrame) -> np.ndarray:
    """Return the closes of `bars` as quoted on their dates, or the raw closes if not known."""
    name = next(name for name in ("real_close", "raw_close", "close") if name in bars)
    closes = bars[name]
    return closes if isinstance(closes, np.ndarray) else closes.to_numpy()


def apply_recorded_splits(
    bars: BarTable, unapplied_splits: Mapping[int, float], source: str
) -> None:
    """Apply and log the `unapplied_splits` from the file's split column."""
    for row_index, ratio in unapplied_splits.items():
        date_text = format_timestamp(bars.index[row_index])
        log.info(f"{source}: applied its split of {ratio:g} for 1 on {date_text}.")
    apply_splits(bars, unapplied_splits)


def apply_declared_splits(
    bars: BarTable, declared_splits: Mapping[int, float], source: str
) -> None:
    """Apply `declared_splits` from --split. Raise UserError if one would enlarge its gap."""
    for row_index, ratio in declared_splits.items():
        gap = compute_overnight_gaps(bars.select_rows(slice(row_index - 1, row_index + 1)))[1]
        if abs(np.log(gap * ratio)) > max(abs(np.log(gap)), MAX_NORMAL_LOG_GAP):
            raise UserError(
                f"{source} moves x{gap:.3g} on {format_timestamp(bars.index[row_index])}, "
                f"which is no {ratio:g}-for-1 split. "
                "Check --split, or restrict it to one code with DATE:RATIO:CODE."
            )
    apply_splits(bars, declared_splits)


def validate_overnight_gaps(
    bars: BarTable,
    row_range: range,
    declared_splits: Mapping[int, float],
    market_type: str,
    source: str,
) -> None:
    """Raise SplitError for the gaps in `row_range` that may be splits.

    Such gaps before `row_range` are applied to `bars` as splits.
    """
    gaps = compute_overnight_gaps(bars)
    has_daily_limit = outliers.compute_daily_limit_mask(bars, market_type)
    lower_bounds, upper_bounds = (
        np.where(has_daily_limit, *bounds)
        for bounds in zip(KOREAN_GAP_RATIO_BOUNDS, GAP_RATIO_BOUNDS, strict=True)
    )
    is_out_of_bounds = (gaps < lower_bounds) | (gaps > upper_bounds)
    warm_up_splits = {}
    candidate_indices = []
    for row_index in np.flatnonzero(is_out_of_bounds[: row_range.stop]).tolist():
        if declared_splits.get(row_index) == 1:
            continue
        date_text = format_timestamp(bars.index[row_index])
        gap = gaps[row_index]
        # Korean bonus issues also cause volume spikes, so a spike does not exclude a split there.
        if (
            market_type != "krx"
            and row_index not in declared_splits
            and is_gap_confirmed_by_volume(bars, row_index, gap)
        ):
            log.info(f"{source}: a volume spike shows that the x{gap:.3g} on {date_text} was real.")
        elif row_index > row_range.start:
            candidate_indices.append(row_index)
        else:
            log.info(f"{source}: treated the jump on {date_text}, before the range, as a split.")
            warm_up_splits[row_index] = 1 / gap
    if candidate_indices:
        raise build_split_error(bars, gaps, candidate_indices, source)
    apply_splits(bars, warm_up_splits)


def build_split_error(
    bars: BarTable, gaps: np.ndarray, row_indices: Sequence[int], source: str
) -> SplitError:
    """Return an error that lists the `gaps` at `row_indices`, with a --split value for each."""
    gap_descriptions = []
    flag_hints = []
    suggested_splits = []
    for row_index in row_indices:
        date = bars.index[row_index]
        gap = gaps[row_index]
        ratio_text = format_split_ratio(1 / gap)
        gap_descriptions.append(
            f"x{gap:.3g} on {format_timestamp(date)} "
            f"(from {bars['close'][row_index - 1]:,.8g} "
            f"to {bars['open'][row_index]:,.8g}{format_currency_unit_hint(gap)})"
        )
        flag_hints.append(f"{date:%Y-%m-%d}:RATIO (about {ratio_text})")
        suggested_splits.append(f"{date:%Y-%m-%d}:{ratio_text}")
    return SplitError(
        f"{source} jumps {format_truncated_list(gap_descriptions, ', ')}, like an unadjusted "
        f"split. Declare "
        f"{'each' if len(row_indices) > 1 else 'it'} with --split "
        f"{format_truncated_list(flag_hints, ' ')}. "
        "A ratio of 1 says that the move was real, and --adjusted that all of them were.",
        suggested_splits,
    )


def is_gap_confirmed_by_volume(bars: BarTable, row_index: int, gap: float) -> bool:
    """Return whether a volume spike at `row_index` shows that `gap` is not a split.

    A split changes either the traded quantity or the traded value. News increases both.
    """
    magnitude = max(gap, 1 / gap)
    if magnitude > MAX_GENUINE_GAP_RATIO or find_common_split_ratio(magnitude, 0.025):
        return False
    recent_bars = bars.select_rows(slice(max(row_index - 20, 0), row_index + 1))
    is_near_integer = abs(np.log(magnitude / round(magnitude))) < MAX_NORMAL_LOG_GAP
    threshold = MIN_INTEGER_GAP_VOLUME_RATIO if is_near_integer else MIN_VOLUME_SPIKE_RATIO
    quantities = recent_bars["traded"]
    traded_values = quantities * recent_bars["close"]
    return all(
        compute_relative_volume(volumes)[-1] >= threshold for volumes in (quantities, traded_values)
    )


def format_split_ratio(ratio: float) -> str:
    """Return `ratio` rounded and formatted for --split, such as 50, 3/2 or 1/30."""
    ratio = find_common_split_ratio(ratio, 0.05) or ratio
    magnitude = max(ratio, 1 / ratio)
    fraction = Fraction(float(magnitude)).limit_denominator(5 if magnitude < 3 else 1)
    return str(fraction if ratio > 1 else 1 / fraction)
