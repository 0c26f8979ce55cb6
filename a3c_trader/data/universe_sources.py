"""Construction of a `Universe` from files, a directory, DataFrames or a list of tickers."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow

from a3c_trader.data.bankruptcies import apply_bankruptcies
from a3c_trader.data.base_prices import has_base_prices
from a3c_trader.data.constituents import assign_constituents
from a3c_trader.data.currencies import validate_single_currency
from a3c_trader.data.instruments import DERIVATIVE_MARKET_TYPES
from a3c_trader.data.parallel_reader import MIN_PARALLEL_FILE_COUNT, read_files_in_parallel
from a3c_trader.data.prices import (
    PRICE_FILE_SUFFIXES,
    SAMPLE_CODES,
    PriceData,
    get_last_modified_time,
)
from a3c_trader.data.providers.connections import share_connections
from a3c_trader.data.providers.download import DateRange
from a3c_trader.data.providers.routing import download_universe
from a3c_trader.data.readers.long_tables import LongTableAccumulator
from a3c_trader.data.readers.reference_tables import read_membership_intervals
from a3c_trader.data.symbols import FUND_MARKETS, infer_numeric_market
from a3c_trader.data.timestamps import find_row_range, infer_bar_interval
from a3c_trader.data.universe import Universe
from a3c_trader.data.universe_loader import DuplicateCodeError, UniverseLoader
from a3c_trader.settings import Settings
from a3c_trader.settings.data import DEFAULT_END, DEFAULT_START
from a3c_trader.settings.portfolio import DERIVATIVE_LEVERAGE
from a3c_trader.utils import UserError, decode_surrogates

log = logging.getLogger("a3c_trader")

MAX_CODE_COUNT = 20_000
MAX_PANEL_SIZE = 300_000_000  # dates times codes
# A prediction reads the constituents of the last --t_max dates, of which there are at most 256.
MAX_CROSS_SECTION_AGE = pd.Timedelta(days=500)
DEFAULT_UNIVERSE_NAME = "universe"
MIN_LARGE_SOURCE_BYTES = 2**24  # less data loads faster than a child process starts

type ProgressCallback = Callable[[float, str], None]  # the fraction completed, and a label
type Frames = pd.DataFrame | Mapping[str, pd.DataFrame]


def get_universe_name(settings: Settings) -> str | None:
    """Return the name, derived from the source's flags, that identifies the universe's models."""
    universe_name = settings.source.universe
    paths = [Path(name).absolute() for name in settings.source.data]
    names = settings.source.code or [
        decode_surrogates(path.parent.name if path.name == "data" else path.stem) for path in paths
    ]
    return (
        f"{names[0]} and {len(names) - 1} more" if names[1:] else next(iter(names), universe_name)
    )


def apply_default_leverage(universe: Universe, settings: Settings) -> Settings:
    """Return `settings` with the default --leverage for derivatives, if `universe` holds them.

    Derivative positions are sized by volatility, which requires margin.
    """
    if universe.is_derivative and "leverage" not in settings.explicit_names:
        return settings.with_values(leverage=DERIVATIVE_LEVERAGE)
    return settings


def restore_market[DataT: PriceData](price_data: DataT, stored_market: str) -> DataT:
    """Return `price_data` under the `stock` rules, if a model was trained on it under those.

    Such a model's own settings may include the lot and the taxes of its exchange.
    """
    is_regional = price_data.market.removesuffix("_etf") in FUND_MARKETS
    if stored_market != "stock" or not is_regional:
        return price_data
    if isinstance(price_data, Universe):
        price_series = (restore_market(prices, stored_market) for prices in price_data.price_series)
        return replace(price_data, market=stored_market, price_series=tuple(price_series))
    return replace(price_data, market=stored_market)


def list_price_files(settings: Settings) -> list[Path]:
    """Return the --data files, with each directory expanded to the price files in it."""
    reference_files = (
        settings.universe.members,
        settings.universe.instruments,
        settings.holding.holdings,
    )
    excluded_paths = {Path(name).absolute() for name in reference_files if name}
    files = []
    for path in map(Path, settings.source.data):
        if not path.is_dir():
            files.append(path)
            continue
        directory = path / "data" if any(path.glob("data/marcap-*")) else path
        directory_files = [
            file
            for file in sorted(directory.iterdir())
            if file.suffix.lower() in PRICE_FILE_SUFFIXES
            and not file.name.startswith((".", "~$"))
            and file.absolute() not in excluded_paths
        ]
        if not directory_files:
            raise UserError(f"The directory {path} has no price files. Check --data.")
        files += directory_files
    return files


@share_connections()
def load_universe(
    settings: Settings,
    frames: Frames | None = None,
    default_dates: DateRange = (DEFAULT_START, DEFAULT_END),
    report_progress: ProgressCallback = lambda *_: None,
    keep_columns: bool = False,
    on_workers_started: Callable[[], object] = lambda: None,
    uses_cache: bool = False,
    appended_rows: pd.DataFrame | None = None,
    opening_date: str | None = None,
    on_large_source: Callable[[], object] = lambda: None,
) -> Universe:
    """Load a universe from `frames`, or else from --universe, --data or --code.

    `default_dates` are the defaults of --start_date and --end_date for downloaded tickers.
    `on_workers_started` is called only if other processes or threads read the files meanwhile.
    `on_large_source` is called first if this process has seconds of work on them, on one CPU.
    `uses_cache` allows the cache of parsed files under --home.
    `appended_rows` is a long table of complete bars that the files lack. With the
    `opening_date` of an account, marcap's codes that ended long before it are left out.
    """
    source_settings = settings.source
    has_files = bool(source_settings.data or source_settings.universe)
    if frames is None and not (has_files or source_settings.code):
        raise UserError("--portfolio needs codes. Give --universe, --data, --code or --codes_file.")
    if frames is not None and source_settings.universe:
        raise UserError("A DataFrame and universe are two sources of prices. Leave one out.")
    if source_settings.funding:
        raise UserError(
            "--funding applies to a single code. In a portfolio, give a funding column."
        )
    if any(not split.split(":", 2)[2:] for split in source_settings.split):
        raise UserError("In a portfolio, --split names its code, as in 2018-05-04:50:005930.")
    is_local_data = (
        frames is not None
        or has_files
        or {*map(str.upper, source_settings.code)} <= {*SAMPLE_CODES}
    )
    default_start, default_end = (None, None) if is_local_data else default_dates
    start = source_settings.start_date or default_start
    end = source_settings.end_date or default_end
    loader = UniverseLoader(settings, (start, end), keep_columns, uses_cache)
    members_file = settings.universe.members
    intervals = None
    if members_file:
        end_convention = settings.universe.members_end
        intervals = read_membership_intervals(Path(members_file), source_settings, end_convention)
    try:
        tasks = prepare_load_tasks(
            loader, frames, report_progress, on_workers_started, on_large_source
        )
        if appended_rows is not None:
            tasks.append(partial(loader.append_complete_rows, appended_rows))
        run_load_tasks(loader, tasks, report_progress, None if members_file else opening_date)
    except DuplicateCodeError as error:
        raise UserError(f"{error} comes from two sources. Give each code once.") from None
    loader.report_errors()
    name = get_universe_name(settings) if frames is None else None
    universe = build_universe(loader, name or DEFAULT_UNIVERSE_NAME)
    universe = assign_constituents(universe, settings, intervals)
    log_universe_summary(universe)
    return universe


def prepare_load_tasks(
    loader: UniverseLoader,
    frames: Frames | None,
    report_progress: ProgressCallback,
    on_workers_started: Callable[[], object],
    on_large_source: Callable[[], object],
) -> list[Callable[[], None]]:
    """Return one task for each source that remains to be added to `loader`.

    A large set of files is read in parallel first, and only those that fail get a task.
    """
    source_settings = loader.settings.source
    sources: Sequence[tuple[str, Path | pd.DataFrame]]
    if isinstance(frames, pd.DataFrame):
        code = next(iter(source_settings.code), DEFAULT_UNIVERSE_NAME)
        return [partial(loader.add_table, code, frames, is_only_source=True)]
    if frames is not None:
        padded_codes = loader.restore_leading_zeros(list(map(str, frames)))
        sources = list(zip(padded_codes, frames.values(), strict=True))
    elif source_settings.universe == "binance":
        # Deferred, because most runs need no HTTP client.
        from a3c_trader.data.providers.binance.universe import download_perpetuals

        table, loader.default_lots, loader.archive_delay = download_perpetuals(
            loader.settings, loader.date_range, report_progress
        )
        return [partial(loader.add_table, "binance", table, is_only_source=True)]
    elif source_settings.universe or source_settings.data:
        if source_settings.universe:
            files = download_universe(loader.settings, loader.date_range, report_progress)
        else:
            files = list_price_files(loader.settings)
        codes: Sequence[str] = source_settings.code
        if len(codes) != len(files) or source_settings.has_code_filter:
            codes = [decode_surrogates(file.stem) for file in files]
        is_parallel = MIN_PARALLEL_FILE_COUNT <= len(files) <= MAX_CODE_COUNT
        if not is_parallel and sum_file_sizes(files) >= MIN_LARGE_SOURCE_BYTES:
            on_large_source()
        if loader.cache and not is_parallel:
            loader.cache.prefetch_entries(files, on_workers_started)
        if len(files) == 1:
            return [partial(loader.add_table, codes[0], files[0], is_only_source=True)]
        sources = file_sources = list(zip(loader.restore_leading_zeros(codes), files, strict=True))
        if is_parallel:
            sources = read_files_in_parallel(
                loader,
                file_sources,
                lambda fraction: report_progress(fraction, "reading"),
                on_workers_started,
            )
    else:
        loader.numeric_market = infer_numeric_market(source_settings.code)
        return [partial(loader.add_code, code) for code in source_settings.code]
    return [partial(loader.add_table, *source) for source in sources]


def sum_file_sizes(files: Sequence[Path]) -> int:
    """Return the bytes in `files`. Any that are unreadable are reported when they are loaded."""
    return sum(file.stat().st_size for file in files if file.is_file())


def run_load_tasks(
    loader: UniverseLoader,
    tasks: Sequence[Callable[[], None]],
    report_progress: ProgressCallback,
    opening_date: str | None,
) -> None:
    """Run `tasks`, then split the long tables of `loader` into one price series per ticker."""
    long_tables = loader.long_tables
    validate_code_count(len(tasks))
    for task_index, task in enumerate(tasks):
        report_progress(task_index / len(tasks), "reading")
        task()
        validate_code_count(len(long_tables.id_by_code))
    if long_tables.table_columns:
        custom_columns = long_tables.merge_custom_columns()
        modified_time = get_last_modified_time(loader.long_table_sources)
        loader.long_table_sources.clear()
        loader.numeric_market = None  # the files' names were not codes
        long_tables.display_codes = loader.restore_leading_zeros(
            long_tables.display_codes, long_tables.get_source_text()
        )
        if opening_date and not loader.selected_keys:
            drop_ended_codes(long_tables, pd.Timestamp(opening_date))
        code_count = len(long_tables.slices_by_id)
        for code_index, code_rows in enumerate(long_tables.group_by_code()):
            report_progress(code_index / code_count, f"checking {code_count:,} codes")
            loader.add_rows(code_rows, custom_columns, modified_time)
        pyarrow.default_memory_pool().release_unused()  # which would keep the files' buffers


def drop_ended_codes(long_tables: LongTableAccumulator, opening_date: pd.Timestamp) -> None:
    """Drop marcap's codes that cannot affect an account opened on `opening_date`.

    They have been neither constituents nor tradable on any date that it or its model reads, and
    each code is cleaned and ranked by its own bars. They are nearly half of the codes.
    """
    if not all(map(has_base_prices, long_tables.table_columns)):
        return  # whose bars may not be daily, nor of one calendar
    min_date = opening_date - MAX_CROSS_SECTION_AGE
    if dropped_count := long_tables.drop_codes_ended_before(min_date.to_datetime64()):
        log.info(f"Skipped {dropped_count:,} codes that ended before {min_date:%Y-%m-%d}.")


def validate_code_count(code_count: int) -> None:
    if code_count > MAX_CODE_COUNT:
        raise UserError(f"A universe holds at most {MAX_CODE_COUNT:,} codes. Give fewer.")


def merge_dates(date_arrays: Sequence[np.ndarray]) -> pd.DatetimeIndex:
    """Return the union of the sorted `date_arrays`. Most are a slice of the longest."""
    longest = max(date_arrays, key=len)
    others = []
    for dates in date_arrays:
        start_index = longest.searchsorted(dates[0])
        if longest[start_index : start_index + len(dates)].tobytes() != dates.tobytes():
            others.append(dates)
    return pd.DatetimeIndex(np.sort(pd.unique(np.concatenate([longest, *others]))), name="date")


def build_universe(loader: UniverseLoader, name: str) -> Universe:
    """Align the price series of `loader` on one calendar, with all tickers as constituents."""
    price_series = tuple(prices for _, prices in sorted(loader.prices_by_code.items()))
    price_series = apply_bankruptcies(price_series, loader.date_range)
    example_codes = {
        prices.market in DERIVATIVE_MARKET_TYPES: prices.code for prices in price_series
    }
    if len(example_codes) > 1:
        raise UserError(
            f"{example_codes[True]} is a derivative and {example_codes[False]} is not, but a "
            "portfolio holds one kind. Remove some, or set their market with --market or "
            "--instruments."
        )
    validate_single_currency({prices.code: loader.get_currency(prices) for prices in price_series})
    calendar = merge_dates([prices.dates.values for prices in price_series])
    longest_series = max(price_series, key=lambda prices: len(prices.dates))
    if infer_bar_interval(calendar) < 0.6 * infer_bar_interval(longest_series.dates):
        raise UserError(
            f"The codes' bars do not share their times: {longest_series.code}'s are "
            f"{infer_bar_interval(longest_series.dates)} apart. Give bars of one size, in one "
            f"time zone."
        )
    if len(calendar) * len(price_series) > MAX_PANEL_SIZE:
        raise UserError(
            f"Dates times codes would exceed the limit of {MAX_PANEL_SIZE:,}. "
            "Give fewer codes, or longer bars."
        )
    rows = find_row_range(calendar, *loader.date_range)
    company_names = loader.long_tables.get_company_names()
    universe = Universe.from_price_series(
        name, price_series, calendar, rows, loader.flags, loader.instruments, company_names
    )
    return replace(
        universe,
        is_late=any(prices.is_late for prices in price_series),
        archive_delay=loader.archive_delay,
        default_lots=loader.default_lots,
    )


def log_universe_summary(universe: Universe) -> None:
    code_count = len(universe.price_series)
    bar_count = sum(len(prices.rows) for prices in universe.price_series)
    date_range = "{first} to {last}".format(**universe.summarize_range())
    log.info(f"{universe.code}: {code_count:,} codes and {bar_count:,} bars, {date_range}.")
    constituent_counts = universe.get_tradable_constituents(universe.rows).sum(1)
    log.info(
        f"A median of {np.median(constituent_counts):,.0f} members per date, and "
        f"{constituent_counts[-1]:,} on the last. {universe.delisted_count:,} codes end early, "
        f"and {universe.halt_count:,} of the members' bars are halts."
    )
    if excluded_count := len(universe.calendar) - universe.rows.stop:
        log.info(
            f"{excluded_count:,} newer dates are left out. --end_date today would include them."
        )
