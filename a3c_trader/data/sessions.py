"""Compute when a bar ends and the next one opens, from an exchange calendar. Times are UTC."""

import datetime as dt
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from a3c_trader.data import calendars
from a3c_trader.data.markets import MARKET_RULES
from a3c_trader.data.providers import download
from a3c_trader.data.symbols import is_cryptocurrency, is_currency, is_priced_in_krw
from a3c_trader.data.timestamps import DAY, MAX_HOLIDAY_DAYS, infer_bar_interval

CALENDARS_BY_SUFFIX = {
    "T": "XTKS",
    "HK": "XHKG",
    "SS": "XSHG",
    "SZ": "XSHG",
    "TW": "XTAI",
    "SI": "XSES",
    "NS": "XBOM",
    "BO": "XBOM",
    "AX": "XASX",
    "TO": "XTSE",
    "L": "XLON",
    "DE": "XETR",
    "PA": "XPAR",
    "AS": "XAMS",
    "MI": "XMIL",
    "MC": "XMAD",
    "SW": "XSWX",
    "SA": "BVMF",
}
CALENDAR_MARGIN = 120 * DAY  # loaded before and after today: two monthly bars and a holiday
RECENT_BAR_COUNT = 2000  # used to infer the bar interval and the timestamp convention
RECENT_PERIOD = 5 * DAY  # of intraday bars, which are compared with the sessions
MAX_BAR_DURATION = 33 * DAY
MAX_UTC_LAG = DAY / 2  # of any time zone
GRACE_PERIOD_FRACTION = 0.05  # of the bar interval, for a bar that opens as the previous one ends


class SessionStatus(NamedTuple):
    """The end time of a market's latest bar, and the deadlines that follow from it."""

    calendar: str
    end_time: pd.Timestamp
    order_deadline: pd.Timestamp  # for a fill at the next open
    next_end_time: pd.Timestamp

    @property
    def is_late(self) -> bool:
        return bool(download.get_utc_now() > self.order_deadline)

    @property
    def is_stale(self) -> bool:
        return bool(download.get_utc_now() >= self.next_end_time)


def compute_weekend_fraction(dates: pd.DatetimeIndex) -> float:
    weekday_count = np.count_nonzero(np.is_busday(dates.values.astype("datetime64[D]")))
    return (len(dates) - weekday_count) / max(len(dates), 1)


def infer_calendar(code: str, market_type: str, dates: pd.DatetimeIndex) -> str:
    """Return the exchange calendar name for `code`, or 24/7 if `dates` include weekends."""
    if is_cryptocurrency(code, market_type) or compute_weekend_fraction(dates) > 0.2:
        return "24/7"
    if is_currency(code):
        return "24/5"
    if is_priced_in_krw(code, market_type):
        return calendars.KOREAN_CALENDAR
    if calendar := MARKET_RULES[market_type].calendar:
        return calendar
    suffix = code.upper().partition(".")[2]
    return "CMES" if market_type == "futures" else CALENDARS_BY_SUFFIX.get(suffix, "XNYS")


@lru_cache(maxsize=8)
def load_schedule(calendar: str, today: dt.date) -> tuple[pd.DataFrame, dt.tzinfo]:
    """Return the schedule of `calendar` around `today`, and the exchange's time zone.

    The schedule has each session's open, break and close times, indexed by date.
    """
    date = pd.Timestamp(today)
    calendars.warn_unknown_holidays(calendar, date)
    return calendars.build_schedule(calendar, date - CALENDAR_MARGIN, date + CALENDAR_MARGIN)


def load_covering_schedule(
    calendar: str, dates: pd.DatetimeIndex
) -> tuple[pd.DataFrame, dt.tzinfo]:
    """Return a schedule of `calendar` that extends a month or more past both ends of `dates`."""
    today = download.get_utc_now().normalize()
    if today - CALENDAR_MARGIN / 3 < dates[0] and dates[-1] < today + CALENDAR_MARGIN / 3:
        return load_schedule(calendar, today.date())
    # Whole quarters let the codes of a universe share one cached schedule.
    start_date = (dates[0].to_period("Q") - 1).start_time
    end_date = (dates[-1].to_period("Q") + 2).start_time
    return calendars.build_schedule(calendar, start_date, end_date)


