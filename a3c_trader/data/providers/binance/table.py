"""The conversion of the stored rows to a long table of bars with a `funding` column."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from a3c_trader.data.funding import detect_uncovered_bars
from a3c_trader.data.providers.binance.request import MINUTE_MS
from a3c_trader.data.providers.paging import DAY_MS

BAR_COLUMNS = ["open", "high", "low", "close", "volume"]
DELISTING_MS = 11 * DAY_MS  # from a last bar until a universe has sold the holding
MAX_RESUMPTION_RATIO = 3.0  # a larger jump across a day without trades is another denomination
LOT_SAMPLE_BARS = 10
MAX_LOT_DECIMALS = 3


class ContractRows(NamedTuple):
    symbol: str
    bars: np.ndarray
    payments: np.ndarray


def format_code(symbol: str) -> str:
    """Return ccxt's spelling of Binance's `symbol`: BTC/USDT:USDT for BTCUSDT."""
    return f"{symbol.removesuffix('USDT')}/USDT:USDT"


def sum_funding_rates(
    open_times: np.ndarray, bar_ms: int, payments: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each bar's sum of `payments` in (open, close], and whether one of them is missing.

    The sum is NaN if one is missing, and for a bar between two payments.
    """
    if not len(open_times):
        return np.zeros(0), np.zeros(0, bool)
    times, indices = np.unique(np.round(payments[:, 0] / MINUTE_MS) * MINUTE_MS, return_index=True)
    close_times = open_times + bar_ms
    bar_indices = close_times.searchsorted(times)
    is_in_bar = times > np.append(open_times, np.inf)[bar_indices]
    bar_indices = bar_indices[is_in_bar]
    sums = np.bincount(bar_indices, payments[indices[is_in_bar], 1], len(open_times))
    is_missing = detect_uncovered_bars(
        to_dates(open_times), pd.Timedelta(bar_ms, "ms"), to_dates(times)
    )
    if len(times) > 1:  # a contract that pays every hour or four is overdue sooner
        is_missing |= close_times >= 2 * times[-1] - times[-2]
    has_payment = np.bincount(bar_indices, minlength=len(open_times)) > 0
    return np.where(has_payment & ~is_missing, sums, np.nan), is_missing


def to_dates(times_ms: np.ndarray) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(times_ms.astype(np.int64).view("datetime64[ms]")).as_unit("us")


def number_listings(bars: np.ndarray) -> np.ndarray:
    """Return the number, from 1, of the contract that each of the traded `bars` belongs to.

    Binance reuses the symbol of a settled contract, sometimes for another coin or denomination. A
    bar gets 0 if it comes too soon after the settlement for the old holding to have been sold.
    """
    times = bars[:, 0]
    gaps = np.diff(times)
    is_jump = abs(np.log(bars[1:, 1] / bars[:-1, 4])) > np.log(MAX_RESUMPTION_RATIO)
    is_relisting = (gaps >= DELISTING_MS) | (is_jump & (gaps > DAY_MS))
    numbers = np.append(0, is_relisting.cumsum())
    settlement_times = np.append(-np.inf, times[:-1][is_relisting] // DAY_MS * DAY_MS)[numbers]
    return np.where(times >= settlement_times + DELISTING_MS, numbers + 1, 0)


def infer_lot(volumes: np.ndarray) -> float:
    """Return the quantity step of a contract, of which each of its `volumes` is a multiple.

    Only its first bars are read, so that later ones change no earlier order.
    """
    volumes = volumes[:LOT_SAMPLE_BARS]
    is_multiple = [(volumes.round(count) == volumes).all() for count in range(MAX_LOT_DECIMALS)]
    return float(f"1e-{[*is_multiple, True].index(True)}")


def build_table(
    contracts: Iterable[ContractRows], bar_ms: int
) -> tuple[pd.DataFrame, dict[str, float]]:
    """Return the long table of `contracts`, and the lot of each of its codes.

    `name` is Binance's symbol, with a number after a relisting, which thus ends a holding.
    """
    tables = []
    lots = {}
    for symbol, bars, payments in contracts:
        bars = bars[(bars[:, 1:] > 0).all(1)]  # a settled contract goes on flat, without volume
        if not len(bars):
            continue
        numbers = number_listings(bars)
        names = ["", symbol, *(f"{symbol} ({number})" for number in range(2, numbers.max() + 1))]
        code = format_code(symbol)
        columns = {
            "date": to_dates(bars[:, 0]),
            "code": code,
            **dict(zip(BAR_COLUMNS, bars[:, 1:].T, strict=True)),
            "funding": sum_funding_rates(bars[:, 0], bar_ms, payments)[0],
            "name": pd.array(names, "str").take(numbers),
        }
        tables.append(pd.DataFrame(columns)[numbers > 0])
        lots[code] = infer_lot(bars[:, -1])
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(), lots
