"""Incremental loading of a universe's tickers, with their errors collected for one report."""

import contextlib
import logging
import threading
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from a3c_trader.data.adjustments import SplitError
from a3c_trader.data.base_prices import has_base_prices
from a3c_trader.data.cleaning import NoBarsError
from a3c_trader.data.currencies import find_currency_column, infer_currency, normalize_currency
from a3c_trader.data.markets import warn_if_rules_unknown
from a3c_trader.data.outliers import format_truncated_list
from a3c_trader.data.prices import (
    Prices,
    clean_code_rows,
    drop_incomplete_bar,
    find_zero_close_dates,
    get_last_modified_time,
    has_funding_column,
    load_prices,
)
from a3c_trader.data.providers.download import DateRange, ServiceUnavailableError
from a3c_trader.data.readers.column_names import PRICE_COLUMN_ALIASES
from a3c_trader.data.readers.custom_columns import CustomColumns
from a3c_trader.data.readers.layout import ColumnSpec
from a3c_trader.data.readers.long_tables import (
    CodeRows,
    LongTable,
    LongTableAccumulator,
    ParseOptions,
    parse_long_table,
)
from a3c_trader.data.readers.price_file import add_accounting_columns, load_table
from a3c_trader.data.readers.reference_tables import read_instrument_overrides
from a3c_trader.data.readers.table import Table
from a3c_trader.data.symbol_matching import build_code_index, format_code_list, normalize_code
from a3c_trader.data.symbols import NUMERIC_CODE_PATTERN, infer_market_type, infer_numeric_market
from a3c_trader.data.table_cache import TableCache
from a3c_trader.data.timestamps import find_row_range
from a3c_trader.settings import Settings
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")

LONG_TABLE_SIZE_FACTOR = 10  # a long table's size limit, as a multiple of a single-ticker file's
UNIVERSE_COLUMN_SPEC = ColumnSpec(
    PRICE_COLUMN_ALIASES, "close", None, LONG_TABLE_SIZE_FACTOR, reads_all_codes=True
)
SIX_DIGIT_MARKETS = ("krx", "krx_etf", "china", "china_etf")


class DuplicateCodeError(Exception):
    """Two sources provide the same ticker, which is the exception's argument."""


def load_universe_table(source: Path | pd.DataFrame, is_only_source: bool) -> Table:
    """Load `source`. Among several sources, a wide table's headers must look like tickers."""
    table = load_table(source, UNIVERSE_COLUMN_SPEC)
    codes = list(table.tables_by_code)
    if not is_only_source and 2 * sum(code != code.upper() for code in codes) > len(codes):
        raise UserError(
            f"{table.source} has no column for: close. Its columns are {format_code_list(codes)}. "
            "If those are codes, write them in upper case. If not, rename them in English."
        )
    return table


def get_suffix(source: Path | pd.DataFrame) -> str:
    return source.suffix.lower() if isinstance(source, Path) else ""


