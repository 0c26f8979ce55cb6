"""Validate the funding rates of a perpetual contract, and assign them to its bars."""

import logging

import numpy as np
import pandas as pd

from a3c_trader.data import rolling
from a3c_trader.data.market_data import get_rate_column
from a3c_trader.data.timestamps import DAY, format_timestamp, infer_bar_interval
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")

HOUR = pd.Timedelta(hours=1)
DEFAULT_FUNDING_INTERVAL = 8 * HOUR
VALID_INTERVALS = [hours * HOUR for hours in (1, 2, 4, 8)]  # a contract may switch between these
MAX_FIRST_PAYMENT_DELAY = 3 * DAY  # a new contract trades before its first payment
PAYMENT_TIME_TOLERANCE = pd.Timedelta(minutes=10)
ASSUMED_DAILY_RATE = 0.001  # where rates are missing: over three times the exchanges' base rate
RECENT_RATE_DAYS = 7
MAX_PAYMENT_RATE = 0.1
MAX_MEDIAN_RATE = 0.005  # per payment; a column above it is in percent
MIN_UNIT_CHECK_BARS = 30
MISSING_RATES_HINT = (
    "Narrow --start_date and --end_date, or give a --funding file that has all the rates."
)


def add_funding(
    bars: pd.DataFrame, rates: pd.Series, row_range: range, allows_gaps: bool = False
) -> pd.DataFrame:
    """Return `bars` with a `funding` column: the sum of `rates` in (open time, next open time].

    An order sent after a close reaches the exchange after a payment with the same timestamp.
    `rates` must cover the bars in `row_range`, unless `allows_gaps`. A bar that lacks a payment
    gets an `assumed_carry`. `known_funding` is the result of `get_known_rates`.
    """
    bar_interval = infer_bar_interval(bars.index)
    if not allows_gaps:
        open_times = bars.index[row_range.start : row_range.stop]
        validate_coverage(rates.index, open_times, bar_interval, listing_time=bars.index[0])
        validate_payment_intervals(rates.index, open_times, bar_interval)
    # A payment during a gap in the bars is charged to the bar before it, which cannot know it.
    previous_opens = bars.index[(bars.index.searchsorted(rates.index) - 1).clip(0)]
    known_sums, is_unknown = sum_rates(
        bars.index, bar_interval, rates[rates.index <= previous_opens + bar_interval]
    )
    bars = bars.assign(known_funding=np.where(is_unknown, np.nan, known_sums))
    return assign_funding(bars, *sum_rates(bars.index, bar_interval, rates))


