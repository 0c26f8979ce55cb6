"""The bars of many codes in one array, and their prices aligned on a universe's dates."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from a3c_trader.data.bar_arrays import view_as_arrays
from a3c_trader.data.instruments import Instrument
from a3c_trader.data.liquidity import MAX_CLIPPED_RETURN, SPREAD_PERSISTENCE_BARS, SPREAD_WINDOWS
from a3c_trader.data.market_data import BAR_DTYPE, MarketData
from a3c_trader.data.prices import Prices
from a3c_trader.data.universe import Universe
from a3c_trader.preprocessing import compute_price_volatility
from a3c_trader.settings.account import AccountSettings
from a3c_trader.training.panel_dataset import InstrumentWindow

SPREAD_LOOKBACK_BARS = max(SPREAD_WINDOWS) + 3 * SPREAD_PERSISTENCE_BARS
PRICE_LIMIT_LOOKBACK_BARS = 256  # covers the window of `detect_locked_limits`
COVARIANCE_WINDOW_BARS = 250


class PanelBars(NamedTuple):
    """The fields of `MarketPanel` that come from the bars of each code."""

    market_data: MarketData
    bar_indices: np.ndarray
    execution_prices: np.ndarray
    closes: np.ndarray
    volatility: np.ndarray
    return_history: np.ndarray


def build_panel_bars(
    universe: Universe, rows: range, columns: np.ndarray, account: AccountSettings
) -> PanelBars:
    """Return the bars of the codes in `columns` of `universe`, on its `rows`."""
    price_series = [universe.price_series[column] for column in columns]
    instruments = [
        universe.build_instrument(prices.code, prices.market, account) for prices in price_series
    ]
    history_rows = range(max(rows.start - COVARIANCE_WINDOW_BARS, 0), rows.stop)
    # The largest array of a backtest is allocated once. Row 0 is the placeholder.
    offsets = np.cumsum([0, *(count_bars(universe, prices, rows) for prices in price_series)])
    market_data = MarketData(
        tuple(instruments),
        np.empty(offsets[-1], universe.calendar.dtype),
        np.zeros(1 + offsets[-1], BAR_DTYPE),
        np.zeros(len(columns)),
        np.empty(offsets[-1]),
    )
    bar_indices = np.empty((len(rows), len(columns)), np.int32)
    execution_prices = np.empty(bar_indices.shape)
    closes = np.empty(bar_indices.shape)
    volatility = np.broadcast_to(np.nan, bar_indices.shape)
    if universe.is_derivative:
        volatility = volatility.copy()
    returns = np.zeros((len(columns), COVARIANCE_WINDOW_BARS + len(rows)), np.float32)
    for code_index, (prices, instrument) in enumerate(zip(price_series, instruments, strict=True)):
        lookback_bars = get_lookback_bars(instrument)
        window = InstrumentWindow.from_prices(universe, prices, history_rows, lookback_bars)
        window = window._replace(bars=view_as_arrays(window.bars))
        close_history = window.align_to_dates(window.bars["close"].to_numpy())
        closes[:, code_index] = close_history[-len(rows) :]
        first_return_index = returns.shape[1] + 1 - len(close_history)
        returns[code_index, first_return_index:] = compute_simple_returns(close_history)
        window = window.slice_from(rows.start - history_rows.start)
        bar_indices[:, code_index] = store_bars(
            market_data, code_index, offsets[code_index], window
        )
        stop_indices = universe.listings.get_final_stop_rows(columns[code_index]) - rows.start
        execution_prices[:, code_index] = window.compute_execution_prices(stop_indices)
        if universe.is_derivative:
            volatility[:, code_index] = align_price_volatility(window)
    if universe.is_derivative:
        volatility /= np.where(closes == 0, np.nan, abs(closes))
    np.nan_to_num(returns, copy=False).clip(-MAX_CLIPPED_RETURN, MAX_CLIPPED_RETURN, out=returns)
    return PanelBars(market_data, bar_indices, execution_prices, closes, volatility, returns)


def count_bars(universe: Universe, prices: Prices, rows: range) -> int:
    """Count the bars of `prices` that are the latest on one of `rows`."""
    bounds = universe.calendar.values[[rows.start, rows.stop - 1]]
    first_count, last_count = prices.dates.values.searchsorted(bounds, "right")
    return last_count - max(first_count - 1, 0)


def get_lookback_bars(instrument: Instrument) -> int:
    """Return the number of earlier bars that the costs and limits of `instrument` depend on."""
    has_estimates = instrument.slippage is None or instrument.impact or instrument.is_derivative
    return SPREAD_LOOKBACK_BARS if has_estimates else PRICE_LIMIT_LOOKBACK_BARS


def store_bars(
    market_data: MarketData, code_index: int, offset: int, window: InstrumentWindow
) -> np.ndarray:
    """Write the bars of `window`, without its lookback, after `offset` others in `market_data`.

    Returns the row of the latest bar on each date.
    """
    instrument = market_data.instruments[code_index]
    first_index = max(int(window.bar_indices[0]), 0)
    previous_count = min(first_index, 1)  # a bankruptcy takes its limit from the previous bar
    code_data = MarketData.from_bars(
        window.bars, instrument, 0, not instrument.is_derivative, first_index - previous_count
    )
    if not instrument.is_derivative:
        allow_purchase_before_bankruptcy(code_data.bars)
    bars = code_data.bars[previous_count:]
    bars["code"] = code_index
    target = slice(offset, offset + len(bars))
    # As bytes, because NumPy copies records field by field.
    market_data.bars[1:][target].view(np.uint8)[:] = bars.view(np.uint8)
    market_data.dates[target] = code_data.dates[previous_count:]
    market_data.half_spreads[target] = code_data.half_spreads[previous_count:]
    return np.where(window.bar_indices < 0, 0, 1 + offset + window.bar_indices - first_index)


def align_price_volatility(window: InstrumentWindow) -> np.ndarray:
    """Return the volatility of a derivative's price on each date of `window`."""
    # A halt's flat bars must not enlarge the benchmark's position, which is frozen.
    volatility = pd.Series(compute_price_volatility(window.bars))
    volatility = volatility.mask(window.bars["halted"].to_numpy(bool)).ffill()
    return window.align_to_dates(volatility.to_numpy())


def allow_purchase_before_bankruptcy(bars: np.ndarray) -> None:
    """Let a purchase fill at the open of each bankruptcy in `bars`.

    Its time within the bar is unknown. If it cancelled purchases, buying distressed stocks would
    earn their risk premium for one bar without the risk.
    """
    previous_indices = np.flatnonzero(bars["close"][1:] == 0)
    bars["max_buy_lots"][previous_indices + 1] = bars["max_buy_lots"][previous_indices]


def compute_returns(start_prices: np.ndarray, end_prices: np.ndarray) -> np.ndarray:
    """Return the change from `start_prices` over their absolute value, or NaN where that is 0."""
    return (end_prices - start_prices) / np.where(start_prices == 0, np.nan, abs(start_prices))


def compute_simple_returns(closes: np.ndarray) -> np.ndarray:
    return compute_returns(closes[:-1], closes[1:])
