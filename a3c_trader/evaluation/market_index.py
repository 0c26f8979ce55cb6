"""The index that a user could hold instead: --benchmark, or the members by capitalisation."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from a3c_trader.backtesting.panel import compute_benchmark_mask
from a3c_trader.backtesting.panel_bars import compute_simple_returns
from a3c_trader.data.prices import PRICE_FILE_SUFFIXES, PriceData, Prices, load_prices
from a3c_trader.data.symbol_matching import normalize_code
from a3c_trader.data.timestamps import DAY, format_timestamp, infer_bar_interval
from a3c_trader.data.universe import Universe
from a3c_trader.evaluation.metrics import divide_or_zero
from a3c_trader.evaluation.portfolio import compute_benchmark_metrics
from a3c_trader.evaluation.types import Evaluation
from a3c_trader.settings import Settings
from a3c_trader.utils import UserError, decode_surrogates

log = logging.getLogger("a3c_trader")

MARKET_CAP_INDEX_NAME = "members by market cap"
MIN_MARKET_CAP_COVERAGE = 0.9  # of the members, on every date
MAX_HOLIDAY = 11 * DAY  # the longest closure of a major exchange, from one session to the next
MAX_INTERVAL_RATIO = 1.4  # between the median bar intervals of series with bars of one size
INTERVAL_SAMPLE_BARS = 250
# The settings of a run that also apply to the prices of its --benchmark.
SHARED_SETTINGS = ("mode", "home", "interval", "exchange", "date_order", "decimal", "adjusted")


class MarketIndex(NamedTuple):
    """The `growth` of one unit in the index `name`, on each tested date."""

    name: str
    growth: np.ndarray


def load_market_index(
    price_data: PriceData, dates: pd.DatetimeIndex, settings: Settings, is_required: bool = True
) -> MarketIndex | None:
    """Return --benchmark on `dates`, or else the members of a universe by capitalisation.

    An unusable --benchmark raises UserError if it `is_required` and was given. One that a model
    supplies is only a warning, as it must not stop a test on newer bars.
    """
    benchmark = settings.universe.benchmark
    if dates.empty:
        return None
    if not benchmark:
        if isinstance(price_data, Universe) and not price_data.is_derivative:
            return compute_market_cap_index(price_data, dates)
        return None
    try:
        prices = load_benchmark_prices(benchmark, price_data, dates, settings)
        validate_bar_interval(prices, price_data)
        return MarketIndex(prices.code, compute_growth(prices, dates))
    except UserError as error:
        message = f"--benchmark {decode_surrogates(benchmark)}: {error}"
        if is_required and "benchmark" in settings.explicit_names:
            raise UserError(message) from None
        log.warning(f"{message} This result has no index.")
        return None


def load_benchmark_prices(
    benchmark: str, price_data: PriceData, dates: pd.DatetimeIndex, settings: Settings
) -> Prices:
    """Return the prices of `benchmark`: a file, a code of `price_data`, a sample or a download."""
    path = Path(benchmark)
    is_file = path.is_file() or path.is_absolute() or path.suffix.lower() in PRICE_FILE_SUFFIXES
    if not is_file and (prices := find_loaded_prices(benchmark, price_data)):
        return prices
    values = settings.get_values()
    shared = {name: values[name] for name in SHARED_SETTINGS}
    # --split names a benchmark's splits by its code.
    shared["split"] = tuple(split for split in settings.source.split if split.count(":") > 1)
    source = {"data" if is_file else "code": (benchmark,)}
    first_date = dates[0] - MAX_HOLIDAY
    date_range = {"start_date": f"{first_date:%Y-%m-%d}", "end_date": f"{dates[-1]:%Y-%m-%d}"}
    benchmark_settings = Settings.from_values(shared | source | date_range)
    code, file = (decode_surrogates(path.stem), benchmark) if is_file else (benchmark, None)
    with hide_info_records():
        return load_prices(benchmark_settings, code, file)


@contextlib.contextmanager
def hide_info_records() -> Iterator[None]:
    """Keep this thread's INFO records off the console, where they would seem to be of --data."""
    thread_id = threading.get_ident()

    def lower_level(record: logging.LogRecord) -> bool:
        if record.thread == thread_id and record.levelno == logging.INFO:
            record.levelno = logging.DEBUG
        return log.isEnabledFor(record.levelno)

    log.addFilter(lower_level)
    try:
        yield
    finally:
        log.removeFilter(lower_level)


def find_loaded_prices(code: str, price_data: PriceData) -> Prices | None:
    key = normalize_code(code)
    if isinstance(price_data, Universe):
        column = price_data.code_indices.get(key)
        return None if column is None else price_data.price_series[column]
    assert isinstance(price_data, Prices)
    return price_data if normalize_code(price_data.code) == key else None


