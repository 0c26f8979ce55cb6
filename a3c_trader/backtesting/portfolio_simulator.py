"""Accounts that hold many codes on shared cash and margin, under the rules of `fill_rules`."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from a3c_trader.account import AccountState
from a3c_trader.backtesting.fill_rules import StructRow, make_flat_bars, truncate_lots
from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.backtesting.portfolio_kernel import (
    PORTFOLIO_ACCOUNT_DTYPE,
    POSITION_DTYPE,
    compute_cost_rates,
    trade_positions,
)
from a3c_trader.backtesting.portfolio_records import (
    PositionArrays,
    assign_bars,
    gather_positions,
    scatter_positions,
)
from a3c_trader.data.symbol_matching import normalize_code
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")

# What is done when a position has drifted from its target.
REBALANCE, REBALANCE_OUTSIDE_BAND, KEEP_DRIFT = range(3)


def extract_fills(positions: np.ndarray, date_indices: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the index in `positions`, the lots, the price and the cost of each fill.

    Lots from a split have a price of 0. The reversal of a delisting's sale has that sale's price.
    """
    zeros = np.zeros(len(positions))
    lots, prices, costs = np.hstack(
        [
            [positions["restored"], positions["restored_price"], zeros],
            [positions["granted"], zeros, zeros],
            [positions["filled"], positions["price"], positions["cost"]],
            [positions["forced"], positions["forced_price"], positions["forced_cost"]],
        ]
    )
    # The order within a date: reversals, splits, sales, purchases, and intrabar exits.
    stages = np.concatenate([zeros - 1, zeros, 1 + (positions["filled"] > 0), zeros + 3])
    indices = np.flatnonzero(lots)
    indices = indices[np.lexsort((stages[indices], np.tile(date_indices, 4)[indices]))]
    return indices % max(len(positions), 1), lots[indices], prices[indices], costs[indices]


def estimate_cost_rates(
    panel: MarketPanel, date_index: int, order_values: np.ndarray
) -> np.ndarray:
    """Return the cost of buying and of selling `order_values` at the closes of `date_index`.

    The result has shape (2, codes), and is a fraction of each order's value.
    """
    bar_indices = panel.bar_indices[date_index]
    return compute_cost_rates(order_values, bar_indices, panel.rules, panel.market_data.bars)


class Targets(NamedTuple):
    """Target positions, by account and then by descending priority. Any other position is closed.

    Attributes:
        sizes: The side, as 1 or -1, or a rule's fraction of equity.
        drift_policies: REBALANCE, REBALANCE_OUTSIDE_BAND or KEEP_DRIFT.
        is_tied: Whether a target has the same priority as the one before it.
        priorities: Each code's priority, with shape (codes,), if the targets are the equal-weight
            stocks of one account. A turnover budget then admits whole swaps in that order.
    """

    codes: np.ndarray
    sizes: np.ndarray
    drift_policies: np.ndarray
    is_tied: np.ndarray
    accounts: np.ndarray
    priorities: np.ndarray | None = None

    @classmethod
    def from_codes(
        cls,
        codes: np.ndarray,
        sizes: np.ndarray | float = 1.0,
        drift_policies: np.ndarray | int = REBALANCE_OUTSIDE_BAND,
        is_tied: np.ndarray | bool = False,
    ) -> Targets:
        """Return targets in `codes` for account 0, broadcasting the other arguments."""
        zeros = np.zeros(len(codes), int)
        return cls(codes, zeros + sizes, zeros + drift_policies, (zeros == 0) & is_tied, zeros)


class PortfolioOrders(NamedTuple):
    """One date's orders: `positions` of POSITION_DTYPE, and the `targets` that they move toward.

    Executing them writes the fills into `positions`.
    """

    positions: np.ndarray
    targets: Targets


