"""Accounts in a single code that trade under `--delay`, `--rebalance` and `--max_turnover`."""

import math
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from a3c_trader.backtesting.fill_rules import StructRow, compile_kernel, compute_entry_price
from a3c_trader.backtesting.order_limits import (
    LIMITS_VERSION,
    compute_allowance,
    convert_to_years,
    limit_delayed_order,
)
from a3c_trader.backtesting.schedule import compute_rebalance_mask
from a3c_trader.data.market_data import ROUNDING_TOLERANCE, MarketData, make_struct_dtype
from a3c_trader.environment import (
    SIMULATOR_VERSION,
    ActionBatch,
    Simulator,
    compute_order,
    trade_bar,
)
from a3c_trader.settings.account import AccountSettings
from a3c_trader.settings.execution import ExecutionSettings

# `lots` is the position that the order was made for. The other fields invalidate Numba's cache.
QUEUED_ORDER_DTYPE = make_struct_dtype(
    "order lots", {SIMULATOR_VERSION: bool, LIMITS_VERSION: bool}
)


class QueueState(NamedTuple):
    """The accounts of a `QueuedSimulator`, apart from their projections.

    Attributes:
        accounts: The accounts after their actual fills.
        orders: (accounts, delay + 1) of `QUEUED_ORDER_DTYPE`, oldest first. The last is a spare.
        start_rows: The row on which each account was opened.
        turnover_totals: (accounts, bars) cumulative turnover since that row.
    """

    accounts: np.ndarray
    orders: np.ndarray
    start_rows: np.ndarray
    turnover_totals: np.ndarray


def compute_market_schedule(market_data: MarketData, execution: ExecutionSettings) -> np.ndarray:
    """Return whether each bar of `market_data`, which may have several codes, is a rebalance."""
    code_starts = np.flatnonzero(np.diff(market_data.bars["code"])) + 1
    return np.concatenate(
        [
            compute_rebalance_mask(pd.DatetimeIndex(dates), execution.rebalance)
            for dates in np.split(market_data.dates, code_starts)
        ]
    )


@compile_kernel
def _assume_position(account: StructRow, rules: StructRow, lots: float) -> None:
    """Change the position of `account` to `lots`, at its last close and at no cost."""
    if lots == account.lots:
        return
    account.entry = compute_entry_price(account.entry, account.lots, lots, account.close)
    account.lots = lots
    account.position = lots * rules.lot
    basis = account.entry * rules.is_derivative
    account.cash = account.equity - lots * rules.lot_multiplier * (account.close - basis)


@compile_kernel
def assume_positions(accounts: np.ndarray, rules: np.ndarray, lots: np.ndarray) -> None:
    """Change each of `accounts`, with its own `rules`, to its `lots` at its last close."""
    for index, account in enumerate(accounts):
        _assume_position(account, rules[index], lots[index])


@compile_kernel
def _apply_budget(
    order_lots: float,
    state: QueueState,
    index: int,
    rules: StructRow,
    years: np.ndarray,
    max_turnover: float,
) -> float:
    """Return `order_lots`, limited to the turnover allowance of account `index`."""
    account = state.accounts[index]
    lot_turnover = abs(account.close) * rules.lot_multiplier / abs(account.equity)
    pending_lots = 0.0
    for queued in state.orders[index, :-1]:
        pending_lots += abs(queued.order)
    start_row = state.start_rows[index]
    allowance = compute_allowance(
        years[start_row : account.row + 1],
        state.turnover_totals[index, : account.row + 1 - start_row],
        pending_lots * lot_turnover,
        account.lots == 0,
        max_turnover,
    )
    max_lots = np.floor(allowance / lot_turnover)
    return min(max(order_lots, -max_lots), max_lots)


@compile_kernel
def _fill_oldest_order(state: QueueState, index: int, rules: StructRow, bar: StructRow) -> float:
    """Advance account `index` through `bar`. Returns its lots after the remaining orders."""
    account = state.accounts[index]
    orders = state.orders[index]
    previous_equity = max(abs(account.equity), ROUNDING_TOLERANCE)
    order_lots = limit_delayed_order(orders[0].order, orders[0].lots, account.lots)
    trade_bar(account, rules, bar, order_lots, False)
    traded_value = abs(account.quantity * account.price) + abs(account.exit_quantity * account.open)
    turnover = traded_value * rules.lot_multiplier / rules.lot / previous_equity
    age = account.row - state.start_rows[index]
    state.turnover_totals[index, age] = state.turnover_totals[index, age - 1] + turnover
    lots = account.lots
    for order_index in range(1, len(orders)):
        orders[order_index - 1] = orders[order_index]
        lots += limit_delayed_order(orders[order_index].order, orders[order_index].lots, lots)
    return lots


