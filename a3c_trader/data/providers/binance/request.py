"""The range of bars that a run needs. Times are Unix milliseconds, and ranges are half-open."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from a3c_trader.data.providers import download
from a3c_trader.data.providers.download import DateRange
from a3c_trader.data.providers.paging import DAY_MS, to_milliseconds
from a3c_trader.utils import UserError

MINUTE_MS = 60_000
HOUR_MS = 60 * MINUTE_MS
BAR_DURATIONS_MS = {"1d": DAY_MS, "4h": 4 * HOUR_MS}
FIRST_MONTH = "2020-01"
WARM_UP_MS = 400 * DAY_MS  # before --start_date, for the features over a year of bars

type ProgressCallback = Callable[[float, str], None]


def parse_period(period: str, offset: int = 0) -> int:
    """Return the start of the ISO month or day `period`, moved by `offset` such periods."""
    step = np.timedelta64(offset, "M" if len(period) == len(FIRST_MONTH) else "D")
    start = np.datetime64(period) + step
    return int(start.astype("datetime64[ms]").astype(np.int64))


def format_day(time_ms: float) -> str:
    return str(np.datetime64(int(time_ms), "ms"))[:10]


def format_month(time_ms: float) -> str:
    return format_day(time_ms)[:7]


@dataclass(frozen=True)
class BarRequest:
    """The bars of `interval` from the start of `first_month` that are complete by `stop_ms`."""

    interval: str
    first_month: str
    stop_ms: int
    now_ms: int

    @classmethod
    def from_dates(cls, interval: str, date_range: DateRange) -> BarRequest:
        if interval not in BAR_DURATIONS_MS:
            raise UserError(
                f"--universe binance has no {interval} bars. "
                f"Give --interval {' or '.join(BAR_DURATIONS_MS)}."
            )
        start, end = date_range
        now_ms = to_milliseconds(download.get_utc_now())
        stop_ms = now_ms - now_ms % BAR_DURATIONS_MS[interval]
        if end:
            stop_ms = min(stop_ms, parse_period(end, 1))
        start_ms = max(parse_period(start or FIRST_MONTH), parse_period(FIRST_MONTH))
        if start_ms >= stop_ms:
            raise UserError(
                f"--universe binance runs from {FIRST_MONTH} to the last complete bar. "
                "Change the dates."
            )
        first_month = max(format_month(start_ms - WARM_UP_MS), FIRST_MONTH)
        return cls(interval, first_month, stop_ms, now_ms)

    @property
    def bar_ms(self) -> int:
        return BAR_DURATIONS_MS[self.interval]

    @property
    def start_ms(self) -> int:
        return parse_period(self.first_month)

    @property
    def last_month(self) -> str:
        """The month of the last bar's closing payment."""
        return format_month(self.stop_ms)