class UniverseLoader:
    """An accumulator of price series, which defers per-ticker errors to `report_errors`."""

    def __init__(
        self, settings: Settings, date_range: DateRange, keep_columns: bool, uses_cache: bool
    ) -> None:
        self.settings = settings
        self.date_range = date_range
        self.flags = settings.get_explicit_values()
        instruments_file = settings.universe.instruments
        self.instruments = (
            read_instrument_overrides(Path(instruments_file), settings.source)
            if instruments_file
            else {}
        )
        self.parse_options = ParseOptions.from_settings(settings, keep_columns)
        cache_directory = Path(settings.run.home, "data", "cache")
        self.cache = TableCache(cache_directory, self.parse_options) if uses_cache else None
        self.long_tables = LongTableAccumulator(settings)
        self.prices_by_code: dict[str, Prices] = {}  # the keys are normalized tickers
        self.errors_by_code: dict[str, str] = {}
        self.stated_currencies: dict[str, str] = {}  # from currency columns, by ticker
        self.numeric_market: str | None = None  # of the tickers that are bare numbers
        source = settings.source
        self.selected_keys = (
            set(map(normalize_code, source.code)) if source.has_code_filter else None
        )
        self.unused_columns = self.long_tables.unused_columns
        self.file_errors_by_suffix: dict[str, str] = {}  # of files that could not be parsed
        self.long_table_suffixes: set[str] = set()
        self.long_table_sources: list[Path | pd.DataFrame] = []
        self.suspected_splits: list[str] = []  # in the format of --split
        self.warning_records: list[logging.LogRecord] = []
        self.default_lots: dict[str, float] = {}
        self.archive_delay = 0

    def get_explicit_market(self, code: str) -> str | None:
        """Return the market type that --instruments, or else --market, sets for `code`."""
        overrides = self.instruments.get(normalize_code(code), {})
        return overrides.get("market", self.settings.account.market)

    def get_currency(self, prices: Prices) -> str | None:
        """Return the currency of `prices`: given, stated in its table, or implied by its ticker."""
        overrides = self.instruments.get(normalize_code(prices.code), {})
        currency = overrides.get("currency", self.settings.account.currency)
        if currency := currency or self.stated_currencies.get(prices.code):
            return normalize_currency(currency)
        return infer_currency(prices.code, prices.market, self.numeric_market)

    def is_selected(self, code: str) -> bool:
        """Return whether --code names `code`, or selects no tickers."""
        keys = self.selected_keys
        return keys is None or not keys.isdisjoint(build_code_index([code]))

    def restore_leading_zeros(self, codes: Collection[str], source_text: str = "") -> list[str]:
        """Infer `numeric_market` from `codes`, and return them padded if it has six-digit codes."""
        self.numeric_market = infer_numeric_market(codes, source_text) or self.numeric_market
        return [
            code.zfill(6)
            if code.isdigit()
            and (self.get_explicit_market(code) or self.numeric_market) in SIX_DIGIT_MARKETS
            else code
            for code in codes
        ]

    @contextlib.contextmanager
    def capture_errors(self, code: str) -> Iterator[None]:
        """Collect the user errors and warnings of loading `code`, instead of propagating them.

        This thread's log records are lowered to DEBUG, so that they go to run.log only. One line
        per ticker would be too much console output.
        """
        thread_id = threading.get_ident()

        def lower_log_level(record: logging.LogRecord) -> bool:
            if record.thread == thread_id:
                if record.levelno >= logging.WARNING:
                    self.warning_records.append(record)
                record.levelno = logging.DEBUG
            return log.isEnabledFor(record.levelno)

        log.addFilter(lower_log_level)
        try:
            yield
        except SplitError as error:
            log.info(str(error))
            self.suspected_splits += [f"{split}:{code}" for split in error.suggested_splits]
        except NoBarsError as error:
            log.info(str(error))
        except ServiceUnavailableError as error:
            # Without its latest bars, the code would be treated as halted or delisted.
            raise ServiceUnavailableError(
                f"{code} could not be downloaded. {error} The earlier codes are cached, "
                "so the same command resumes."
            ) from None
        except UserError as error:
            self.errors_by_code[code] = str(error)
        finally:
            log.removeFilter(lower_log_level)

    def add_prices(self, prices: Prices) -> None:
        """Store `prices`, or raise `DuplicateCodeError` if its ticker is already loaded."""
        if self.prices_by_code.setdefault(normalize_code(prices.code), prices) is not prices:
            raise DuplicateCodeError(prices.code)

    def add_code(
        self, code: str, table: Table | None = None, modified_time: pd.Timestamp | None = None
    ) -> None:
        """Load `code` with `load_prices`, from `table` if it is given."""
        if not self.is_selected(code):
            return
        market_type = self.get_explicit_market(code)
        # `load_prices` sees only one code, and six digits alone suggest Korea.
        if not market_type and self.numeric_market == "china" and NUMERIC_CODE_PATTERN.match(code):
            market_type = infer_market_type(code, numeric_market=self.numeric_market)
        currencies = find_currency_column(table.extra_fields) if table else None
        if currencies is not None and len(currencies):
            self.stated_currencies[code] = currencies.iloc[-1]
        settings = self.settings
        if market_type != settings.account.market:
            settings = settings.with_values(market=market_type)
        with self.capture_errors(code):
            prices = load_prices(
                settings, code, table, self.date_range, modified_time, is_universe=True
            )
            self.unused_columns |= dict.fromkeys(
                prices.custom_columns.list_unused_columns(settings.inputs.features)
            )
            self.add_prices(prices)

    def add_table(
        self, code: str, source: Path | pd.DataFrame, is_only_source: bool = False
    ) -> None:
        """Load each ticker of the wide table in `source`, or append it to `long_tables`.

        Any other table is loaded as `code`.
        """
        if self.cache and isinstance(source, Path):
            parse_source = partial(self.parse_source, code, source, is_only_source)
            long_table = self.cache.load_table(source, parse_source)
        else:
            long_table = self.parse_source(code, source, is_only_source)
        if long_table:
            self.long_tables.add_table(long_table)
            self.long_table_suffixes.add(get_suffix(source))
            self.long_table_sources.append(source)
        # Skipping an unreadable file in a series of long tables would leave a gap in every ticker.
        for failed_suffix in self.long_table_suffixes & self.file_errors_by_suffix.keys():
            raise UserError(self.file_errors_by_suffix[failed_suffix])

    def append_complete_rows(self, rows: pd.DataFrame) -> None:
        """Append the long table `rows`, which are newer than the modification of any file."""
        self.add_table("the appended rows", rows)
        self.long_table_sources.clear()

    def parse_source(
        self, code: str, source: Path | pd.DataFrame, is_only_source: bool
    ) -> LongTable | None:
        """Return the long table in `source`, or else load its tickers and return None."""
        table = None
        with self.capture_errors(code):
            table = load_universe_table(source, is_only_source)
        if not table:
            self.file_errors_by_suffix[get_suffix(source)] = self.errors_by_code[code]
        elif tables := table.tables_by_code:
            modified_time = get_last_modified_time([source])
            codes = self.restore_leading_zeros(tables, table.header_text)
            for column_code, code_table in zip(codes, tables.values(), strict=True):
                self.add_code(column_code, add_accounting_columns(code_table), modified_time)
        elif long_table := parse_long_table(table, self.parse_options):
            return long_table
        else:
            self.add_code(code, table, get_last_modified_time([source]))
        return None

    def add_rows(
        self, code_rows: CodeRows, custom_columns: CustomColumns, modified_time: pd.Timestamp | None
    ) -> None:
        """Clean and store the rows of one ticker from the long tables."""
        code, name, currency, rows = code_rows
        if not self.is_selected(code):
            return
        if currency:
            self.stated_currencies[code] = currency
        settings = self.settings
        explicit_market = self.get_explicit_market(code)
        market_type = explicit_market or infer_market_type(
            code, name=name, numeric_market=self.numeric_market
        )
        if not explicit_market and has_funding_column(rows, market_type):
            market_type = "perpetual"
        with self.capture_errors(code):
            if not explicit_market and normalize_code(code) not in self.instruments:
                warn_if_rules_unknown(code, market_type, settings.account)
            bars, source_rows = clean_code_rows(
                settings, rows, code, code, market_type, self.date_range, is_universe=True
            )
            custom_columns = replace(custom_columns, row_indices=source_rows["place"])
            selected_rows = find_row_range(bars.index, *self.date_range)
            zero_dates = find_zero_close_dates(rows)
            prices = Prices(
                *(code, market_type, selected_rows, self.flags, bars, custom_columns, zero_dates),
                is_late=has_base_prices(rows),
            )
            if settings.source.universe != "binance":  # whose download keeps only complete bars
                prices = drop_incomplete_bar(prices, settings.source, modified_time)
            self.add_prices(prices)

    def merge_results(self, other: UniverseLoader) -> None:
        """Add the price series, errors and warnings of `other` to this loader."""
        for prices in other.prices_by_code.values():
            self.add_prices(replace(prices, flags=self.flags))
        self.errors_by_code.update(other.errors_by_code)
        self.stated_currencies.update(other.stated_currencies)
        self.unused_columns.update(other.unused_columns)
        self.suspected_splits += other.suspected_splits
        self.warning_records += other.warning_records

    def report_errors(self) -> None:
        """Log the collected errors and warnings, grouping tickers that have the same warning.

        Raise `UserError` if there are suspected splits, or if no ticker was loaded.
        """
        if self.suspected_splits:
            split_flag = f"--split {' '.join(self.suspected_splits)}"
            log.debug(f"All of the jumps: {split_flag}")
            raise UserError(
                f"{len(self.suspected_splits):,} jumps look like unadjusted splits. If the prices "
                "are adjusted already, give --adjusted. If not, check each ratio (1 is a real "
                f"move) and declare them: {split_flag}"
            )
        flag = "--universe" if self.settings.source.universe else "--data"
        if not self.prices_by_code:
            default_message = "No code has bars between those dates. Change them."
            if self.selected_keys:
                default_message = f"No --code has bars in {flag} between those dates. Check them."
            raise UserError(next(iter(self.errors_by_code.values()), default_message))
        if error_lines := [
            message if code in message else f"{code}: {message}"
            for code, message in self.errors_by_code.items()
        ]:
            log.warning("\n  ".join([f"Left out {len(error_lines):,} of the codes:", *error_lines]))
        if self.selected_keys:
            code_index = build_code_index([*self.prices_by_code, *self.errors_by_code])
            codes = self.settings.source.code
            if missing_codes := [code for code in codes if normalize_code(code) not in code_index]:
                log.warning(f"{flag} has no bars for {format_code_list(missing_codes)}.")
        sources_by_message: dict[str, list[str]] = {}
        for record in self.warning_records:
            source, _, message = record.getMessage().partition(": ")
            sources_by_message.setdefault(message, []).append(source)
        if warning_lines := [
            f"{format_code_list(sources)}: {message}".rstrip(": ")
            for message, sources in sources_by_message.items()
        ]:
            log.warning(format_truncated_list(warning_lines, "\n"))
        if self.unused_columns and not self.settings.source.universe:  # which the user did not add
            column_names = format_code_list(list(self.unused_columns))
            log.warning(f"Unused columns: {column_names}. --features can name them.")
