"""The market data of a portfolio: a range of dates by the codes that can be held on them."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import bottleneck
import numpy as np
import pandas as pd

from a3c_trader.backtesting.betas import estimate_betas
from a3c_trader.backtesting.fill_rules import build_trading_rules
from a3c_trader.backtesting.market import CALENDAR_BARS
from a3c_trader.backtesting.panel_bars import (
    COVARIANCE_WINDOW_BARS,
    build_panel_bars,
    compute_returns,
    compute_simple_returns,
)
from a3c_trader.data.initial_cash import (
    estimate_lot_value_and_depth,
    get_default_cash,
    scale_initial_cash,
)
from a3c_trader.data.market_data import MarketData
from a3c_trader.data.rolling import shift_values
from a3c_trader.data.timestamps import estimate_bars_per_year
from a3c_trader.data.universe import Universe
from a3c_trader.settings import Settings
from a3c_trader.settings.execution import ExecutionSettings
from a3c_trader.utils import UserError

TARGET_ANNUAL_VOLATILITY = 0.1  # of an account with a position in every derivative
ASSUMED_CORRELATION = 0.05  # between any two derivative positions
MAX_MARGIN_FRACTION = 0.9  # of the equity
MAX_SAMPLED_CODE_COUNT = 101


@dataclass(frozen=True)
class MarketPanel:
    """Prices and trading rules by date and code. A `date_index` counts from the first of `rows`.

    Arrays have shape (dates, codes) unless stated otherwise.

    Attributes:
        rows: The panel's date indices in `universe`.
        columns: The panel's code indices in `universe`, with shape (codes,).
        market_data: The concatenated bars of all codes, with stocks at their quoted prices.
        rules: A record of `RULES_DTYPE` for each code.
        bar_indices: The row of the latest bar in `market_data`. Row 0 is an all-zero placeholder.
        is_delisted: Whether the code's bars have stopped, so that it is sold at its last close.
        is_resumed: Whether its bars resume on this date, which reverses that sale.
        is_in_benchmark: Whether it was a constituent when the benchmark could last trade it.
        execution_prices: The adjusted open at which an order could first fill, from each date on.
        closes: The adjusted closes.
        volatility: The standard deviation of a derivative's one-bar return.
        return_history: Returns by (codes, dates), from `COVARIANCE_WINDOW_BARS` before `rows`.
        position_counts: The target number of positions on each date, for each side.
        is_market_neutral: Whether the long and short sides have equal beta-adjusted sizes.
    """

    universe: Universe
    rows: range
    columns: np.ndarray
    market_data: MarketData
    rules: np.ndarray
    bar_indices: np.ndarray
    is_delisted: np.ndarray
    is_resumed: np.ndarray
    is_in_benchmark: np.ndarray
    is_constituent: np.ndarray
    is_tradable: np.ndarray
    execution_prices: np.ndarray
    closes: np.ndarray
    volatility: np.ndarray
    return_history: np.ndarray
    risk_aversion: float
    position_counts: np.ndarray
    bars_per_year: float
    initial_cash: float
    execution: ExecutionSettings
    is_market_neutral: bool = False

    @classmethod
    def from_universe(
        cls,
        universe: Universe,
        rows: range,
        settings: Settings,
        position_columns: Collection[int] = (),
        benchmark_start: int | None = None,
    ) -> MarketPanel:
        """Build the panel of the constituents on `rows`, plus the codes in `position_columns`.

        `benchmark_start` is the row on which the benchmark was opened, if that precedes `rows`.
        """
        date_slice = slice(rows.start, rows.stop)
        first_row = rows.start if benchmark_start is None else min(benchmark_start, rows.start)
        is_in_benchmark = compute_benchmark_mask(universe, range(first_row, rows.stop))
        is_in_benchmark = is_in_benchmark[rows.start - first_row :]
        is_needed = universe.is_constituent[date_slice].any(0) | is_in_benchmark.any(0)
        columns = np.union1d(np.flatnonzero(is_needed), np.array([*position_columns], int))
        bars = build_panel_bars(universe, rows, columns, settings.account)
        is_market_neutral = settings.account.market_neutral
        if is_market_neutral and bars.market_data.is_long_only:
            raise UserError(
                f"The market {universe.market} allows no short sales. Leave out --market_neutral "
                "and any negative weights, or give a --market that does, such as stock."
            )
        constituent_counts = universe.is_constituent[date_slice].sum(1)
        position_counts = np.array(
            [*map(settings.universe.compute_position_count, constituent_counts.tolist())]
        )
        if is_market_neutral:
            position_counts = np.minimum(position_counts, np.maximum(constituent_counts // 2, 1))
        calendar = universe.calendar[max(rows.start - CALENDAR_BARS, 0) : rows.start + 1]
        return cls(
            universe,
            rows,
            columns,
            bars.market_data,
            build_trading_rules(bars.market_data, settings.account),
            bars.bar_indices,
            universe.listings.get_delisted_mask(rows, columns),
            universe.listings.get_resumed_mask(rows, columns),
            is_in_benchmark[:, columns],
            universe.is_constituent[date_slice][:, columns],
            universe.is_tradable[date_slice][:, columns],
            bars.execution_prices,
            bars.closes,
            bars.volatility,
            bars.return_history,
            settings.trader.risk_aversion,
            position_counts,
            estimate_bars_per_year(calendar),
            settings.account.balance or compute_default_cash(universe, rows.start, settings),
            settings.execution,
            is_market_neutral,
        )

    @property
    def dates(self) -> pd.DatetimeIndex:
        return self.universe.calendar[self.rows.start : self.rows.stop]

    @property
    def codes(self) -> np.ndarray:
        return np.array(self.universe.codes)[self.columns]

    @property
    def leverage(self) -> float:
        return self.market_data.instrument.leverage

    @property
    def allows_shorts(self) -> bool:
        return not self.market_data.is_long_only

    @property
    def side_count(self) -> int:
        """The number of sides that hold `position_counts` stocks each."""
        return 2 if self.is_market_neutral else 1

    def get_shortable_mask(self, date_index: int) -> np.ndarray:
        """Return a mask of the codes in which an order at `date_index` can open a short."""
        return self._shortable_masks[date_index]

    def count_banned_dates(self) -> int:
        """Count the dates on which a ban stops new shorts in any code that otherwise has them."""
        dates = self.dates.to_numpy()
        is_banned = np.zeros(len(dates), bool)
        for instrument in set(self.market_data.instruments):
            is_banned |= ~instrument.compute_shortable_mask(dates) & (not instrument.long_only)
        return int(is_banned.sum())

    @cached_property
    def _shortable_masks(self) -> np.ndarray:
        # A ban on the day of the fill would leave the purchases unhedged. One more day is for a
        # holiday or the stress test.
        dates = self.dates.to_numpy()
        last_fill_dates = np.busday_offset(
            dates.astype("datetime64[D]"), self.execution.delay + 2, "backward"
        )
        masks = [
            instrument.compute_shortable_mask(dates)
            & instrument.compute_shortable_mask(last_fill_dates)
            for instrument in self.market_data.instruments
        ]
        return np.column_stack(masks)

    def get_tradable_constituents(self, date_index: int | slice) -> np.ndarray:
        """Return a mask of the codes that are constituents and tradable at `date_index`."""
        return self.is_constituent[date_index] & self.is_tradable[date_index]

    def get_retainable_mask(self, date_index: int) -> np.ndarray:
        """Return a mask of the codes that are constituents, or that cannot be sold."""
        return self.is_constituent[date_index] | ~self.is_tradable[date_index]

    def compute_lot_values(self, date_index: int) -> np.ndarray:
        """Return each code's lot value at `date_index`, or infinity if it has no price."""
        return self._lot_values[date_index].copy()

    @cached_property
    def _lot_values(self) -> np.ndarray:
        # Gathered once: one date's bars lie far apart, and each simulation needs them repeatedly.
        lot_values = (
            abs(self.market_data.close[self.bar_indices.T].T) * self.rules["lot_multiplier"]
        )
        return np.ascontiguousarray(np.where(lot_values > 0, lot_values, np.inf))

    def get_benchmark_weights(self, date_index: int) -> np.ndarray:
        """Return the benchmark weights of the constituents at `date_index`. Do not modify them."""
        return self._benchmark_weights[date_index]

    @cached_property
    def _benchmark_weights(self) -> np.ndarray:
        return self.compute_benchmark_weights(slice(None), self.is_constituent)

    def compute_benchmark_weights(
        self, date_index: int | slice, is_included: np.ndarray
    ) -> np.ndarray:
        """Return weights for the codes `is_included`: equal, or for derivatives of equal risk."""
        is_included = np.ascontiguousarray(is_included)
        if not self.universe.is_derivative:
            return is_included / np.maximum(is_included.sum(-1, keepdims=True), 1)
        is_included = is_included & (self.volatility[date_index] > 0)
        code_count = np.maximum(is_included.sum(-1, keepdims=True), 1)
        variance_factor = (
            self.bars_per_year * code_count * (1 + ASSUMED_CORRELATION * (code_count - 1))
        )
        position_volatility = TARGET_ANNUAL_VOLATILITY / variance_factor**0.5
        weights = np.where(is_included, position_volatility / self.volatility[date_index], 0)
        margin_ratios = weights.sum(-1, keepdims=True) / (MAX_MARGIN_FRACTION * self.leverage)
        return weights / np.maximum(margin_ratios, 1)

    def compute_betas(self, date_index: int) -> np.ndarray:
        """Return each code's beta, from the returns up to `date_index`. Do not modify the result.

        The market is that date's benchmark, fully invested. A code outside it has a beta of 1.
        """
        if date_index not in self._betas_by_date:
            weights = self.get_benchmark_weights(date_index)
            codes = np.flatnonzero(weights)
            betas = np.ones(len(weights))
            if len(codes):
                window = slice(date_index + 1, date_index + 1 + COVARIANCE_WINDOW_BARS)
                betas[codes] = estimate_betas(self.return_history[codes, window], weights[codes])
            self._betas_by_date[date_index] = betas
        return self._betas_by_date[date_index]

    @cached_property
    def _betas_by_date(self) -> dict[int, np.ndarray]:
        return {}

    def compute_close_returns(self) -> np.ndarray:
        """Return the close-to-close returns, with shape (dates - 1, codes)."""
        return compute_simple_returns(self.closes)

    def compute_forward_returns(self, horizon: int) -> np.ndarray:
        """Return each code's return over `horizon` bars from the next open."""
        entry_prices = shift_values(self.execution_prices, -1)
        return compute_returns(entry_prices, shift_values(self.execution_prices, -1 - horizon))

    def compute_holding_returns(self) -> np.ndarray:
        """Return the close-to-close returns of long positions, net of funding."""
        returns = np.nan_to_num(self.compute_close_returns())
        funding_rates = self.market_data.bars["funding"]
        if funding_rates.any():
            has_new_bar = np.diff(self.bar_indices, axis=0) != 0
            returns -= has_new_bar * funding_rates[self.bar_indices[1:]] * (1 + returns)
        return returns

    def compute_benchmark_returns(self) -> np.ndarray:
        """Return the benchmark's return on each date after the first.

        Like an account, it keeps a halted code, and bears the gap of one whose delisting is
        reversed.
        """
        dates = slice(-1)
        is_held = self.is_in_benchmark[dates] & ~self.is_delisted[dates]
        weights = self.compute_benchmark_weights(dates, is_held)
        is_restored = self.is_in_benchmark[dates] & self.is_resumed[1:]
        if is_restored.any():
            weights += is_restored * self.compute_benchmark_weights(dates, is_held | is_restored)
        return np.vecdot(weights, self.compute_holding_returns())

    def compute_idiosyncratic_variance(self) -> np.ndarray:
        """Return the idiosyncratic variance of the benchmark's return on each date."""
        if self.universe.is_derivative:
            return np.zeros(len(self.rows))
        is_held = self.is_in_benchmark[:-1] & (~self.is_delisted[:-1] | self.is_resumed[1:])
        returns = np.where(is_held, self.compute_close_returns(), np.nan)
        variances = bottleneck.nanvar(returns, 1) / np.maximum(is_held.sum(1), 1)
        return np.append(0, np.nan_to_num(variances))

    def validate_initial_cash(self, flag: str = "--balance") -> None:
        """Raise a `UserError` naming `flag` if a position cannot buy a median constituent's lot."""
        weights = self.get_benchmark_weights(0)
        if not weights.any():
            return
        is_derivative = self.universe.is_derivative
        stock_weight = self.leverage / (self.side_count * self.position_counts[0])
        position_weights = weights if is_derivative else stock_weight
        cash_by_code = self.compute_lot_values(0) / np.maximum(position_weights, 1e-300)
        required_cash = float(np.median(cash_by_code[weights > 0]))
        if self.initial_cash < required_cash:
            raise UserError(
                f"With {self.initial_cash:,.10g}, a position is smaller than one lot of the median "
                f"constituent. The account needs about {required_cash:,.0f}. Raise {flag}"
                + ("." if is_derivative else ", or lower --positions.")
            )

    def copy_with_scaled_costs(self, factor: float) -> MarketPanel:
        rules = self.rules.copy()
        rules["fee"] *= factor
        return replace(
            self, market_data=self.market_data.copy_with_scaled_costs(factor), rules=rules
        )


