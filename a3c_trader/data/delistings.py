"""The dates on which a code counts as delisted, and whether its later bars are the same company's.

Until bars resume, a halt without rows cannot be told from a delisting. So every absence of
`DELISTING_GRACE_SESSIONS` counts as a delisting, which the next bar may reverse. No earlier date
depends on that bar.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from a3c_trader.data.bar_arrays import get_column_values
from a3c_trader.data.code_calendars import DELISTING_GRACE_SESSIONS, CodeCalendars
from a3c_trader.data.instruments import DERIVATIVE_MARKET_TYPES
from a3c_trader.data.prices import Prices

MAX_HALT_SESSIONS = 60  # without rows or names, a longer absence ends with another company's bars
# A code is delisted on the dates `start:stop`. `stop` is its next bar, or else the date count.
DELISTING_DTYPE = np.dtype([("code", int), ("start", int), ("stop", int), ("is_reversed", bool)])


@dataclass(frozen=True)
class Listings:
    """When each code of a universe has a session, and when it is delisted."""

    calendars: CodeCalendars
    delistings: np.ndarray  # of DELISTING_DTYPE

    @classmethod
    def from_bar_mask(
        cls,
        price_series: Sequence[Prices],
        dates: pd.DatetimeIndex,
        has_bar: np.ndarray,
        names: Mapping[str, pd.Series],
    ) -> Listings:
        """Find the delistings in `has_bar`, which has shape (codes, dates).

        `names` has, by code, the company's name from each date on, where the source states it.
        """
        calendars = CodeCalendars.from_bar_mask(price_series, dates, has_bar)
        delistings = [
            delisting
            for column, prices in enumerate(price_series)
            for delisting in find_delistings(
                prices, column, has_bar[column], calendars, names.get(prices.code)
            )
        ]
        return cls(calendars, np.array(delistings, DELISTING_DTYPE))

    def get_closed_mask(self, rows: range, columns: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return a (rows, columns) mask of the dates on which a code's market has no session."""
        return self.calendars.get_closed_mask(rows, np.asarray(columns, int))

    def get_delisted_mask(self, rows: range, columns: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return a (rows, columns) mask of the dates from a delisting until the code's next bar."""
        return build_interval_mask(self.delistings, rows, columns)

    def get_resumed_mask(self, rows: range, columns: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return a (rows, columns) mask of the bars that show a delisting to have been a halt."""
        intervals = self.delistings[self.delistings["is_reversed"]]
        intervals["start"] = intervals["stop"]
        intervals["stop"] += 1
        return build_interval_mask(intervals, rows, columns)

    def get_final_stop_rows(self, column: int) -> np.ndarray:
        """Return the rows from which the bars in `column`, if any, belong to another company."""
        delistings = self.delistings
        return delistings["stop"][(delistings["code"] == column) & ~delistings["is_reversed"]]


def find_delistings(
    prices: Prices,
    column: int,
    has_bar: np.ndarray,
    calendars: CodeCalendars,
    names: pd.Series | None,
) -> list[tuple[int, int, int, bool]]:
    """Return the `DELISTING_DTYPE` records of `prices`, whose dates are those of `has_bar`."""
    date_count = len(has_bar)
    rows = np.flatnonzero(has_bar)
    next_rows = np.append(rows[1:], date_count)
    bar_indices = np.flatnonzero(next_rows - rows > 1)
    if not len(bar_indices):
        return []
    calendar_indices = calendars.get_calendar_indices(rows[bar_indices], column)
    session_numbers = calendars.session_counts[calendar_indices, rows[bar_indices]]
    missed_counts = calendars.session_counts[calendar_indices, next_rows[bar_indices] - 1]
    missed_counts -= session_numbers
    last_index = len(rows) - 1
    is_bankruptcy = get_column_values(prices.bars, "close") == 0
    is_bankruptcy &= prices.market not in DERIVATIVE_MARKET_TYPES
    is_write_off = is_bankruptcy[bar_indices]
    delistings = []
    for index in np.flatnonzero(is_write_off | (missed_counts >= DELISTING_GRACE_SESSIONS)):
        bar_index = bar_indices[index]
        session_counts = calendars.session_counts[calendar_indices[index]]
        start_row = session_counts.searchsorted(session_numbers[index] + DELISTING_GRACE_SESSIONS)
        if is_write_off[index]:
            start_row = rows[bar_index] + 1
        can_resume = bar_index < last_index and not is_write_off[index]
        is_reversed = can_resume and (
            is_bankruptcy[bar_index + 1]
            or is_same_company(prices.dates[bar_index : bar_index + 2], missed_counts[index], names)
        )
        delistings.append((column, start_row, next_rows[bar_index], is_reversed))
    return delistings


def is_same_company(dates: pd.DatetimeIndex, missed_count: int, names: pd.Series | None) -> bool:
    """Return whether the bars on both `dates`, `missed_count` sessions apart, are one company's."""
    if names is not None:
        old_name, new_name = names.reindex(dates, method="ffill").fillna("")
        if old_name and new_name:
            return old_name.casefold() == new_name.casefold()
    return missed_count <= MAX_HALT_SESSIONS


def build_interval_mask(
    intervals: np.ndarray, rows: range, columns: Sequence[int] | np.ndarray
) -> np.ndarray:
    """Return a (rows, columns) mask of `intervals`, which are records of `DELISTING_DTYPE`."""
    mask = np.zeros((len(rows), len(columns)), bool)
    is_overlapping = (intervals["stop"] > rows.start) & (intervals["start"] < rows.stop)
    indices_by_column = {column: index for index, column in enumerate(np.asarray(columns).tolist())}
    for column, start_row, stop_row, _ in intervals[is_overlapping].tolist():
        if (index := indices_by_column.get(column)) is not None:
            mask[max(start_row - rows.start, 0) : stop_row - rows.start, index] = True
    return mask
