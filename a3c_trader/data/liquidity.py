"""Estimate the bid-ask spread, the market depth and locked price limits from bars.

An estimate for a bar's fill uses only earlier bars, unless its docstring says otherwise.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numba import njit

from a3c_trader.data import rolling
from a3c_trader.data.bar_arrays import get_column_values
from a3c_trader.data.rolling import shift_values

SPREAD_WINDOWS = (64, 128, 256, 1024, 4096)  # in bars: short for low lag, long for high power
SPREAD_PERSISTENCE_BARS = 128  # an estimate persists through a temporary loss of significance
MIN_SAMPLE_FRACTION = 1 / 3  # of the bars in a window
MIN_SPREAD_T_STATISTIC = 4.0  # a lower threshold would charge liquid markets for noise
MIN_STALE_SPREAD_T_STATISTIC = 3.0  # lower, as bid-ask bounce between stale opens is exploitable
MIN_WEAK_SPREAD_T_STATISTIC = 1.0  # not charged as a cost, but excluded from timing returns
MAX_CLIPPED_RETURN = 0.2  # returns are clipped so that one crash does not dominate an estimate
LIQUIDITY_WINDOW_BARS = 21
TRADED_VALUE_WINDOW_BARS = 63
RANGE_TO_STD_RATIO = 1.6  # the mean high-low range of a random walk, in standard deviations
MIN_DAILY_LIMIT_FRACTION = 0.04  # no exchange's daily limit on stocks is much lower
KOREAN_DAILY_LIMITS = {"1900-01-01": 0.15, "2015-06-15": 0.30}


def get_previous_values(values: np.ndarray) -> np.ndarray:
    """Return the previous element for each of `values`, repeating the first."""
    return np.concatenate([values[:1], values[:-1]])


def get_next_values(values: np.ndarray) -> np.ndarray:
    """Return the next element for each of `values`, repeating the last."""
    return np.concatenate([values[1:], values[-1:]])


class HalfSpread(NamedTuple):
    """Half of each bar's bid-ask spread as a fraction of the price, or 0 if not significant."""

    significant: np.ndarray
    weakly_significant: np.ndarray  # with `MIN_WEAK_SPREAD_T_STATISTIC` for stale opens


def estimate_half_spread(bars: pd.DataFrame) -> HalfSpread:
    """Estimate the half spread for each of `bars`.

    A trade price p is half a spread from the efficient price, so
    E[(p - previous) * (p - next)] = half_spread^2 for any previous and next prices (Roll, 1984).
    The midpoints of adjacent bars reduce the variance (Abdi and Ranaldo, 2017), but confound a
    price reversal with a spread, so they are used only for stale opens, which repeat the previous
    close. A spread must be significant at both the open and the close.
    """
    opens, highs, lows, closes = (
        bars[column].to_numpy(float) for column in ("open", "high", "low", "close")
    )
    midpoints = (highs + lows) / 2
    is_flat = highs == lows
    is_stale = ~is_flat & (np.abs(opens - get_previous_values(closes)) <= 0.02 * (highs - lows))
    is_stale &= rolling.compute_mean(is_stale, SPREAD_PERSISTENCE_BARS) > MIN_SAMPLE_FRACTION

    open_products = compute_roll_products(
        opens,
        np.where(is_stale, get_previous_values(opens), get_previous_values(closes)),
        np.where(is_flat, get_next_values(opens), closes),
    )
    close_products = compute_roll_products(
        closes,
        np.where(is_flat, get_previous_values(closes), opens),
        np.where(get_next_values(is_stale), get_next_values(closes), get_next_values(opens)),
    )
    is_included = np.ones(len(bars), bool)
    base_estimate = np.minimum(
        compute_significant_mean(open_products, is_included, MIN_SPREAD_T_STATISTIC),
        compute_significant_mean(close_products, is_included, MIN_SPREAD_T_STATISTIC),
    )
    squared_estimates = [base_estimate, base_estimate]
    if is_stale.any():
        stale_products = compute_roll_products(opens, get_previous_values(midpoints), midpoints)
        squared_estimates = [
            np.maximum(base_estimate, compute_significant_mean(stale_products, is_stale, threshold))
            for threshold in (MIN_STALE_SPREAD_T_STATISTIC, MIN_WEAK_SPREAD_T_STATISTIC)
        ]
    rolling_maxima = (
        rolling.compute_max(estimate, SPREAD_PERSISTENCE_BARS) for estimate in squared_estimates
    )
    # A bar's product depends on the next bar, and both must end before a fill, so the lag is 2.
    return HalfSpread(*(np.sqrt(shift_values(maximum, 2, 0)) for maximum in rolling_maxima))


def compute_roll_products(
    prices: np.ndarray, previous_prices: np.ndarray, next_prices: np.ndarray
) -> np.ndarray:
    """Return the terms of Roll's estimator, whose mean is the squared half spread.

    Each is the product of the clipped relative differences of `prices` from `previous_prices` and
    from `next_prices`.
    """
    backward_returns, forward_returns = (
        ((prices - references) / np.maximum(np.abs(prices), 1e-300)).clip(
            -MAX_CLIPPED_RETURN, MAX_CLIPPED_RETURN
        )
        for references in (previous_prices, next_prices)
    )
    return backward_returns * forward_returns


