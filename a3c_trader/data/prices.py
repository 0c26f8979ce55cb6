"""Loading of one ticker's cleaned bars from a file, a bundled sample or a download."""

import hashlib
import importlib.util
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from a3c_trader.data import sessions
from a3c_trader.data.adjustments import get_quoted_closes, rescale_prices
from a3c_trader.data.bar_table import BarTable
from a3c_trader.data.base_prices import has_base_prices
from a3c_trader.data.cleaning import clean_bars
from a3c_trader.data.funding import add_funding, apply_funding_column
from a3c_trader.data.markets import warn_if_rules_unknown
from a3c_trader.data.providers.download import DateRange
from a3c_trader.data.providers.exchange import validate_linear_contract
from a3c_trader.data.providers.routing import download_prices
from a3c_trader.data.readers.company_columns import find_name_changes
from a3c_trader.data.readers.custom_columns import CustomColumns
from a3c_trader.data.readers.price_file import load_price_table, parse_prices, read_funding_file
from a3c_trader.data.readers.table import Table
from a3c_trader.data.simulated import make_market
from a3c_trader.data.symbol_matching import normalize_code
from a3c_trader.data.symbols import infer_market_type, strip_broker_prefix
from a3c_trader.data.timestamps import find_row_range, format_timestamp
from a3c_trader.settings import Settings
from a3c_trader.settings.data import (
    DEFAULT_CODE,
    DEFAULT_END,
    DEFAULT_START,
    SourceSettings,
    parse_split,
)
from a3c_trader.settings.options import SettingValues
from a3c_trader.settings.run import RECURRENT_MODELS
from a3c_trader.utils import UserError, decode_surrogates, sanitize_file_name

log = logging.getLogger("a3c_trader")

SIMULATED_CODE = "SIMULATED"
SAMPLE_CODES = ("NASDAQ", "SP500", SIMULATED_CODE)
SIMULATED_SEED = 1000  # no benchmark uses this seed
PRICE_FILE_SUFFIXES = (".csv", ".xlsx", ".parquet", ".feather", ".tsv", ".txt", ".json")


@dataclass(frozen=True, eq=False, repr=False)
class PriceData(ABC):
    """The base class of `Prices` and `Universe`: a date index with a selected range of rows."""

    code: str
    market: str
    rows: range  # the indices into `dates` that --start_date and --end_date select
    flags: SettingValues  # the explicit flags that it was loaded with
    is_late: bool = field(default=False, kw_only=True)  # whether its source is a session behind
    archive_delay: int = field(default=0, kw_only=True)  # in bars, without Binance's API

    @property
    @abstractmethod
    def dates(self) -> pd.DatetimeIndex: ...

    @property
    def representative_code(self) -> str:
        """The ticker that determines the trading calendar."""
        return self.code

    def get_session_status(self, calendar: str | None) -> sessions.SessionStatus:
        """Return the session status of the last selected bar. `calendar` is --calendar."""
        dates = self.dates[: self.rows.stop]
        return sessions.compute_session_status(
            self.representative_code, self.market, dates, calendar
        )

    def format_date_range(self, rows: range) -> dict[str, str]:
        """Return the ISO timestamps of the first and the last of `rows`."""
        return {
            "first": format_timestamp(self.dates[rows.start]),
            "last": format_timestamp(self.dates[rows.stop - 1]),
        }

    def summarize_range(self) -> dict[str, str | int]:
        """Return the row count and the first and last timestamps of the selected range."""
        return {"rows": len(self.rows), **self.format_date_range(self.rows)}

    def select_dates(self, start: str | None, end: str | None) -> Self:
        """Return a copy that selects the dates from `start` to `end`. None keeps that bound."""
        requested_rows = find_row_range(self.dates, start, end)
        rows = range(
            requested_rows.start if start else self.rows.start,
            requested_rows.stop if end else self.rows.stop,
        )
        if not rows:
            raise UserError(f"{self.code} has no bars between those dates. Change them.")
        return replace(self, rows=rows)


