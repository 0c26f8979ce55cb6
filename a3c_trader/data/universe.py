"""A set of tickers aligned on one calendar, and its constituents on each date."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from a3c_trader.data.bar_arrays import get_column_values
from a3c_trader.data.code_calendars import DELISTING_GRACE_SESSIONS, SATURDAY, fill_closed_dates
from a3c_trader.data.delistings import MAX_HALT_SESSIONS, Listings
from a3c_trader.data.instruments import DERIVATIVE_MARKET_TYPES, Instrument, choose_instrument
from a3c_trader.data.prices import PriceData, Prices
from a3c_trader.data.readers.reference_tables import InstrumentOverrides
from a3c_trader.data.symbol_matching import build_code_index, normalize_code
from a3c_trader.data.timestamps import DAY, DAYS_PER_YEAR, format_timestamp, infer_bar_interval
from a3c_trader.settings.account import AccountSettings
from a3c_trader.settings.options import SettingValues
from a3c_trader.settings.portfolio import PortfolioSettings

log = logging.getLogger("a3c_trader")

TRANSPOSE_BLOCK_ROWS = 256
MIN_SURVIVORSHIP_CHECK_YEARS = 5
MIN_SURVIVORSHIP_CHECK_CODE_COUNT = 10
MIN_ANNUAL_DELISTING_RATE = 0.005  # a fraction of the tickers; real markets have several percent


class ConstituentRules(NamedTuple):
    """What the constituents were chosen by. `intervals` are those of --members, if given."""

    settings: PortfolioSettings
    account: AccountSettings
    intervals: pd.DataFrame | None


@dataclass(frozen=True, eq=False, repr=False)
class Universe(PriceData):
    """The price histories of many tickers.

    `universe["close"]` and `universe.membership` are DataFrames of shape (dates, codes).
    """

    price_series: tuple[Prices, ...]
    calendar: pd.DatetimeIndex  # every date on which any ticker has a bar
    is_constituent: np.ndarray  # (dates, codes): the constituents, including briefly halted ones
    # (dates, codes): whether the latest session of the code's market had a bar that is not a halt
    is_tradable: np.ndarray
    instruments: Mapping[str, InstrumentOverrides]  # from --instruments, by normalized ticker
    listings: Listings
    # By code, the company's name from each date on, where a long table states it.
    company_names: Mapping[str, pd.Series]
    constituent_rules: ConstituentRules | None = None
    default_lots: Mapping[str, float] = field(default_factory=dict)  # the source's, by code

    @classmethod
    def from_price_series(
        cls,
        name: str,
        price_series: tuple[Prices, ...],
        calendar: pd.DatetimeIndex,
        rows: range,
        flags: SettingValues,
        instruments: Mapping[str, InstrumentOverrides],
        company_names: Mapping[str, pd.Series] | None = None,
    ) -> Universe:
        """Align `price_series` on `calendar`, with every tradable code as a constituent.

        `company_names` has, by code, the company's name from each date on.
        """
        has_bar = np.zeros((len(price_series), len(calendar)), bool)
        has_trades = np.zeros(has_bar.shape, bool)
        for column, prices in enumerate(price_series):
            date_indices = find_date_indices(calendar, prices.dates.values)
            has_bar[column][date_indices] = True
            has_trades[column][date_indices] = get_column_values(prices.bars, "halted") == 0
        listings = Listings.from_bar_mask(price_series, calendar, has_bar, company_names or {})
        for column, is_closed in listings.calendars.list_closures():
            has_trades[column] = fill_closed_dates(has_trades[column][~is_closed], is_closed)
        is_tradable = transpose_mask(has_trades)
        return cls(
            code=name,
            market=Counter(prices.market for prices in price_series).most_common(1)[0][0],
            rows=rows,
            flags=flags,
            price_series=price_series,
            calendar=calendar,
            is_constituent=is_tradable,
            is_tradable=is_tradable,
            instruments=instruments,
            listings=listings,
            company_names=company_names or {},
        )

    def __repr__(self) -> str:
        description = "{rows:,} dates, {first} to {last}".format(**self.summarize_range())
        return f"<Universe {self.code}: {len(self.price_series):,} codes, {description}>"

    def __getitem__(self, column: str) -> pd.DataFrame:
        table = pd.DataFrame({prices.code: prices[column] for prices in self.price_series})
        return table.reindex(self.calendar[: self.rows.stop])

    @property
    def dates(self) -> pd.DatetimeIndex:
        return self.calendar

    @property
    def representative_code(self) -> str:
        return next(prices.code for prices in self.price_series if prices.market == self.market)

    @property
    def codes(self) -> list[str]:
        return [prices.code for prices in self.price_series]

    @property
    def membership(self) -> pd.DataFrame:
        return pd.DataFrame(
            self.get_tradable_constituents(range(self.rows.stop)),
            self.calendar[: self.rows.stop],
            self.codes,
        )

    @property
    def is_derivative(self) -> bool:
        return self.market in DERIVATIVE_MARKET_TYPES

    @cached_property
    def code_indices(self) -> dict[str, int]:
        """The column index of each normalized ticker."""
        return build_code_index(self.codes)

    def get_tradable_constituents(self, rows: range) -> np.ndarray:
        """Return a (rows, codes) mask of the tradable constituents, which can be ranked."""
        return (
            self.is_constituent[rows.start : rows.stop] & self.is_tradable[rows.start : rows.stop]
        )

    def to_long_table(self) -> pd.DataFrame:
        """Return the cleaned bars of the selected range, with one row per ticker and date."""
        columns = ["open", "high", "low", "close", "volume", "raw_close"]
        bars_by_code = {
            prices.code: prices.bars[columns].iloc[prices.rows.start : prices.rows.stop]
            for prices in self.price_series
        }
        return pd.concat(bars_by_code, names=["code"]).reset_index()[["date", "code", *columns]]

    def get_membership_intervals(self) -> pd.DataFrame:
        """Return the inclusive membership intervals, in the columns `code`, `start` and `end`."""
        is_constituent = self.is_constituent[self.rows.start : self.rows.stop].T
        code_indices, offsets = np.nonzero(np.diff(is_constituent, prepend=False, append=False))
        return pd.DataFrame(
            {
                "code": np.array(self.codes)[code_indices[::2]],
                "start": self.calendar[self.rows.start + offsets[::2]],
                "end": self.calendar[self.rows.start + offsets[1::2] - 1],
            }
        )

    def get_date_indices(
        self, prices: Prices, bars: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Return the index into `calendar` of each bar of `prices` that `bars` selects."""
        return find_date_indices(self.calendar, prices.dates.values[bars])

    def build_instrument(self, code: str, market_type: str, account: AccountSettings) -> Instrument:
        """Return the instrument for `code`, with its --instruments row overriding `account`."""
        overrides = self.instruments.get(normalize_code(code), {})
        if not account.lot and code in self.default_lots:
            account = replace(account, lot=self.default_lots[code])
        is_long_only = account.long_only or not (self.is_derivative or account.market_neutral)
        code_account = replace(account, long_only=is_long_only, **overrides)
        return choose_instrument(code, market_type, code_account)

    @property
    def delisted_count(self) -> int:
        """The number of constituents whose bars end within the selected range."""
        delistings = self.listings.delistings
        is_in_range = (delistings["start"] > self.rows.start) & (
            delistings["start"] < self.rows.stop
        )
        columns = delistings["code"][is_in_range & ~delistings["is_reversed"]]
        return int(self.is_constituent.any(0)[columns].sum())

    @property
    def halt_count(self) -> int:
        """The number of the constituents' halted bars within the selected range."""
        count = 0
        for column in np.flatnonzero(self.is_constituent[self.rows.start : self.rows.stop].any(0)):
            prices = self.price_series[column]
            rows = self.get_date_indices(prices, get_column_values(prices.bars, "halted") != 0)
            rows = rows[(rows >= self.rows.start) & (rows < self.rows.stop)]
            count += int(self.is_constituent[rows, column].sum())
        return count

    @property
    def has_survivorship_bias(self) -> bool:
        """Whether the delisting rate is implausibly low, which suggests survivorship bias."""
        duration = self.calendar[self.rows.stop - 1] - self.calendar[self.rows.start]
        year_count = duration / DAY / DAYS_PER_YEAR
        code_count = int(self.is_constituent.any(0).sum())
        return (
            year_count >= MIN_SURVIVORSHIP_CHECK_YEARS
            and code_count >= MIN_SURVIVORSHIP_CHECK_CODE_COUNT
            and self.market != "futures"
            and self.delisted_count < MIN_ANNUAL_DELISTING_RATE * year_count * code_count
        )


