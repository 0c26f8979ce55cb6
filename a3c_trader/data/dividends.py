"""Apply a file's dividend column, and state each adjustment as shares or as cash."""

import logging
from collections.abc import Collection, Mapping

import numpy as np

from a3c_trader.data.adjustments import find_common_split_ratio, get_quoted_closes, rescale_prices
from a3c_trader.data.bar_table import BarTable
from a3c_trader.data.corporate_actions import MAX_DIVIDEND_RATIO, SPLIT_RATIO_TOLERANCE
from a3c_trader.data.ex_dates import detect_unadjusted_ex_dates
from a3c_trader.data.outliers import format_bar_location
from a3c_trader.data.rolling import shift_values

log = logging.getLogger("a3c_trader")

MAX_DENSE_DIVIDEND_COUNT = 3
# Vendors divide a dividend by the close before or after it, so their factors differ slightly.
DIVIDEND_YIELD_TOLERANCE = 0.25  # as a fraction of the yield
COMMON_RATIO_LOG_TOLERANCE = 0.002
MIN_INTEGER_ROUNDED_PRICE = 500.0  # a lower price is assumed to be rounded to cents at most


def compute_dividend_yields(bars: BarTable, source: str) -> np.ndarray:
    """Return the `dividend` column of `bars` over the previous close, or 0 if invalid or absent."""
    if "dividend" not in bars:
        return np.zeros(len(bars))
    amounts = np.nan_to_num(bars["dividend"])
    if np.count_nonzero(amounts) > max(len(bars) / 2, MAX_DENSE_DIVIDEND_COUNT):
        log.warning(
            f"{source}: its dividend column is not used, because most rows have a value. "
            "Give the cash per share on ex-dates only."
        )
        return np.zeros(len(bars))
    yields = amounts / shift_values(bars["raw_close"], fill_value=np.inf)
    if (is_invalid := (yields < 0) | (yields >= 1)).any():
        log.warning(
            f"{source}: the dividend on {format_bar_location(bars, is_invalid.argmax())} is not "
            "used, because it is negative or not below the previous close."
        )
    return np.where(is_invalid, 0.0, yields)


def apply_dividends(
    bars: BarTable, yields: np.ndarray, factor_steps: np.ndarray, is_adjusted: bool, source: str
) -> np.ndarray:
    """Back-adjust `bars` in place for the `yields` that still appear as price drops.

    `factor_steps` are the ratios, other than splits, by which the adjusted close has already
    adjusted `bars`. Return `yields` with 0 for those that the file's own closes include.
    """
    if not yields.any():
        return yields
    is_pending = yields > 0
    if "adj_close" in bars:
        rounding_errors = estimate_rounding_errors(bars)
        is_pending &= (np.log(factor_steps) <= rounding_errors) & (yields > 2 * rounding_errors)
    row_indices = np.flatnonzero(is_pending)
    ratios = 1 / (1 - yields[row_indices])
    is_unadjusted = detect_unadjusted_ex_dates(bars, row_indices, ratios, is_adjusted)
    factors = np.ones(len(bars))
    factors[row_indices[is_unadjusted] - 1] = 1 / ratios[is_unadjusted]
    rescale_prices(bars, np.cumprod(factors[::-1])[::-1])
    paid_yields = yields.copy()
    paid_yields[row_indices[~is_unadjusted]] = 0.0
    if included_count := int((~is_unadjusted).sum()):
        log.info(f"{source}: its closes already include {included_count:,} of its dividends.")
    return paid_yields


def estimate_rounding_errors(bars: BarTable) -> np.ndarray:
    """Return the largest relative step that rounding the adjusted close of `bars` can cause."""
    if "adj_close" not in bars:
        return np.full(len(bars), SPLIT_RATIO_TOLERANCE)
    closes = abs(bars["adj_close"])
    is_integer = (closes == closes.round()) & (closes >= MIN_INTEGER_ROUNDED_PRICE)
    units = np.where(is_integer, 1.0, 0.01 * (closes == closes.round(2)))
    units = np.minimum(units, shift_values(units, fill_value=0))
    return SPLIT_RATIO_TOLERANCE + units / np.fmax(closes, 0.01)


def classify_adjustments(
    bars: BarTable, splits: Mapping[int, float], yields: np.ndarray, recorded: Collection[str]
) -> dict[str, np.ndarray]:
    """Return the `split` and `dividend` columns that relate the quoted closes to those of `bars`.

    The known `splits` and dividend `yields` are taken as they are. `recorded` names the columns
    that the file has. An adjustment that they do not explain is of the kind that the file does not
    record, or else is classified by its size.
    """
    quoted_closes = get_quoted_closes(bars)
    scales = quoted_closes / bars["close"]
    ratios = np.ones(len(bars))
    ratios[list(splits)] = list(splits.values())
    residuals = shift_values(scales, fill_value=scales[0]) / scales * (1 - yields) / ratios
    tolerances = estimate_rounding_errors(bars) * np.where(yields > 0, 2, 1)
    tolerances += DIVIDEND_YIELD_TOLERANCE * yields
    residuals = np.where(abs(np.log(residuals)) > tolerances, residuals, 1.0)
    total_yields = 1 - (1 - yields) / residuals
    if "split" in recorded:
        is_cash = total_yields > 0
        for row_index in np.flatnonzero(residuals >= MAX_DIVIDEND_RATIO):
            if find_common_split_ratio(residuals[row_index], COMMON_RATIO_LOG_TOLERANCE):
                is_cash[row_index] = False  # the split column has missed it
    else:
        max_residual = 1.0 if "dividend" in recorded else MAX_DIVIDEND_RATIO
        is_cash = (total_yields > 0) & (residuals < max_residual)
    previous_closes = shift_values(quoted_closes, fill_value=0)
    return {
        "split": np.where(is_cash, ratios, ratios * residuals),
        "dividend": (np.where(is_cash, total_yields, yields) * previous_closes).round(10),
    }