@dataclass(frozen=True, eq=False, repr=False)
class Prices(PriceData):
    """The full price history of one ticker.

    `prices["close"]` returns a column of `bars` or of `custom_columns`, indexed by date.
    """

    bars: pd.DataFrame
    custom_columns: CustomColumns
    # The dates of the rows that close at 0. Only a universe can tell if they are bankruptcies.
    zero_close_dates: np.ndarray = field(default_factory=lambda: np.zeros(0, "datetime64[s]"))
    names: pd.Series | None = None  # the company's name from each date on, if its file states it

    def __repr__(self) -> str:
        return "<Prices of {}: {rows:,} bars, {first} to {last}>".format(
            self.code, **self.summarize_range()
        )

    def __getitem__(self, column: str) -> pd.Series:
        if column.lower() in self.bars:
            return self.bars[column.lower()].iloc[: self.rows.stop]
        values = pd.Series(self.custom_columns.read_values([column])[:, 0], self.dates, name=column)
        return values.iloc[: self.rows.stop]

    @property
    def dates(self) -> pd.DatetimeIndex:
        return self.bars.index

    def truncate_bars(self, stop_index: int) -> Prices:
        """Return a copy without the bars from `stop_index` on."""
        return replace(
            self,
            bars=self.bars.iloc[:stop_index],
            rows=range(self.rows.start, stop_index),
            custom_columns=self.custom_columns.slice_rows(0, stop_index),
        )

    def copy_last_bars(self, bar_count: int) -> Prices:
        """Return the `bar_count` bars before `rows.stop`, copied so that the rest can be freed."""
        stop_index = self.rows.stop
        start_index = max(stop_index - bar_count, 0)
        return replace(
            self,
            bars=self.bars.iloc[start_index:stop_index].copy(),
            rows=range(max(self.rows.start - start_index, 0), stop_index - start_index),
            custom_columns=self.custom_columns.slice_rows(start_index, stop_index),
        )

    def rescale_to_quoted_close(self) -> Prices:
        """Return a copy scaled so that the last selected close equals its quoted price.

        Ratios between prices are unchanged.
        """
        last_index = self.rows.stop - 1
        bars = BarTable.from_frame(self.bars)
        quoted_close = get_quoted_closes(bars)[last_index]
        adjusted_close = bars["close"][last_index]
        if quoted_close * adjusted_close > 0 and quoted_close != adjusted_close:
            rescale_prices(bars, quoted_close / adjusted_close)
            bars["close"][last_index] = quoted_close
        return replace(self, bars=bars.to_frame())

    def compute_fingerprint(self, first_date: str, last_date: str) -> str:
        """Return the SHA-256 of the timestamps and raw closes from `first_date` to `last_date`.

        Unlike adjusted closes, raw closes are not changed by later dividends.
        """
        closes = self.bars["raw_close"][pd.Timestamp(first_date) : pd.Timestamp(last_date)]
        timestamp_bytes = closes.index.to_numpy("datetime64[s]").tobytes()
        return hashlib.sha256(timestamp_bytes + closes.to_numpy("float32").tobytes()).hexdigest()


def list_code_sources(settings: Settings) -> list[tuple[str, str | None]]:
    """Return each ticker in `settings`, paired with its --data file or None."""
    if settings.source.data:
        codes = settings.source.code or [
            decode_surrogates(Path(file).stem) for file in settings.source.data
        ]
        return list(zip(codes, settings.source.data, strict=True))
    return [(code, None) for code in settings.source.code or (DEFAULT_CODE,)]


def find_local_price_file(settings: Settings, code: str) -> Path | None:
    """Return the price file named after `code` in the data directory under --home, if any."""
    data_directory = Path(settings.run.home, "data")
    stems = sanitize_file_name(code), sanitize_file_name(strip_broker_prefix(code))
    paths = (data_directory / (stem + suffix) for stem in stems for suffix in PRICE_FILE_SUFFIXES)
    return next((path for path in paths if path.exists()), None)


