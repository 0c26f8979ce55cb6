"""When a session's orders may be sent."""

from typing import NamedTuple

import pandas as pd

from a3c_trader.data import sessions
from a3c_trader.data.calendars import KOREAN_CALENDAR
from a3c_trader.data.timestamps import DAY, format_timestamp
from a3c_trader.utils import UserError

CONTINUOUS_CALENDAR = "24/7"
AUCTION_DURATION = pd.Timedelta(minutes=30)
AUCTION_START_MARGIN = pd.Timedelta(minutes=1)  # in case the system clock is fast
AUCTION_END_MARGIN = pd.Timedelta(seconds=35)  # the auction ends at random within 30 seconds
MAX_LATENESS = pd.Timedelta(hours=1)  # after the Korean open
MAX_WAIT = pd.Timedelta(hours=2)  # before the Korean auction


class MarketClosedError(UserError):
    """No order can be sent now, although the prices are up to date."""


class TradingWindow(NamedTuple):
    """The times of the bar at `date`, which is `offset` bars after the one that follows the data.

    Attributes:
        start_time: When orders that reduce a position may be sent.
        open_time: When the other orders may be sent.
        deadline: When the last order may be sent.
    """

    date: str
    offset: int
    start_time: pd.Timestamp
    open_time: pd.Timestamp
    deadline: pd.Timestamp
    sessions_per_day: float = 1.0

    def is_distant(self, now: pd.Timestamp) -> bool:
        """Return whether it starts too long after `now` for a command to wait."""
        return bool(now < self.start_time - MAX_WAIT)


class SessionCalendar(NamedTuple):
    """The sessions that follow the bar at `last_date`, in Korea or around the clock."""

    name: str
    last_date: pd.Timestamp
    bar_interval: pd.Timedelta

    def list_korean_sessions(self, now: pd.Timestamp) -> pd.DataFrame:
        schedule, _ = sessions.load_schedule(KOREAN_CALENDAR, now.date())
        return schedule[schedule.index > self.last_date]

    def list_complete_dates(self, now: pd.Timestamp) -> pd.DatetimeIndex:
        """Return the dates after `last_date` whose bars have ended by `now`."""
        if self.name == CONTINUOUS_CALENDAR:
            interval = self.bar_interval
            return pd.date_range(self.last_date + interval, now - interval, freq=interval)
        schedule = self.list_korean_sessions(now)
        return schedule.index[schedule["close"] <= now]

    def get_date(self, offset: int, now: pd.Timestamp) -> str:
        """Return the date of the bar that is `offset` bars after the next one."""
        if self.name == CONTINUOUS_CALENDAR:
            return format_timestamp(self.last_date + (offset + 1) * self.bar_interval)
        return format_timestamp(self.list_korean_sessions(now).index[offset])

    def find_window(self, now: pd.Timestamp) -> TradingWindow:
        """Return the window of the bar that is in progress at `now`, or else of the next one."""
        return self.build_window(len(self.list_complete_dates(now)), now)

    def count_past_windows(self, now: pd.Timestamp) -> int:
        """Return the number of bars after `last_date` whose deadlines precede `now`."""
        window = self.find_window(now)
        return window.offset + (now > window.deadline)

    def build_window(self, offset: int, now: pd.Timestamp) -> TradingWindow:
        date = self.get_date(offset, now)
        if self.name == CONTINUOUS_CALENDAR:
            open_time = pd.Timestamp(date)
            deadline = open_time + sessions.GRACE_PERIOD_FRACTION * self.bar_interval
            return TradingWindow(
                date, offset, open_time, open_time, deadline, DAY / self.bar_interval
            )
        open_time = self.list_korean_sessions(now)["open"].iloc[offset]
        return TradingWindow(
            date,
            offset,
            open_time - AUCTION_DURATION + AUCTION_START_MARGIN,
            open_time + AUCTION_END_MARGIN,
            open_time + MAX_LATENESS,
        )


def validate_market_open(window: TradingWindow, now: pd.Timestamp) -> None:
    """Raise MarketClosedError unless `window` is in progress at `now`, or starts soon."""
    if now > window.deadline:
        raise MarketClosedError(
            f"The open of {window.date} has passed: its orders were due by "
            f"{sessions.format_local_time(window.deadline)}. Run the command at the next open."
        )
    if window.is_distant(now):
        raise MarketClosedError(
            f"The market is closed. The orders of {window.date} are sent from "
            f"{sessions.format_local_time(window.start_time)}, so run the command shortly before."
        )