class PortfolioSimulator:
    """Portfolio accounts on `panel`, all at the same date.

    The strategy estimates costs from `panel`. If `fill_panel` is given, fills pay its costs.

    Attributes:
        lots: The positions, with shape (accounts, codes) like the next three.
        locked_lots: The part of `lots` that is not listed yet.
        delisted_lots: The lots that were sold as delisted, and return if the code's bars resume.
        is_pending: Whether the market kept part of an order from filling, since the last rebalance.
        filled_positions: The `POSITION_DTYPE` records of the current date, with their fills.
        odd_lot_value: The value of the fractions of a lot that `reset` was given. They are never
            traded, so they are not part of `accounts`.
    """

    def __init__(
        self, panel: MarketPanel, account_count: int = 1, fill_panel: MarketPanel | None = None
    ) -> None:
        self.panel = panel
        self.fill_panel = fill_panel or panel
        self.date_index = 0
        self.accounts = np.zeros(account_count, PORTFOLIO_ACCOUNT_DTYPE)
        for name in ("start", "equity", "cash"):
            self.accounts[name] = panel.initial_cash
        self.lots = np.zeros((account_count, len(panel.columns)))
        self.entry_prices = np.zeros_like(self.lots)
        self.locked_lots = np.zeros(self.lots.shape)
        self.delisted_lots = np.zeros(self.lots.shape)
        self.is_pending = np.zeros(self.lots.shape, bool)
        self.filled_positions = np.zeros(0, POSITION_DTYPE)
        self.odd_lot_value = 0.0

    def reset(self, state: AccountState) -> None:
        """Set every account to `state`, on the panel's last date.

        A position in a delisted code is omitted, with a warning.
        """
        panel = self.panel
        rules = panel.rules
        self.date_index = len(panel.rows) - 1
        bar_indices = panel.bar_indices[self.date_index]
        closes = panel.market_data.close[bar_indices]
        exact_lots = np.zeros(len(panel.columns))
        entry_prices = closes.copy()
        self.locked_lots[:] = 0
        for name, (quantity, entry_price) in state.positions.items():
            index = int(
                panel.columns.searchsorted(panel.universe.code_indices[normalize_code(name)])
            )
            code = panel.codes[index]
            lot_size = rules["lot"][index]
            if panel.is_delisted[self.date_index, index] or not bar_indices[index]:
                log.warning(f"{code} has no recent bars, so it is omitted from your account.")
                continue
            if quantity < 0 and not (panel.universe.is_derivative or panel.is_market_neutral):
                raise UserError(
                    f"{code} has a quantity of {quantity:.10g}, but a stock portfolio is long "
                    "only. Remove the position, or give --market_neutral."
                )
            exact_lots[index] = quantity / lot_size
            self.locked_lots[:, index] = round(state.unlisted_quantities.get(name, 0) / lot_size)
            if entry_price is not None:
                entry_prices[index] = entry_price
        lots = truncate_lots(exact_lots)
        lot_values = rules["lot_multiplier"] * (closes - entry_prices * rules["is_derivative"])
        equity = state.cash + lots @ lot_values
        self.odd_lot_value = float((exact_lots - lots) @ lot_values)
        self.lots[:] = lots
        self.entry_prices[:] = entry_prices
        self.accounts["cash"] = state.cash
        self.accounts["equity"] = equity
        self.accounts["start"] = equity if state.initial_equity is None else state.initial_equity
        self.accounts["closed"] = state.is_closed

    def build_holdings_table(self) -> pd.DataFrame:
        """Return the first account's positions, in the format of `--holdings`."""
        columns = {
            "code": self.panel.codes,
            "quantity": (self.lots[0] * self.panel.rules["lot"]).round(12),
            "entry_price": self.entry_prices[0],
        }
        return pd.DataFrame(columns)[self.lots[0] != 0].reset_index(drop=True)

    def build_positions(
        self, account_indices: np.ndarray, code_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `POSITION_DTYPE` records sorted by account, and the indices of the requested ones.

        There is a record for each pair of `account_indices` and `code_indices`, and for every
        other position that is open, or that the next date restores. `account_indices` is sorted.
        """
        is_unrequested = self.lots != 0
        next_dates = slice(self.date_index + 1, self.date_index + 2)
        for code_index in self.panel.is_resumed[next_dates].nonzero()[1]:
            is_unrequested[:, code_index] |= self.delisted_lots[:, code_index] != 0
        is_unrequested[account_indices, code_indices] = False
        record_count = len(code_indices) + np.count_nonzero(is_unrequested)
        positions = np.zeros(record_count, POSITION_DTYPE)
        accounts, codes = np.array([account_indices, code_indices], np.int64)
        return positions, gather_positions(self._arrays, is_unrequested, accounts, codes, positions)

    @property
    def _arrays(self) -> PositionArrays:
        return PositionArrays(
            self.lots, self.entry_prices, self.locked_lots, self.delisted_lots, self.is_pending
        )

    def execute_orders(self, orders: PortfolioOrders, max_fills: int) -> np.ndarray:
        """Fill `orders` if `max_fills` is positive. Returns the accounts before the fills."""
        accounts = self.accounts[None].copy()
        if max_fills:
            self.is_pending[:] = False
            self.fill_orders(orders.positions)
        return accounts

    def fill_orders(self, positions: np.ndarray) -> None:
        """Fill the orders in `positions` at the next open, and advance to that date's close."""
        panel = self.fill_panel
        self.date_index += 1
        bar_indices = panel.bar_indices[self.date_index - 1 : self.date_index + 1]
        assign_bars(positions, bar_indices.copy(), panel.is_delisted[self.date_index].copy())
        self._restore_resumed_positions(positions)
        trade_positions(self.accounts, positions, panel.rules, panel.market_data.bars)
        scatter_positions(positions, self._arrays)
        self.filled_positions = positions

    def _restore_resumed_positions(self, positions: np.ndarray) -> None:
        """Reverse, in `positions`, the sale of each delisted code whose halt ends on this date."""
        panel = self.fill_panel
        was_delisted, is_delisted = panel.is_delisted[self.date_index - 1 : self.date_index + 1]
        relisted_codes = np.flatnonzero(was_delisted & ~is_delisted)
        if not len(relisted_codes):
            return
        delisted_lots = self.delisted_lots[positions["account"], positions["code"]]
        positions["restored"] = delisted_lots * panel.is_resumed[self.date_index, positions["code"]]
        positions["restored_price"] = panel.market_data.close[positions["before"]]
        positions["lots"] += positions["restored"]
        self.delisted_lots[:, relisted_codes] = 0

    def preview_orders(self, orders: PortfolioOrders) -> tuple[np.ndarray, StructRow]:
        """Return the positions and the single account after filling `orders` at the last closes.

        Neither the simulator nor `orders` is modified.
        """
        panel = self.panel
        last_bars = panel.market_data.bars[panel.bar_indices[self.date_index]]
        bars = np.concatenate([last_bars, make_flat_bars(last_bars)])
        preview_simulator = PortfolioSimulator(
            replace(
                panel,
                market_data=replace(panel.market_data, bars=bars),
                bar_indices=np.arange(len(bars), dtype=np.int32).reshape(2, -1),
                is_delisted=np.zeros((2, len(last_bars)), bool),
            )
        )
        preview_simulator.accounts = self.accounts.copy()
        positions = orders.positions.copy()
        preview_simulator.fill_orders(positions)
        return positions, preview_simulator.accounts[0]
