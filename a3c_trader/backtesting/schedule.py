"""The bars on which `--rebalance` allows orders.

A bar's status depends only on its date and those of the week before it. So it is the same in a
test, in a prediction and in a paper account, wherever their bars start or end.
"""

import numpy as np
import pandas as pd

from a3c_trader.data import sessions
from a3c_trader.data.prices import PriceData
from a3c_trader.data.timestamps import DAY, infer_bar_interval
from a3c_trader.settings.execution import WEEKLY, ExecutionSettings

FIRST_MONDAY = np.datetime64("1970-01-05")  # the origin, so that 5 weekdays start on a Monday
DAYS_PER_WEEK = 7


def compute_rebalance_mask(dates: pd.DatetimeIndex, rebalance: float | str) -> np.ndarray:
    """Return whether each of `dates` is the first bar of a new period of `rebalance`."""
    if rebalance == 1:
        return np.ones(len(dates), bool)
    if isinstance(rebalance, str):
        periods = dates.to_period("W" if rebalance == WEEKLY else "M").astype("int64")
        return np.append(True, np.diff(periods) != 0)
    previous_numbers, bar_numbers = compute_bar_numbers(dates)
    return np.append(True, bar_numbers // rebalance != previous_numbers // rebalance)


def compute_row_schedule(
    dates: pd.DatetimeIndex, rows: range, execution: ExecutionSettings
) -> np.ndarray:
    """Return whether an account that opens on the first of `rows` rebalances on each of them."""
    is_rebalance = compute_rebalance_mask(dates[: rows.stop], execution.rebalance)[rows.start :]
    is_rebalance[:1] = True  # a new account invests at once
    return is_rebalance


def compute_bar_numbers(dates: pd.DatetimeIndex) -> np.ndarray:
    """Return the count of bars from a fixed origin to both ends of each step in `dates`.

    The result has shape (2, dates - 1). A holiday counts as a session, and a weekend does only if
    the last week had a weekend bar. Each day counts as many bars as the previous session had.
    """
    frequency = sessions.get_period_frequency(infer_bar_interval(dates))
    steps = np.arange(len(dates) - 1) + np.array([[0], [1]])
    if frequency != "D":
        return dates.to_period(frequency).astype("int64").to_numpy()[steps]
    days = dates.to_numpy().astype("datetime64[D]")
    day_numbers = (days - FIRST_MONDAY).astype(int)
    last_weekend_days = np.maximum.accumulate(np.where(np.is_busday(days), -np.inf, day_numbers))
    has_weekends = (day_numbers - last_weekend_days < DAYS_PER_WEEK)[1:]
    weekday_numbers = np.busday_count(FIRST_MONDAY, days)
    session_numbers = np.where(has_weekends, day_numbers[steps], weekday_numbers[steps])
    first_indices = days.searchsorted(days)
    offsets = np.arange(len(dates)) - first_indices
    bars_per_session = offsets[np.maximum(first_indices[1:] - 1, 0)] + 1
    return session_numbers * bars_per_session + offsets[steps]


def find_next_rebalance_date(
    price_data: PriceData, rebalance: float | str, calendar: str | None
) -> pd.Timestamp | None:
    """Return the first rebalance date after the daily bars of `price_data`, if it is near.

    `calendar` is --calendar. The result is None for other bar intervals.
    """
    dates = price_data.dates[: price_data.rows.stop][-sessions.RECENT_BAR_COUNT :]
    if not 0.8 * DAY < infer_bar_interval(dates) < 1.5 * DAY:
        return None
    schedule, _ = sessions.load_covering_schedule(
        price_data.get_session_status(calendar).calendar, dates[-1:]
    )
    future_dates = schedule.index[schedule.index > dates[-1]]
    is_rebalance = compute_rebalance_mask(dates.append(future_dates), rebalance)[len(dates) :]
    return next(iter(future_dates[is_rebalance]), None)