def compute_session_status(
    code: str, market_type: str, dates: pd.DatetimeIndex, calendar: str | None
) -> SessionStatus:
    """Return the status of the last of `dates`, which are in the exchange's time zone.

    If `calendar` is None, it is inferred from `code` and `market_type`.
    """
    dates = dates[-RECENT_BAR_COUNT:]
    now = download.get_utc_now()
    last_date = dates[-1]
    bar_interval = infer_bar_interval(dates)
    calendar = calendar or infer_calendar(code, market_type, dates)
    max_age = min(MAX_HOLIDAY_DAYS * DAY + 2 * bar_interval, 0.7 * CALENDAR_MARGIN)
    if not now - max_age < last_date < now + 32 * DAY:
        # This far from the current time, no holiday can affect the status.
        return SessionStatus(calendar, last_date, last_date, last_date)
    if bar_interval < 0.8 * DAY:
        times = compute_intraday_times(dates, bar_interval, *load_schedule(calendar, now.date()))
    else:
        times = compute_period_times(last_date, bar_interval, calendar, now.date())
    end_time, next_open, next_end_time = times
    order_deadline = max(next_open, end_time + GRACE_PERIOD_FRACTION * min(bar_interval, DAY))
    return SessionStatus(calendar, end_time, order_deadline, next_end_time)


@lru_cache(maxsize=64)  # most codes of a universe end on the same date
def compute_period_times(
    last_date: pd.Timestamp, bar_interval: pd.Timedelta, calendar: str, today: dt.date
) -> tuple[pd.Timestamp, ...]:
    """Return (end, next open, next end) for the daily, weekly or monthly bar of `last_date`."""
    schedule, time_zone = load_schedule(calendar, today)
    frequency = get_period_frequency(bar_interval)
    last_period = last_date.to_period(frequency)
    session_periods = schedule.index.to_period(frequency)
    current_sessions = schedule[session_periods == last_period]
    future_sessions = schedule[session_periods > last_period]
    next_period = future_sessions.index[0].to_period(frequency)
    next_sessions = future_sessions[future_sessions.index.to_period(frequency) == next_period]
    if len(current_sessions):
        end_time = current_sessions["close"].max()
    else:  # a bar dated on a calendar holiday ends at midnight
        end_time = convert_to_utc(last_period.end_time.ceil("D"), time_zone)
    return end_time, next_sessions["open"].min(), next_sessions["close"].max()


def compute_intraday_times(
    dates: pd.DatetimeIndex,
    bar_interval: pd.Timedelta,
    schedule: pd.DataFrame,
    time_zone: dt.tzinfo,
) -> tuple[pd.Timestamp, ...]:
    """Return (end, next open, next end) for the last of intraday `dates`."""
    open_times = list_schedule_times(schedule, ["open", "break_end"])
    close_times = list_schedule_times(schedule, ["break_start", "close"])
    start_times = compute_start_times(dates, bar_interval, open_times, time_zone)
    start_times = start_times[start_times > start_times[-1] - RECENT_PERIOD]
    session_indices = close_times.searchsorted(start_times, "right")
    end_time = start_times[-1] + bar_interval
    has_extended_hours = (open_times[session_indices] > start_times).mean() > 0.2
    session_open = open_times[session_indices[-1]]
    if has_extended_hours:
        return end_time, end_time, max(end_time, session_open) + bar_interval
    if session_open <= start_times[-1]:
        end_time = min(end_time, close_times[session_indices[-1]])
    next_open = max(end_time, open_times[close_times.searchsorted(end_time, "right")])
    return end_time, next_open, next_open + bar_interval


def get_period_frequency(bar_interval: pd.Timedelta) -> str:
    return "D" if bar_interval < 4 * DAY else "W" if bar_interval < 20 * DAY else "M"


def list_schedule_times(schedule: pd.DataFrame, columns: list[str]) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(schedule[columns].stack().dropna()).sort_values()


