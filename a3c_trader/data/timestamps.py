"""Formatting, range selection, bar intervals and annualization for sorted timestamps."""

from functools import lru_cache

import numpy as np
import pandas as pd

DAY = pd.Timedelta(days=1)
DAYS_PER_YEAR = 365.25
MAX_HOLIDAY_DAYS = 15
SESSIONS_PER_YEAR = {5: 252.0, 6: 313.0, 7: 365.0}  # keyed by sessions per week


def format_timestamp(date: pd.Timestamp | np.datetime64) -> str:
    """Return `date` as 2018-06-01, or as 2018-06-01 04:00:00 if its time is not midnight."""
    return pd.Timestamp(date).isoformat(sep=" ", timespec="seconds").removesuffix(" 00:00:00")


@lru_cache(maxsize=64)  # each code of a universe has the same range
def parse_date(date: str, day_offset: int = 0) -> np.datetime64:
    return (pd.Timestamp(date) + day_offset * DAY).asm8


def find_row_range(dates: pd.DatetimeIndex, start_date: str | None, end_date: str | None) -> range:
    """Return the indices of sorted `dates` from `start_date` through the whole of `end_date`."""
    times = dates.values  # whose search is ten times faster than that of the index
    start_index = times.searchsorted(parse_date(start_date)) if start_date else 0
    stop_index = times.searchsorted(parse_date(end_date, 1)) if end_date else len(times)
    return range(int(start_index), int(stop_index))


def infer_bar_interval(dates: pd.DatetimeIndex | np.ndarray) -> pd.Timedelta:
    """Return the median interval between consecutive `dates`, or one day if there is none."""
    if len(dates) < 2:
        return DAY
    times = dates if isinstance(dates, np.ndarray) else dates.values
    intervals = times[1:] - times[:-1]
    intervals.view(np.int64).sort()  # np.median has ten times the overhead
    return pd.Timedelta((intervals[(len(intervals) - 1) // 2] + intervals[len(intervals) // 2]) / 2)


def find_data_gaps(dates: pd.DatetimeIndex) -> np.ndarray:
    """Return the length in days of each interval between `dates` that is too long for a holiday."""
    interval_days = np.diff(dates.to_numpy()) / DAY.to_timedelta64()
    return interval_days[
        interval_days > max(MAX_HOLIDAY_DAYS, 5 * (infer_bar_interval(dates) / DAY))
    ]


def compute_missing_years(dates: pd.DatetimeIndex) -> float:
    """Return the total length of the data gaps in `dates`, in years."""
    return float(find_data_gaps(dates).sum()) / DAYS_PER_YEAR


def estimate_bars_per_year(dates: pd.DatetimeIndex) -> float:
    """Estimate the number of bars per year from `dates`, which may be few or contain gaps."""
    bar_interval = infer_bar_interval(dates)
    if bar_interval > 1.5 * DAY:
        gap_days = find_data_gaps(dates)
        interval_count = len(dates) - 1 - len(gap_days)
        covered_days = (dates[-1] - dates[0]) / DAY - gap_days.sum()
        return interval_count / covered_days * DAYS_PER_YEAR
    elapsed_days = (dates - dates[0].normalize()).to_numpy() / DAY.to_timedelta64()
    if bar_interval > 0.8 * DAY:
        return estimate_sessions_per_year(elapsed_days, is_open_24_hours=False)
    session_days, bar_counts = np.unique(np.floor(elapsed_days), return_counts=True)
    max_bars_per_day = 1 / (bar_interval / DAY)
    is_open_24_hours = bar_counts.max() > 0.99 * max_bars_per_day or (
        (elapsed_days[-1] - elapsed_days[0]) * max_bars_per_day < 1.01 * len(elapsed_days)
    )
    # A day at either end of the data, or next to a gap, may be incomplete.
    is_contiguous = np.diff(session_days, prepend=-np.inf, append=np.inf) <= MAX_HOLIDAY_DAYS
    complete_bar_counts = bar_counts[is_contiguous[:-1] & is_contiguous[1:]]
    if len(complete_bar_counts):
        bars_per_day = float(complete_bar_counts.mean())
    else:
        bars_per_day = max_bars_per_day if is_open_24_hours else float(bar_counts.max())
    session_count = estimate_sessions_per_year(session_days, is_open_24_hours)
    return float(
        bars_per_day * (DAYS_PER_YEAR if session_count == SESSIONS_PER_YEAR[7] else session_count)
    )


def estimate_sessions_per_year(session_days: np.ndarray, is_open_24_hours: bool) -> float:
    """Estimate the sessions per year from the number of `session_days` in each 7-day window.

    `session_days` are offsets in days. Weekdays are not used, as they depend on the time zone.
    """
    window_starts = session_days[session_days + 6 <= session_days[-1]]
    if not len(window_starts):
        return SESSIONS_PER_YEAR[7 if is_open_24_hours else 5]
    stop_indices = np.searchsorted(session_days, window_starts + 6.5)
    session_counts = stop_indices - np.arange(len(window_starts))
    # The quantile is above the median because holidays can only reduce a count.
    sessions_per_week = int(np.quantile(session_counts, 0.6, method="higher"))
    return SESSIONS_PER_YEAR.get(sessions_per_week, sessions_per_week * DAYS_PER_YEAR / 7)
