"""Exchange schedules from `exchange_calendars`, with the closures that it lacks. Times are UTC."""

import datetime as dt
import logging
from functools import cache, lru_cache
from typing import Any, NamedTuple

import pandas as pd

from a3c_trader.data.timestamps import DAY
from a3c_trader.utils import UserError, format_suggestion

log = logging.getLogger("a3c_trader")

KOREAN_CALENDAR = "XKRX"
FIRST_CORRECTED_YEAR = 2026
# (month, day) of Constitution Day and Christmas. On a weekend, the next Monday is the holiday.
KOREAN_SUBSTITUTED_HOLIDAYS = ((7, 17), (12, 25))
KOREAN_ELECTION_DAYS = ("2028-04-12",)
KOREAN_EXAM_MONTH = 11
KOREAN_EXAM_DELAY = pd.Timedelta(hours=1)
# The library computes XKRX's holidays from 1970 to 2200, which takes seconds. It memoizes the
# substitute holidays of the two adjacent years too, so those must have no lunar holiday on 5 May.
KOREAN_RECENT_RANGE = (pd.Timestamp("2020-01-01"), pd.Timestamp("2035-12-31"))


class RecentHolidays(NamedTuple):
    """The holidays of the library's `holiday_calendar` within `KOREAN_RECENT_RANGE`."""

    holiday_calendar: Any

    def holidays(self, start: pd.Timestamp, end: pd.Timestamp) -> pd.DatetimeIndex:
        dates = self.holiday_calendar.holidays(*KOREAN_RECENT_RANGE)
        return dates[(dates >= start) & (dates <= end)]


@lru_cache(maxsize=16)
def build_schedule(
    calendar: str, start_date: pd.Timestamp, end_date: pd.Timestamp
) -> tuple[pd.DataFrame, dt.tzinfo]:
    """Return the schedule of `calendar` from `start_date` to `end_date`, and its time zone.

    The schedule has each session's open, break and close times, indexed by date. In a year whose
    holidays are not recorded, every regular weekday is a session, so no deadline is overestimated.
    """
    min_date, max_date = KOREAN_RECENT_RANGE
    is_recent = calendar == KOREAN_CALENDAR and min_date < start_date and end_date < max_date
    exchange_calendar = create_unbounded_type(calendar, is_recent)(start_date, end_date)
    schedule = exchange_calendar.schedule.apply(
        lambda times: pd.to_datetime(times, utc=True).dt.tz_convert(None)
    )
    if exchange_calendar.name == KOREAN_CALENDAR:
        schedule = correct_korean_schedule(schedule)
    return schedule, exchange_calendar.tz


@cache
def create_unbounded_type(calendar: str, is_recent: bool) -> Any:
    """Return a subclass of the type of `calendar` that accepts dates with unrecorded holidays.

    If `is_recent`, it has only the regular holidays in `KOREAN_RECENT_RANGE`.
    """

    class UnboundedCalendar(get_calendar_type(calendar)):  # type: ignore[misc]
        shared_holidays = None

        @classmethod
        def bound_min(cls) -> None:
            return None

        @classmethod
        def bound_max(cls) -> None:
            return None

        @property
        def regular_holidays(self) -> Any:
            # This object caches its dates, which take seconds to compute for XKRX.
            holidays = UnboundedCalendar.shared_holidays or super().regular_holidays
            UnboundedCalendar.shared_holidays = holidays
            return RecentHolidays(holidays) if is_recent else holidays

    return UnboundedCalendar


def get_calendar_type(calendar: str) -> Any:
    """Return the `ExchangeCalendar` subclass of the name or alias `calendar`."""
    from exchange_calendars import calendar_utils

    calendar_names = calendar_utils.get_calendar_names()
    if calendar not in calendar_names:
        hint = (
            format_suggestion(calendar, calendar_names)
            or " Give one such as XKRX, XNYS, XTKS, CMES or 24/7."
        )
        raise UserError(f"There is no --calendar {calendar}.{hint}")
    # The public `get_calendar` returns only instances, which are slow to build.
    return calendar_utils._default_calendar_factories[calendar_utils.resolve_alias(calendar)]


def correct_korean_schedule(schedule: pd.DataFrame) -> pd.DataFrame:
    """Return the XKRX `schedule` without the missing holidays, and with the exam days delayed."""
    holidays = [pd.Timestamp(date) for date in KOREAN_ELECTION_DAYS]
    schedule = schedule.copy()
    for year in range(
        max(FIRST_CORRECTED_YEAR, schedule.index[0].year), schedule.index[-1].year + 1
    ):
        holidays += [
            pd.offsets.BDay().rollforward(pd.Timestamp(year, month, day))
            for month, day in KOREAN_SUBSTITUTED_HOLIDAYS
        ]
        # The college entrance exam is held on the Thursday from 13 to 19 November.
        exam_date = pd.offsets.Week(weekday=3).rollforward(
            pd.Timestamp(year, KOREAN_EXAM_MONTH, 13)
        )
        november_opens = schedule["open"].loc[f"{year}-11-01" : f"{year}-11-30"]
        is_delay_recorded = november_opens.dt.hour.any()  # the regular open is 00:00 UTC
        if exam_date in schedule.index and not is_delay_recorded:
            schedule.loc[exam_date, ["open", "close"]] += KOREAN_EXAM_DELAY
    return schedule[~schedule.index.isin(holidays)]


def warn_unknown_holidays(calendar: str, today: pd.Timestamp) -> None:
    """Log a warning if the holidays of `calendar` are not recorded for the week after `today`."""
    last_date = get_calendar_type(calendar).bound_max()
    if last_date is not None and today + 7 * DAY > last_date:
        log.warning(
            f"The holidays of {calendar} after {last_date:%Y-%m-%d} are not known, so every "
            "weekday counts as a session. Run pip install --upgrade exchange-calendars."
        )
