"""The clock of a paper session: which opens an order can reach, and which calls are replays."""

from functools import cached_property

import pandas as pd

from a3c_trader.backtesting.order_timing import delay_session_status
from a3c_trader.data import sessions
from a3c_trader.data.prices import PriceData
from a3c_trader.data.providers import download
from a3c_trader.data.timestamps import DAY, format_timestamp, infer_bar_interval
from a3c_trader.data.universe import Universe
from a3c_trader.settings import Settings
from a3c_trader.utils import UserError

MAX_SOURCE_DELAY = 30 * DAY  # a source whose next bar is overdue by more is historical


class SessionClock:
    """The time `now` of a session whose newest bars are the last selected ones of `price_data`.

    An order is for the open `delay` bars after the next one. By default that is --delay.
    """

    def __init__(self, price_data: PriceData, settings: Settings) -> None:
        self.price_data = price_data
        self.dates = price_data.dates[: price_data.rows.stop]
        self.calendar = settings.source.calendar
        self.end_date = settings.get_explicit_values().get("end_date")
        self.now = download.get_utc_now()
        self.written_at = f"{self.now:%Y-%m-%dT%H:%M:%SZ}"
        self.delay = settings.execution.delay
        self.is_late_by_session: dict[tuple[str, pd.Timestamp, int], bool] = {}

    @cached_property
    def next_bar_status(self) -> sessions.SessionStatus:
        return self.price_data.get_session_status(self.calendar)

    @cached_property
    def status(self) -> sessions.SessionStatus:
        """The deadlines of a new order."""
        return self.compute_status(self.delay)

    def compute_status(self, delay: int) -> sessions.SessionStatus:
        return delay_session_status(self.next_bar_status, self.dates, delay)

    @cached_property
    def is_replay(self) -> bool:
        """Whether the session simulates a past date, so that its orders fill on the next bar."""
        if not self.status.is_late:
            return False
        if self.end_date and self.end_date < sessions.format_local_time(self.now)[:10]:
            return True
        bar_interval = infer_bar_interval(self.dates[-sessions.RECENT_BAR_COUNT :])
        return self.now - self.dates[-1] > MAX_SOURCE_DELAY + 2 * bar_interval

    def has_missed_open(self, prices: PriceData, delay: int | None = None) -> bool:
        """Return whether an order in `prices` that is written now is too late for its open."""
        if self.is_replay:
            return False
        delay = self.delay if delay is None else delay
        if prices is self.price_data:
            return self.compute_status(delay).is_late
        stop_index = max(int(prices.dates.searchsorted(self.dates[-1], "right")), 1)
        dates = prices.dates[:stop_index][-sessions.RECENT_BAR_COUNT :]
        calendar = self.calendar or sessions.infer_calendar(prices.code, prices.market, dates)
        session = calendar, dates[-1], delay
        if session not in self.is_late_by_session:
            status = sessions.compute_session_status(prices.code, prices.market, dates, calendar)
            self.is_late_by_session[session] = delay_session_status(status, dates, delay).is_late
        return self.is_late_by_session[session]

    def is_before_open(self, written_at: str, prices: PriceData, date: pd.Timestamp) -> bool:
        """Return whether `written_at` precedes the open of the bar of `prices` at `date`."""
        index = int(prices.dates.searchsorted(date))
        (open_time,) = sessions.compute_open_times(
            prices.representative_code,
            prices.market,
            prices.dates[: index + 1],
            self.calendar,
            index,
        )
        return bool(parse_utc_time(written_at) <= open_time)

    def is_before_next_open(self, written_at: str, delay: int = 0) -> bool:
        """Return whether `written_at` precedes the open `delay` bars after the next one."""
        return bool(parse_utc_time(written_at) <= self.compute_status(delay).order_deadline)


def parse_utc_time(text: str) -> pd.Timestamp:
    return pd.Timestamp(text).tz_localize(None)


def validate_no_future_bars(price_data: PriceData, calendar: str | None) -> None:
    """Raise UserError if the last selected bar of `price_data` cannot have opened yet."""
    last_date = price_data.dates[price_data.rows.stop - 1]
    prices = price_data
    if isinstance(price_data, Universe):
        prices = next(series for series in price_data.price_series if last_date in series.dates)
    dates = prices.dates[prices.dates <= last_date]
    is_future = sessions.detect_future_bars(prices.code, prices.market, dates, calendar)
    if is_future.any():
        raise UserError(
            f"{prices.code} has a bar dated {format_timestamp(dates[is_future][0])}, which is in "
            "the future. Correct that row, or check the system clock and --calendar."
        )