@njit(cache=True)
def compute_significant_mean(
    samples: np.ndarray, is_included: np.ndarray, min_t_statistic: float
) -> np.ndarray:
    """Return each row's largest significant rolling mean of `samples` over `SPREAD_WINDOWS`, or 0.

    Only rows where `is_included` count. `min_t_statistic` applies to windows over 1,000 bars. One
    standard error is added to the mean, so that the estimate is conservative.
    """
    cumulative_counts = np.cumsum(is_included)
    cumulative_sums = np.cumsum(samples * is_included)
    cumulative_squares = np.cumsum(samples**2 * is_included)
    max_means = np.zeros(len(samples))
    for window_size in SPREAD_WINDOWS:
        # Short windows make many more independent tests, and so more false positives.
        threshold = min_t_statistic if window_size > 1000 else MIN_SPREAD_T_STATISTIC
        for row_index in range(len(samples)):
            sample_count = cumulative_counts[row_index]
            window_sum = cumulative_sums[row_index]
            sum_of_squares = cumulative_squares[row_index]
            expired_index = row_index - window_size
            if expired_index >= 0:
                sample_count -= cumulative_counts[expired_index]
                window_sum -= cumulative_sums[expired_index]
                sum_of_squares -= cumulative_squares[expired_index]
            standard_error = max(sum_of_squares, 1e-24) ** 0.5
            if window_sum > threshold * standard_error and (
                sample_count > MIN_SAMPLE_FRACTION * min(row_index, window_size)
            ):
                upper_mean = (window_sum + standard_error) / sample_count
                max_means[row_index] = max(max_means[row_index], upper_mean)
    return max_means


def start_numba() -> None:
    """Initialize Numba, which takes 0.5 seconds on the first compiled call in a process."""
    compute_significant_mean(np.zeros(1), np.ones(1, bool), MIN_SPREAD_T_STATISTIC)


def compute_mean_traded_value(bars: pd.DataFrame) -> np.ndarray:
    """Return the rolling mean of quantity * price of `bars`, with 0 for bars before the listing."""
    window_size = TRADED_VALUE_WINDOW_BARS
    quantities = get_column_values(bars, "traded")
    traded_values = np.fmax(quantities * abs(get_column_values(bars, "close")), 0)
    bar_counts = np.minimum(np.arange(1, len(traded_values) + 1), window_size)
    return (
        np.maximum(rolling.compute_mean(traded_values, window_size), 0) * bar_counts / window_size
    )


def compute_median_volume(bars: pd.DataFrame) -> np.ndarray:
    """Return the rolling median quantity of the previous `bars` with trades, or NaN if unknown."""
    quantities = bars["traded"].to_numpy(float)
    has_trades = quantities > 0
    medians = rolling.compute_median(quantities[has_trades], LIQUIDITY_WINDOW_BARS)
    return shift_values(np.append(np.nan, medians)[np.cumsum(has_trades)])


def estimate_volatility(bars: pd.DataFrame) -> np.ndarray:
    """Return the rolling standard deviation of the returns of `bars`.

    It is the larger of a close-to-close estimate and a high-low range estimate.
    """
    highs, lows, closes = (bars[column].to_numpy(float) for column in ("high", "low", "close"))
    with np.errstate(all="ignore"):
        returns = (closes - shift_values(closes)) / shift_values(abs(closes))
        returns = returns.clip(-MAX_CLIPPED_RETURN, MAX_CLIPPED_RETURN)
        scaled_ranges = (
            np.minimum((highs - lows) / abs(closes), MAX_CLIPPED_RETURN) / RANGE_TO_STD_RATIO
        )
    close_variance, range_std = (
        np.fmax(shift_values(rolling.compute_mean(values, LIQUIDITY_WINDOW_BARS)), 0)
        for values in (returns**2, scaled_ranges)
    )
    return np.maximum(np.sqrt(close_variance), range_std)


def detect_locked_limits(bars: pd.DataFrame, is_korean: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the `bars` that are locked limit-up (no sellers) and limit-down (no buyers).

    Limits differ by exchange and year, so a bar is locked if it has a single price, at the day's
    extreme and far from the previous day's close. If every bar has a single price, only the known
    limits apply, which requires `is_korean`.
    """
    highs, lows, closes = (bars[column].to_numpy(float) for column in ("high", "low", "close"))
    is_flat = highs == lows
    if not is_flat.any():
        return is_flat, is_flat
    days = bars.index.to_numpy().astype("datetime64[D]")
    is_day_start = days != get_previous_values(days)
    day_start_indices = np.maximum.accumulate(np.arange(len(days)) * is_day_start)
    base_prices = get_previous_values(closes)[day_start_indices]
    returns = (closes - base_prices) / np.maximum(np.abs(base_prices), 1e-300)
    is_at_limit = np.abs(returns) >= MIN_DAILY_LIMIT_FRACTION
    is_at_limit &= rolling.compute_max(~is_flat, 250) > 0
    if is_korean:
        change_dates = np.array(list(KOREAN_DAILY_LIMITS)[1:], "datetime64[D]")
        limit_indices = np.searchsorted(change_dates, days, "right")
        limits = np.array(list(KOREAN_DAILY_LIMITS.values()))[limit_indices]
        is_at_limit |= np.abs(np.abs(returns) - limits) < 0.01  # limits are rounded down to a tick
    is_limit_up = is_flat & is_at_limit & (returns > 0)
    is_limit_down = is_flat & is_at_limit & (returns < 0)
    if is_day_start[1:].all():
        return is_limit_up, is_limit_down
    closes_by_day = pd.Series(closes).groupby(is_day_start.cumsum())
    return (
        is_limit_up & (closes >= closes_by_day.cummax().to_numpy()),
        is_limit_down & (closes <= closes_by_day.cummin().to_numpy()),
    )