@compile_kernel
def _simulate_queued_steps(
    projections: np.ndarray,
    state: QueueState,
    rules: np.ndarray,
    bars: np.ndarray,
    is_rebalance: np.ndarray,
    years: np.ndarray,
    max_turnover: float,
    actions: np.ndarray,
    sizes: np.ndarray,
    lots: np.ndarray,
    fill_count: int,
    recorded_accounts: np.ndarray,
) -> np.ndarray:
    """Simulate `actions`, and return `recorded_accounts` as they were at each decision."""
    ledger = np.empty(actions.shape, projections.dtype)
    for step_index in range(len(actions)):
        for index, projection in enumerate(projections):
            ledger[step_index, index] = recorded_accounts[index]
            if step_index >= fill_count:
                continue
            bar = bars[projection.row + 1]
            code_rules = rules[bar.code]
            order_lots = lots[step_index, index]
            if not (is_rebalance[projection.row] or projection.row == state.start_rows[index]):
                order_lots = 0.0
            elif math.isnan(order_lots):
                action = actions[step_index, index]
                order_lots = compute_order(projection, code_rules, action, sizes[step_index, index])
            if order_lots and max_turnover:
                order_lots = _apply_budget(
                    order_lots, state, index, code_rules, years, max_turnover
                )
            state.orders[index, -1].order = order_lots
            state.orders[index, -1].lots = projection.lots
            projected_lots = _fill_oldest_order(state, index, code_rules, bar)
            projections[index] = state.accounts[index]
            _assume_position(projections[index], code_rules, projected_lots)
    return ledger


class QueuedSimulator(Simulator):
    """Accounts whose orders follow `execution`, for at most `bar_count` bars from their `rows`.

    A strategy observes `accounts`, in which the queued orders are filled at the last close. The
    ledger has the actual accounts.
    """

    def __init__(
        self,
        market_data: MarketData,
        settings: AccountSettings,
        rows: np.ndarray,
        execution: ExecutionSettings,
        bar_count: int,
    ) -> None:
        super().__init__(market_data, settings, rows)
        self.max_turnover = float(execution.max_turnover or 0)
        self.is_rebalance = compute_market_schedule(market_data, execution)
        self.years = convert_to_years(market_data.dates)
        self.state = QueueState(
            self.accounts.copy(),
            np.zeros((len(rows), execution.delay + 1), QUEUED_ORDER_DTYPE),
            rows.astype(np.int64),
            np.zeros((len(rows), bar_count)),
        )

    def copy(self) -> Self:
        # The turnover totals are shared: a copy writes only later bars, which are then overwritten.
        clone = super().copy()
        clone.state = self.state._replace(
            accounts=self.state.accounts.copy(), orders=self.state.orders.copy()
        )
        return clone

    def predict_accounts(self, orders: ActionBatch, max_fills: int) -> np.ndarray:
        clone = self.copy()
        return clone._simulate_orders(orders, max_fills, clone.accounts)

    def execute_orders(self, orders: ActionBatch, max_fills: int) -> np.ndarray:
        return self._simulate_orders(orders, max_fills, self.state.accounts)

    def _simulate_orders(
        self, orders: ActionBatch, max_fills: int, recorded_accounts: np.ndarray
    ) -> np.ndarray:
        lots = np.full(orders.action.shape, np.nan) if orders.lots is None else orders.lots
        return _simulate_queued_steps(
            self.accounts,
            self.state,
            self.rules,
            self.market_data.bars,
            self.is_rebalance,
            self.years,
            self.max_turnover,
            np.ascontiguousarray(orders.action, np.int64),
            np.ascontiguousarray(orders.size, float),
            np.ascontiguousarray(lots, float),
            max_fills,
            recorded_accounts,
        )


def open_simulator(
    market_data: MarketData,
    settings: AccountSettings,
    rows: np.ndarray,
    execution: ExecutionSettings,
    bar_count: int,
) -> Simulator:
    """Return new accounts at `rows`, which follow `execution` for at most `bar_count` bars."""
    if execution.is_immediate:
        return Simulator(market_data, settings, rows)
    return QueuedSimulator(market_data, settings, rows, execution, bar_count)