def validate_bar_interval(prices: Prices, price_data: PriceData) -> None:
    """Raise UserError unless `prices` have bars of the size of those of `price_data`.

    A bar is dated by its start, so the closes of longer bars are of other moments.
    """
    interval, expected_interval = (
        infer_bar_interval(data.dates[: data.rows.stop][-INTERVAL_SAMPLE_BARS:])
        for data in (prices, price_data)
    )
    if not 1 / MAX_INTERVAL_RATIO < interval / expected_interval < MAX_INTERVAL_RATIO:
        raise UserError(
            f"its bars are {interval} apart, and the tested ones {expected_interval}. "
            "Give bars of the same size."
        )


def compute_growth(prices: Prices, dates: pd.DatetimeIndex) -> np.ndarray:
    """Return the adjusted close of `prices` on each of `dates`, over that on the first.

    The previous close values a holiday of its market. Any longer absence raises UserError.
    """
    bar_indices = prices.dates.to_numpy().searchsorted(dates.to_numpy(), "right") - 1
    ages = dates - prices.dates[bar_indices]
    is_missing = (bar_indices < 0) | (ages >= MAX_HOLIDAY)
    if is_missing.any():
        first, last = map(format_timestamp, prices.dates[[0, -1]])
        raise UserError(
            f"its bars run from {first} to {last}, and none is near the tested date "
            f"{format_timestamp(dates[is_missing][0])}. Give prices that cover "
            f"{format_timestamp(dates[0])} to {format_timestamp(dates[-1])}."
        )
    if len(absent_dates := dates[ages > pd.Timedelta(0)]):
        log.warning(
            f"The index {prices.code} has no bar on {len(absent_dates):,} of the tested dates, "
            f"the last being {format_timestamp(absent_dates[-1])}. Its previous close values them."
        )
    closes = prices.bars["close"].to_numpy()[bar_indices]
    if closes[0] <= 0:
        raise UserError(f"its close is {closes[0]:g} on the first tested date. Give another.")
    return closes / closes[0]


def compute_market_cap_index(universe: Universe, dates: pd.DatetimeIndex) -> MarketIndex | None:
    """Return the benchmark's codes weighted by their capitalisation at each previous close.

    Returns None unless nearly all of them have one on all `dates`.
    """
    date_rows = universe.calendar.get_indexer(dates)
    has_caps = np.array(["market_cap" in prices.bars for prices in universe.price_series])
    if not has_caps.any() or date_rows.min() < 0:
        return None
    rows = range(date_rows[0], date_rows[-1] + 1)
    is_in_benchmark = compute_benchmark_mask(universe, rows)
    columns = np.flatnonzero(is_in_benchmark.any(0))
    is_delisted = universe.listings.get_delisted_mask(rows, columns)
    is_resumed = universe.listings.get_resumed_mask(rows, columns)
    is_held = is_in_benchmark[:-1, columns] & (~is_delisted[:-1] | is_resumed[1:])
    calendar = universe.calendar.to_numpy()[rows.start : rows.stop]
    total_caps, total_gains, covered_counts = np.zeros((3, len(rows) - 1))
    for column, is_code_held in zip(columns, is_held.T, strict=True):
        if has_caps[column]:
            bars = universe.price_series[column].bars
            closes = align_known_values(bars["close"], calendar)
            caps = np.nan_to_num(align_known_values(bars["market_cap"], calendar)[:-1])
            caps *= is_code_held
            total_caps += caps
            total_gains += caps * np.nan_to_num(compute_simple_returns(closes))
            covered_counts += caps > 0
    is_uncovered = covered_counts < MIN_MARKET_CAP_COVERAGE * is_held.sum(1)
    if is_uncovered.any():
        date = format_timestamp(calendar[is_uncovered.argmax()])
        log.warning(
            f"Too many members have no market cap on {date}, so this result has no index. "
            "--benchmark can name one."
        )
        return None
    growth = np.append(1, np.cumprod(1 + divide_or_zero(total_gains, total_caps)))
    return MarketIndex(MARKET_CAP_INDEX_NAME, growth[date_rows - rows.start])


def align_known_values(series: pd.Series, dates: np.ndarray) -> np.ndarray:
    """Return the latest value of `series` that is not NaN on each of `dates`, or else NaN."""
    values = series.to_numpy()
    is_known = ~np.isnan(values)
    known_counts = series.index.values[is_known].searchsorted(dates, "right")
    return np.append(np.nan, values[is_known])[known_counts]


def record_index(
    index: MarketIndex | None, evaluation: Evaluation, diagnostics: pd.DataFrame, cash: float
) -> None:
    """Add `index`, bought for `cash`, to `evaluation` and as a column to its `diagnostics`."""
    if index is None:
        return
    equity = cash * index.growth
    diagnostics["index"] = equity
    evaluation.index_name = index.name
    if evaluation.has_metrics:
        dates = pd.DatetimeIndex(diagnostics["date"])
        evaluation.index = compute_benchmark_metrics(dates, equity, evaluation.bars_per_year)
