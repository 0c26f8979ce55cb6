"""Detection of direction signs: in Kiwoom exports, a minus marks a price decline."""

import numpy as np
import pandas as pd

from a3c_trader.data.readers.column_names import OHLC_COLUMNS


def has_direction_signs(rows: pd.DataFrame, has_plus_signs: bool, is_korean: bool) -> bool:
    """Return whether the minus signs in `rows` mark declines, not negative prices or typos."""
    if not any((rows[name].to_numpy() < 0).any() for name in OHLC_COLUMNS if name in rows):
        return False
    prices = rows.filter(OHLC_COLUMNS)
    prices = prices.where(prices != 0).dropna(how="all").sort_index(kind="stable")
    is_negative = prices < 0
    absolute_prices = prices.abs()
    is_negative_row = is_negative.any(axis=1)
    absolute_valid_fraction = compute_valid_bar_fraction(absolute_prices[is_negative_row])
    signed_valid_fraction = compute_valid_bar_fraction(prices[is_negative_row])
    if absolute_valid_fraction < max(signed_valid_fraction, 0.9):
        return False
    if (prices > 0).any(axis=None):
        if has_sign_changes_near_zero(prices):
            return False
        is_frequent = is_negative_row.sum() >= max(len(prices) / 3, 4)
        return (
            has_plus_signs
            or is_frequent
            or is_sign_consistent_with_returns(is_negative, absolute_prices)
        )
    # All prices are negative. If they were real, the low would have the largest absolute value.
    return absolute_valid_fraction > signed_valid_fraction or is_korean


def compute_valid_bar_fraction(bars: pd.DataFrame) -> float:
    """Return the fraction of `bars` whose high is the row maximum and whose low is the minimum."""
    if "high" not in bars or "low" not in bars:
        return 1.0
    is_invalid = (bars["high"] < bars.max(axis=1)) | (bars["low"] > bars.min(axis=1))
    return 1 - is_invalid.mean()


def has_sign_changes_near_zero(prices: pd.DataFrame) -> bool:
    """Return whether `prices` change sign near zero, as prices that become negative do.

    The median absolute price after a sign change must be below 5 times the mean absolute change.
    """
    values = prices.to_numpy().ravel()
    values = values[~np.isnan(values)]
    is_sign_change = np.diff(values < 0)
    return bool(np.median(abs(values[1:][is_sign_change])) < 5 * abs(np.diff(abs(values))).mean())


def is_sign_consistent_with_returns(
    is_negative: pd.DataFrame, absolute_prices: pd.DataFrame
) -> bool:
    """Return whether `is_negative` marks the `absolute_prices` below the previous day's close.

    The two masks must have an intersection over union above 0.8, and more than one common element.
    """
    dates = absolute_prices.index.normalize()
    daily_closes = absolute_prices.iloc[:, -1].groupby(dates).last()
    previous_closes = daily_closes.shift().reindex(dates).to_numpy()[:, None]
    is_decline = absolute_prices.to_numpy() < previous_closes
    has_minus = is_negative.to_numpy() & ~np.isnan(previous_closes)
    return bool((is_decline & has_minus).sum() > max(0.8 * (is_decline | has_minus).sum(), 1))
