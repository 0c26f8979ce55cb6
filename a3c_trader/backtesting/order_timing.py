"""When to place the next orders: for which open, and whether before or after it."""

import logging
from dataclasses import dataclass

import numpy as np
import pandas as pd

from a3c_trader.backtesting.schedule import find_next_rebalance_date
from a3c_trader.data import sessions
from a3c_trader.data.prices import PriceData
from a3c_trader.data.providers import download
from a3c_trader.data.timestamps import DAY, format_timestamp, infer_bar_interval
from a3c_trader.serialization import JsonObject
from a3c_trader.settings import Settings

log = logging.getLogger("a3c_trader")

BEFORE_OPEN = "before_open"
AFTER_OPEN = "after_open"
KOREAN_RESERVE_RATIO = 1.3  # a Korean market order reserves cash at the upper price limit


def delay_session_status(
    status: sessions.SessionStatus, dates: pd.DatetimeIndex, delay: int
) -> sessions.SessionStatus:
    """Return `status`, of the last of `dates`, with the deadlines of a fill `delay` bars later."""
    if not delay or status.end_time == status.next_end_time:  # or too old for a schedule
        return status
    bar_interval = infer_bar_interval(dates[-sessions.RECENT_BAR_COUNT :])
    schedule, _ = sessions.load_schedule(status.calendar, download.get_utc_now().date())
    if bar_interval < 0.8 * DAY:
        open_times = sessions.list_schedule_times(schedule, ["open", "break_end"])
        close_times = sessions.list_schedule_times(schedule, ["break_start", "close"])
        max_duration = bar_interval
    else:
        periods = schedule.groupby(
            schedule.index.to_period(sessions.get_period_frequency(bar_interval))
        )
        open_times = pd.DatetimeIndex(periods["open"].min())
        close_times = pd.DatetimeIndex(periods["close"].max())
        max_duration = sessions.CALENDAR_MARGIN
    grace_period = sessions.GRACE_PERIOD_FRACTION * min(bar_interval, DAY)
    deadline, end_time = status.order_deadline, status.next_end_time
    for _ in range(delay):
        index = min(int(close_times.searchsorted(end_time, "right")), len(close_times) - 1)
        open_time = max(end_time, open_times[index])
        deadline = max(open_time, end_time + grace_period)
        end_time = min(open_time + max_duration, close_times[index])
    return status._replace(order_deadline=deadline, next_end_time=end_time)


def compute_order_status(price_data: PriceData, settings: Settings) -> sessions.SessionStatus:
    """Return the deadlines of an order after the last selected bar of `price_data`."""
    status = price_data.get_session_status(settings.source.calendar)
    dates = price_data.dates[: price_data.rows.stop]
    return delay_session_status(status, dates, settings.execution.delay)


def classify_order_timing(
    is_opening: np.ndarray, margins: np.ndarray, free_equity: float, market_type: str
) -> np.ndarray:
    """Return BEFORE_OPEN or AFTER_OPEN for each order, in descending priority.

    A sale pays for nothing until it has filled. So an order that `is_opening` precedes the open
    only while `free_equity` covers the `margins` that the broker reserves for it.
    """
    reserve_ratio = KOREAN_RESERVE_RATIO if market_type.startswith("krx") else 1.0
    reserves = reserve_ratio * np.cumsum(margins * is_opening)
    return np.where(is_opening & (reserves > free_equity), AFTER_OPEN, BEFORE_OPEN)


def log_order_timing(orders: pd.DataFrame) -> None:
    """Explain the `timing` column of `orders`, if any of them must wait for the open."""
    if late_count := int((orders["timing"] == AFTER_OPEN).sum()):
        log.info(
            f"Place {len(orders) - late_count:,} before the open, and {late_count:,} just after "
            "it, when the sales have filled and the cash that the broker reserves is free."
        )


@dataclass(frozen=True)
class OrderSchedule:
    """How the execution settings apply to one set of orders.

    Attributes:
        deadline: The UTC time of the open that delayed orders are for, if the bars are recent.
        next_rebalance: The date of the next rebalance, if this bar is none and that is known.
        is_over_budget: Whether `--max_turnover` has reduced the orders.
    """

    delay: int = 0
    deadline: pd.Timestamp | None = None
    is_rebalance: bool = True
    next_rebalance: str | None = None
    is_over_budget: bool = False

    @classmethod
    def from_prices(
        cls, price_data: PriceData, settings: Settings, is_rebalance: bool, is_over_budget: bool
    ) -> OrderSchedule:
        execution = settings.execution
        deadline = next_rebalance = None
        if execution.delay:
            status = compute_order_status(price_data, settings)
            deadline = status.order_deadline if status.order_deadline > status.end_time else None
        if not is_rebalance:
            calendar = settings.source.calendar
            date = find_next_rebalance_date(price_data, execution.rebalance, calendar)
            next_rebalance = format_timestamp(date) if date else None
        return cls(execution.delay, deadline, is_rebalance, next_rebalance, is_over_budget)

    @property
    def summary(self) -> JsonObject:
        """The keys of `prediction` in summary.json. Those at their defaults are omitted."""
        fields = {
            "delay": self.delay,
            "open_time": self.deadline and f"{self.deadline:%Y-%m-%dT%H:%M:%SZ}",
            "off_schedule": not self.is_rebalance,
            "next_rebalance": self.next_rebalance,
            "over_budget": self.is_over_budget,
        }
        return {name: value for name, value in fields.items() if value}

    def log_notes(self) -> None:
        if not self.is_rebalance:
            next_date = (
                f" The next is that of {self.next_rebalance}." if self.next_rebalance else ""
            )
            log.info(
                f"This bar is not a rebalance, so only forced sales are ordered.{next_date} "
                "To trade now, give --rebalance 1."
            )
        if self.is_over_budget:
            log.info("--max_turnover has reduced the orders.")
        if self.delay:
            time = f", at {sessions.format_local_time(self.deadline)}" if self.deadline else ""
            log.info(
                f"With --delay {self.delay}, this is for the open {self.delay + 1} bars after "
                f"that bar{time}."
            )