def compute_start_times(
    dates: pd.DatetimeIndex,
    bar_interval: pd.Timedelta,
    open_times: pd.DatetimeIndex,
    time_zone: dt.tzinfo,
) -> pd.DatetimeIndex:
    """Return the start time of each of intraday `dates`, given the sessions' `open_times`."""
    times = convert_to_utc(dates, time_zone)
    if times[-1] > download.get_utc_now() + bar_interval:  # the file must use the local time zone
        times = convert_to_utc(dates, dt.datetime.now().astimezone().tzinfo)
    recent_times = times[times > times[-1] - RECENT_PERIOD]
    has_start_labels = recent_times.isin(open_times).any()
    if not has_start_labels and recent_times.isin(open_times + bar_interval).any():
        return times - bar_interval  # Korean brokers label a bar with its end time
    return times


def compute_open_times(
    code: str,
    market_type: str,
    dates: pd.DatetimeIndex,
    calendar: str | None,
    first_index: int = 0,
) -> pd.DatetimeIndex:
    """Return the time at which each bar of `dates[first_index:]` opens.

    The earlier `dates` only determine the bar interval and the calendar, if `calendar` is None.
    """
    selected_dates = dates[first_index:]
    if selected_dates.empty:
        return selected_dates
    recent_dates = dates[-RECENT_BAR_COUNT:]
    bar_interval = infer_bar_interval(recent_dates)
    calendar = calendar or infer_calendar(code, market_type, recent_dates)
    schedule, time_zone = load_covering_schedule(calendar, selected_dates)
    if bar_interval < 0.8 * DAY:
        session_opens = list_schedule_times(schedule, ["open", "break_end"])
        return compute_start_times(dates, bar_interval, session_opens, time_zone)[first_index:]
    frequency = get_period_frequency(bar_interval)
    periods = selected_dates.to_period(frequency)
    first_opens = schedule["open"].groupby(schedule.index.to_period(frequency)).min()
    open_times = pd.DatetimeIndex(first_opens.reindex(periods))
    # A bar dated on a calendar holiday opens at the regular local time.
    midnights = convert_to_utc(schedule.index, time_zone)
    regular_offset = (pd.DatetimeIndex(schedule["open"]) - midnights).median()
    regular_opens = convert_to_utc(periods.start_time, time_zone) + regular_offset
    return open_times.where(open_times.notna(), regular_opens)


def detect_future_bars(
    code: str, market_type: str, dates: pd.DatetimeIndex, calendar: str | None
) -> np.ndarray:
    """Return a mask of the sorted `dates` whose bar cannot have opened yet."""
    now = download.get_utc_now()
    first_index, stop_index = dates.searchsorted([now - DAY, now + DAY])  # in any time zone
    is_future = np.arange(len(dates)) >= stop_index
    open_times = compute_open_times(code, market_type, dates[:stop_index], calendar, first_index)
    is_future[first_index:stop_index] = open_times > now
    return is_future


def convert_to_utc[T: (pd.Timestamp, pd.DatetimeIndex)](times: T, time_zone: dt.tzinfo | None) -> T:
    """Convert naive `times` in `time_zone` to naive UTC."""
    localized = times.tz_localize(time_zone, ambiguous=False, nonexistent="shift_forward")
    return localized.tz_convert(None)


def detect_incomplete_bar(
    code: str,
    market_type: str,
    dates: pd.DatetimeIndex,
    calendar: str | None,
    modified_time: pd.Timestamp | None,
) -> SessionStatus | None:
    """Return the status of the last of `dates` if that bar is incomplete, and otherwise None.

    A bar is incomplete if it is in progress now, or was at its file's `modified_time`.
    """
    last_date = pd.Timestamp(dates.values[-1])
    observation_times = [
        time
        for time in (download.get_utc_now(), modified_time)
        if time and -DAY <= time - last_date < MAX_BAR_DURATION
    ]
    if not observation_times or len(dates) < 2:
        return None
    earliest_time = min(observation_times)
    bar_interval = infer_bar_interval(dates.values[-60:])
    margin = DAY if bar_interval > DAY else MAX_UTC_LAG  # months differ in length
    if earliest_time > last_date + bar_interval + margin:
        return None
    status = compute_session_status(code, market_type, dates, calendar)
    return status if earliest_time < status.end_time else None


def format_local_time(timestamp: pd.Timestamp) -> str:
    """Format a naive UTC `timestamp` in the system's local time zone."""
    return f"{timestamp.tz_localize('UTC').to_pydatetime(warn=False).astimezone():%Y-%m-%d %H:%M}"