def compute_benchmark_mask(universe: Universe, rows: range) -> np.ndarray:
    """Return whether each code was a constituent on its latest tradable date within `rows`."""
    mask = universe.get_tradable_constituents(rows)
    for index, row in enumerate(rows[1:], 1):
        mask[index] |= mask[index - 1] & ~universe.is_tradable[row]
    return mask


def compute_default_cash(universe: Universe, row: int, settings: Settings) -> float:
    """Return initial cash scaled to the median lot value and market depth before `row`."""
    constituents = np.flatnonzero(universe.is_constituent[row])
    estimates = []
    for column in constituents[:: len(constituents) // MAX_SAMPLED_CODE_COUNT + 1]:
        prices = universe.price_series[column]
        bars = prices.bars.iloc[: max(prices.dates.searchsorted(universe.calendar[row]), 1)]
        instrument = universe.build_instrument(prices.code, prices.market, settings.account)
        estimates.append(estimate_lot_value_and_depth(bars, instrument, not universe.is_derivative))
    lot_value, depth = pd.DataFrame(estimates or [(1.0, np.nan)]).median()
    position_count = max(len(constituents), 1)
    if not universe.is_derivative:
        side_count = 2 if settings.account.market_neutral else 1
        position_count = side_count * settings.universe.compute_position_count(len(constituents))
    base_cash = get_default_cash(universe.price_series[0].code, universe.market)
    return scale_initial_cash(lot_value, depth, base_cash, position_count)