def load_prices(
    settings: Settings,
    code: str,
    file: str | pd.DataFrame | Table | None,
    default_dates: DateRange = (DEFAULT_START, DEFAULT_END),
    modified_time: pd.Timestamp | None = None,
    is_universe: bool = False,
) -> Prices:
    """Load and clean the bars of `code` from `file`, or else a local file, sample or download.

    `default_dates` are the defaults of --start_date and --end_date, except with `file` or a
    sample. If `file` is a parsed `Table`, `modified_time` is when its file was last modified.
    `is_universe` repairs invalid rows instead of raising UserError.
    """
    validate_linear_contract(code)
    source_settings = settings.source
    explicit_market = settings.account.market
    source = find_local_price_file(settings, code) if file is None else file
    is_sample = source is None and code.upper() in SAMPLE_CODES
    default_start, default_end = (None, None) if file is not None or is_sample else default_dates
    start = source_settings.start_date or default_start
    end = source_settings.end_date or default_end
    if start and end and start > end:
        flag = "--end_date (such as today)" if source_settings.start_date else "--start_date"
        raise UserError(f"The range would run from {start} back to {end}. Give {flag} too.")

    is_download = source is None and not is_sample
    funding_path = Path(source_settings.funding) if source_settings.funding else None
    is_fund = False
    if is_sample:
        source = read_sample(code.upper())
    elif is_download:
        source, cached_funding_path, is_fund = download_prices(
            settings, strip_broker_prefix(code), (start, end)
        )
        funding_path = funding_path or cached_funding_path
    source = Path(source) if isinstance(source, str) else source
    table = source if isinstance(source, Table) else load_price_table(source, source_settings, code)
    source_name = f"the {code.upper()} sample" if is_sample else table.source
    raw_rows, empty_row_count = parse_prices(
        table, source_settings, code, explicit_market, is_universe
    )

    names = raw_rows["name"].dropna() if "name" in raw_rows else pd.Series()
    raw_bars = BarTable.from_frame(raw_rows)
    market_type = explicit_market or infer_market_type(
        code, is_fund, names.iloc[-1] if len(names) else "", table.header_text
    )
    if not explicit_market and (
        has_funding_column(raw_bars, market_type)
        or (source_settings.funding and market_type in ("stock", "spot") and "/" not in code)
    ):
        market_type = "perpetual"
    warn_if_rules_unknown(code, market_type, settings.account)
    bars, source_rows = clean_code_rows(
        settings,
        raw_bars,
        source_name,
        code,
        market_type,
        (start, end),
        empty_row_count,
        funding_path,
        is_universe,
    )
    named_table = replace(table, source=source_name)
    custom_columns = CustomColumns.from_table(named_table, source_settings.decimal)
    custom_columns = custom_columns.take_rows(table.fields.index.get_indexer(source_rows["line"]))

    selected_rows = find_row_range(bars.index, start, end)
    flags = settings.get_explicit_values()
    zero_close_dates = find_zero_close_dates(raw_bars)
    prices = Prices(code, market_type, selected_rows, flags, bars, custom_columns, zero_close_dates)
    prices = replace(prices, names=find_name_changes(names), is_late=has_base_prices(raw_bars))
    if not is_universe and (zero_close_dates > bars.index[-1]).any():
        log.warning(
            f"{source_name}: its last close of 0 is treated as missing. "
            "If it is a bankruptcy, write a small positive price and give --adjusted."
        )
    if not is_download:
        modified_time = modified_time or get_last_modified_time([source])
        prices = drop_incomplete_bar(prices, source_settings, modified_time)
    description = "{rows:,} bars, {first} to {last}".format(**prices.summarize_range())
    log.info(f"{code}: {description}, from {source_name}.")
    if excluded_count := len(prices.dates) - prices.rows.stop:
        log.info(
            f"{excluded_count:,} newer bars are left out. --end_date today would include them."
        )
    return prices


def has_funding_column(rows: BarTable, inferred_market_type: str) -> bool:
    """Return whether `rows` have funding rates that make `inferred_market_type` a perpetual."""
    return "funding" in rows and inferred_market_type in ("stock", "spot")