def transpose_mask(mask: np.ndarray) -> np.ndarray:
    """Return the contiguous transpose of `mask`, copied in blocks that fit the CPU's cache."""
    result = np.empty(mask.shape[::-1], bool)
    for start in range(0, len(mask), TRANSPOSE_BLOCK_ROWS):
        block = slice(start, start + TRANSPOSE_BLOCK_ROWS)
        result[:, block] = mask[block].T
    return result


def find_date_indices(calendar: pd.DatetimeIndex, dates: np.ndarray) -> np.ndarray:
    """Return the index into `calendar` of each of `dates`, which are a sorted subset of it."""
    calendar_dates = calendar.values
    if len(dates):
        first_index, last_index = calendar_dates.searchsorted(dates[[0, -1]])
        if last_index - first_index == len(dates) - 1:  # most codes miss no date
            return np.arange(first_index, last_index + 1)
    return calendar_dates.searchsorted(dates)


def drop_partial_dates(universe: Universe) -> Universe:
    """Return `universe` without the last dates, if most of its codes have no bar on them yet.

    While files are being refreshed, the codes that are still behind would look halted.
    """
    rows = universe.rows[-MAX_HALT_SESSIONS:]
    dates = universe.calendar[rows.start : rows.stop]
    columns = np.arange(len(universe.price_series))
    is_complete = universe.listings.get_closed_mask(rows, columns)
    if infer_bar_interval(dates) > DAY / 2:  # a market's weekday without bars may be a late file
        is_complete &= (dates.day_of_week >= SATURDAY)[:, None]
    is_complete &= universe.is_tradable[rows.start : rows.stop]
    first_date, last_date = dates.values[[0, -1]]
    for column, prices in enumerate(universe.price_series):
        bar_dates = prices.dates.values
        bars = slice(bar_dates.searchsorted(first_date), bar_dates.searchsorted(last_date, "right"))
        is_complete[universe.get_date_indices(prices, bars) - rows.start, column] = True
    counts = pd.Series(is_complete.sum(1))
    expected_counts = counts.rolling(DELISTING_GRACE_SESSIONS, min_periods=1).max()
    is_partial = 2 * counts[::-1].cummax()[::-1] < expected_counts
    if not is_partial.any():
        return universe
    first_index = int(is_partial.argmax())
    log.warning(
        f"Most codes have no bar for {format_timestamp(dates[first_index])} yet, "
        f"so the bars end on {format_timestamp(dates[first_index - 1])}."
    )
    return replace(universe, rows=range(universe.rows.start, rows[first_index]))