def sum_rates(
    open_times: pd.DatetimeIndex, bar_interval: pd.Timedelta, rates: pd.Series
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of `rates` up to each bar's next open, and a mask of the incomplete sums."""
    is_missing = detect_uncovered_bars(open_times, bar_interval, rates.index)
    rates = rates[(rates.index > open_times[0]) & (rates.index <= open_times[-1] + bar_interval)]
    row_indices = open_times.searchsorted(rates.index) - 1
    return np.bincount(row_indices, rates.to_numpy(), len(open_times)), is_missing


def get_known_rates(bars: pd.DataFrame) -> np.ndarray:
    """Return each bar's rate as known at its close: NaN if missing, and 0 if none is ever due."""
    if "known_funding" in bars:
        return bars["known_funding"].to_numpy()
    if "funding" not in bars:
        return np.zeros(len(bars))
    return np.where(get_rate_column(bars, "assumed_carry") > 0, np.nan, bars["funding"].to_numpy())


def detect_uncovered_bars(
    open_times: pd.DatetimeIndex, bar_interval: pd.Timedelta, payment_times: pd.DatetimeIndex
) -> np.ndarray:
    """Return a mask of the bars at `open_times` in which a payment is overdue."""
    if payment_times.empty:
        return np.ones(len(open_times), bool)
    max_interval = infer_max_interval(payment_times)
    close_times = open_times + min(bar_interval, 28 * DAY)
    last_indices = payment_times.searchsorted(close_times, "right") - 1
    last_times = payment_times[last_indices].where(last_indices >= 0, open_times[0])
    is_overdue = close_times - last_times >= max_interval
    is_late = np.diff(payment_times) > max_interval + PAYMENT_TIME_TOLERANCE
    late_indices = open_times.searchsorted(payment_times[1:][is_late]) - 1
    is_overdue[late_indices[late_indices >= 0]] = True
    return is_overdue


def apply_funding_column(bars: pd.DataFrame, row_range: range, source: str) -> pd.DataFrame:
    """Return `bars` with the blanks of its `funding` column, or its absence, as `assumed_carry`.

    The column holds each bar's total rate. Between payments a bar may be blank.
    """
    rates = bars["funding"].to_numpy() if "funding" in bars else np.full(len(bars), np.nan)
    bar_interval = infer_bar_interval(bars.index)
    payments_per_bar = max(bar_interval / DEFAULT_FUNDING_INTERVAL, 1)
    known_rates = abs(rates[~np.isnan(rates)]) / payments_per_bar
    if len(known_rates) >= MIN_UNIT_CHECK_BARS and np.median(known_rates) > MAX_MEDIAN_RATE:
        raise UserError(
            f"The funding column of {source} is implausibly large. "
            "Write rates as fractions (0.0001) or with a percent sign (0.01%)."
        )
    is_known = abs(rates) / payments_per_bar <= MAX_PAYMENT_RATE
    times = bars.index.to_numpy()
    last_known_times = times[np.maximum.accumulate(np.arange(len(bars)) * is_known)]
    is_missing = ~is_known & (
        (times - last_known_times >= DEFAULT_FUNDING_INTERVAL)
        | (bar_interval >= DEFAULT_FUNDING_INTERVAL)
    )
    if is_missing[row_range.start : row_range.stop].any():
        log.warning(
            f"{source}: {'some' if is_known.any() else 'all'} bars have no funding rate, so longs "
            f"and shorts both pay at least {ASSUMED_DAILY_RATE:.1%} a day on them. "
            "Give the rates in a funding column."
        )
    return assign_funding(bars, np.where(is_known, rates, 0.0), is_missing)


def assign_funding(bars: pd.DataFrame, rates: np.ndarray, is_missing: np.ndarray) -> pd.DataFrame:
    """Return `bars` with `rates` as `funding`, and a daily `assumed_carry` where `is_missing`.

    That is the recent mean absolute rate, and at least `ASSUMED_DAILY_RATE`.
    """
    if not is_missing.any():
        return bars.assign(funding=rates)
    bars_per_day = DAY / infer_bar_interval(bars.index)
    window_size = max(round(RECENT_RATE_DAYS * bars_per_day), 1)
    recent_rates = rolling.compute_mean(abs(rates[~is_missing]), window_size) * bars_per_day
    daily_rates = np.append(0.0, recent_rates)[np.cumsum(~is_missing)]
    assumed_rates = np.maximum(daily_rates, ASSUMED_DAILY_RATE) * is_missing
    return bars.assign(funding=rates, assumed_carry=assumed_rates)


def infer_max_interval(payment_times: pd.DatetimeIndex) -> pd.Timedelta:
    """Return one day if `payment_times` are daily, and otherwise 8 hours."""
    return (
        DAY
        if len(payment_times) > 2 and infer_bar_interval(payment_times) == DAY
        else DEFAULT_FUNDING_INTERVAL
    )


def compute_payment_intervals(payment_times: pd.DatetimeIndex) -> tuple[pd.Series, pd.Series]:
    """Return the actual and the maximum expected intervals between `payment_times`.

    The expected interval is the longer adjacent one, so that a contract can change its interval.
    """
    intervals = pd.Series(payment_times[1:] - payment_times[:-1]).dt.round("10min")
    max_interval = infer_max_interval(payment_times)
    adjacent_intervals = pd.concat([intervals.shift(1), intervals.shift(-1)], axis=1).max(axis=1)
    return intervals, adjacent_intervals.where(adjacent_intervals < max_interval, max_interval)


def detect_payment_gaps(payment_times: pd.DatetimeIndex) -> np.ndarray:
    """Return a mask of the intervals between `payment_times` that are longer than expected."""
    intervals, expected_intervals = compute_payment_intervals(payment_times)
    return (intervals > expected_intervals).to_numpy()


def validate_coverage(
    payment_times: pd.DatetimeIndex,
    open_times: pd.DatetimeIndex,
    bar_interval: pd.Timedelta,
    listing_time: pd.Timestamp,
) -> None:
    """Raise UserError if `payment_times` miss over a day at either end of `open_times`.

    A shorter gap logs a warning. No payment is required for `MAX_FIRST_PAYMENT_DELAY` after the bar
    at `listing_time`.
    """
    first_open = open_times[0]
    last_open = open_times[-1]
    last_close = last_open + min(bar_interval, 28 * DAY)
    first_deadline = max(first_open + DAY, listing_time + bar_interval + MAX_FIRST_PAYMENT_DELAY)
    range_text = (
        "nothing"
        if payment_times.empty
        else f"{format_timestamp(payment_times[0])} to {format_timestamp(payment_times[-1])}"
    )
    message = (
        f"The funding rates cover {range_text}, but the bars run "
        f"from {format_timestamp(first_open)} to {format_timestamp(last_open)}."
    )
    if (
        payment_times.empty
        or payment_times[0] > first_deadline
        or payment_times[-1] < last_close - DAY
    ):
        raise UserError(f"{message} {MISSING_RATES_HINT}")
    max_interval = infer_max_interval(payment_times)
    if (
        payment_times[0] > first_open + bar_interval + max_interval
        or payment_times[-1] < last_close - max_interval
    ):
        log.warning(f"{message} Outside them, longs and shorts both pay an assumed rate.")
    if max_interval == DAY:
        log.warning("The funding rates are a day apart, so each is treated as its day's total.")


def validate_payment_intervals(
    payment_times: pd.DatetimeIndex, open_times: pd.DatetimeIndex, bar_interval: pd.Timedelta
) -> None:
    """Raise UserError if `payment_times` have a gap during the bars at `open_times`.

    A gap that may be a change of the funding interval logs a warning instead.
    """
    intervals, expected_intervals = compute_payment_intervals(payment_times)
    gap_indices = np.flatnonzero(intervals > expected_intervals)
    expected_at_gaps = pd.TimedeltaIndex(expected_intervals.iloc[gap_indices])
    first_missing_times = payment_times[gap_indices] + expected_at_gaps
    last_missing_times = np.maximum(
        first_missing_times, payment_times[gap_indices + 1] - expected_at_gaps
    )
    # No payment is required outside the date range, or while the contract has no bars.
    start_indices = open_times.searchsorted(first_missing_times - bar_interval)
    gap_indices = gap_indices[start_indices < open_times.searchsorted(last_missing_times)]
    # A single interval of 4 or 8 hours among shorter ones occurs in valid data.
    error_indices = gap_indices[~intervals.iloc[gap_indices].isin(VALID_INTERVALS).to_numpy()]
    reported_indices = error_indices if len(error_indices) else gap_indices
    if gap_count := len(reported_indices):
        suffix = f", the first of {gap_count:,} gaps" if gap_count > 1 else ""
        gap_start = format_timestamp(payment_times[reported_indices[0]])
        gap_end = format_timestamp(payment_times[reported_indices[0] + 1])
        message = f"The funding rates have a gap between {gap_start} and {gap_end}{suffix}."
        if len(error_indices):
            raise UserError(f"{message} {MISSING_RATES_HINT}")
        log.warning(
            f"{message} Unless the contract's interval changed at that time, a rate is missing."
        )