def find_zero_close_dates(rows: BarTable) -> np.ndarray:
    """Return the dates of the raw `rows` whose close is 0."""
    return rows.index.values[rows["close"] == 0]


def clean_code_rows(
    settings: Settings,
    rows: BarTable,
    source: str,
    code: str,
    market_type: str,
    date_range: DateRange,
    empty_row_count: int = 0,
    funding_path: Path | None = None,
    is_universe: bool = False,
) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """Return the result of `clean_bars` under `settings`, with a perpetual's funding.

    The rates in `funding_path` take precedence over a funding column of `rows`.
    """
    bars, source_rows = clean_bars(
        rows,
        source,
        code,
        market_type,
        date_range,
        parse_declared_splits(settings.source, code),
        settings.source.adjusted,
        empty_row_count,
        is_universe=is_universe,
        # A paper account stores --split, and its source may rescale the history at any time.
        skip_applied_splits=settings.run.mode == "paper",
    )
    if not (funding_path or market_type == "perpetual" or "funding" in rows):
        return bars, source_rows
    row_range = find_row_range(bars.index, *date_range)
    if funding_path:
        rates = read_funding_file(funding_path, settings.source, code)
        # A model's own file may end before the last bar. Only a belief state needs every payment.
        is_inherited = bool(settings.source.funding) and "funding" not in settings.explicit_names
        is_stateless = settings.run.mode == "predict" and settings.run.model not in RECURRENT_MODELS
        bars = add_funding(bars, rates, row_range, is_universe or (is_inherited and is_stateless))
    elif market_type == "perpetual" or "funding" in bars:
        bars = apply_funding_column(bars, row_range, source)
    return bars, source_rows


def get_last_modified_time(sources: Iterable[object]) -> pd.Timestamp | None:
    """Return the latest modification time, in UTC, of the paths among `sources`, if any."""
    modified_times = [source.stat().st_mtime for source in sources if isinstance(source, Path)]
    return pd.Timestamp(max(modified_times), unit="s") if modified_times else None


def drop_incomplete_bar(
    prices: Prices, source_settings: SourceSettings, modified_time: pd.Timestamp | None
) -> Prices:
    """Return `prices` without its last bar if that bar was incomplete at `modified_time`.

    Brokers' exports include the bar in progress.
    """
    if prices.rows.stop < len(prices.dates) or len(prices.rows) < 2:
        return prices
    status = sessions.detect_incomplete_bar(
        prices.code, prices.market, prices.dates, source_settings.calendar, modified_time
    )
    if not status:
        return prices
    log.warning(
        f"{prices.code}: its bar of {format_timestamp(prices.dates[-1])} is left out, because it "
        f"was saved before it finishes, at {sessions.format_local_time(status.end_time)} by "
        f"--calendar "
        f"{status.calendar}."
    )
    return prices.truncate_bars(len(prices.dates) - 1)


def parse_declared_splits(source_settings: SourceSettings, code: str) -> dict[pd.Timestamp, float]:
    """Return the ratio, by date, of each --split that names `code` or no ticker."""
    return {
        pd.Timestamp(date): ratio
        for date, ratio, split_code in map(parse_split, source_settings.split)
        if not split_code or normalize_code(split_code) == normalize_code(code)
    }


def read_sample(code: str) -> pd.DataFrame:
    """Return the bars of the sample `code`: generated for SIMULATED, or else from `arch`.

    The data file of `arch` is read directly, because importing the package is slow.
    """
    if code == SIMULATED_CODE:
        log.info(
            f"{code} is no real market: it has a synthetic signal, to show a significant result."
        )
        bars = make_market("echo", seed=SIMULATED_SEED)[0]
        return bars.rename(columns=str.lower).rename_axis("date")
    package_spec = importlib.util.find_spec("arch")
    assert package_spec and package_spec.origin
    path = Path(package_spec.origin).parent / "data" / code.lower() / f"{code.lower()}.csv.gz"
    bars = pd.read_csv(path, index_col="Date", parse_dates=True, date_format="%m/%d/%Y")
    return bars.rename(columns=str.lower).rename_axis("date").astype(float)
