"""Portfolio accounts that trade under `--delay`, `--rebalance` and `--max_turnover`."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from a3c_trader.backtesting.engine import Strategy
from a3c_trader.backtesting.fill_rules import apply_split
from a3c_trader.backtesting.order_limits import (
    compute_allowance,
    convert_to_years,
    limit_delayed_order,
)
from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.backtesting.portfolio_limits import (
    build_forced_orders,
    compute_order_turnovers,
    limit_turnover,
)
from a3c_trader.backtesting.portfolio_simulator import PortfolioOrders, PortfolioSimulator, Targets
from a3c_trader.data.market_data import ROUNDING_TOLERANCE, make_struct_dtype

# `lots` is the position that the order was made for. The orders of a `group` have equal priority.
QUEUED_ORDER_DTYPE = make_struct_dtype("order lots", {"account": int, "code": int, "group": int})


class QueuedBatch(NamedTuple):
    """One date's `orders`, which fill at the open of `due_index`, or when their market opens."""

    due_index: int
    orders: np.ndarray


class QueuedPortfolioSimulator(PortfolioSimulator):
    """Accounts whose orders wait in `queue` for `delay` bars before they reach an open.

    Attributes:
        turnover_totals: The cumulative turnover, with shape (dates, accounts).
    """

    def __init__(
        self, panel: MarketPanel, account_count: int, fill_panel: MarketPanel | None, delay: int
    ) -> None:
        super().__init__(panel, account_count, fill_panel)
        self.delay = delay
        self.queue: list[QueuedBatch] = []
        self.is_market_closed = panel.universe.listings.get_closed_mask(panel.rows, panel.columns)
        self.years = convert_to_years(panel.dates)
        self.turnover_totals = np.zeros((len(panel.rows), account_count))
        self.group_count = 0

    def project_orders(self) -> PortfolioSimulator:
        """Return the accounts as if the queued orders had filled at the last closes, at no cost.

        Only `lots` differs, so the result serves to make orders but not to fill them.
        """
        if not self.queue:
            return self
        projection = copy.copy(self)
        projection.lots = self._apply_orders([batch.orders for batch in self.queue])
        return projection

    def _apply_orders(self, batches: list[np.ndarray]) -> np.ndarray:
        """Return `lots` after complete fills of the orders in `batches`."""
        lots = self.lots.copy()
        for orders in batches:
            cells = orders["account"], orders["code"]
            lots[cells] += limit_delayed_order(orders["order"], orders["lots"], lots[cells])
        return lots

    def compute_allowances(self, max_turnover: float) -> np.ndarray:
        """Return the turnover that each account's next orders may have."""
        pending = np.zeros(len(self.accounts))
        for _, orders in self.queue:
            turnovers = compute_order_turnovers(self, orders)
            pending += np.bincount(orders["account"], turnovers, len(pending))
        history = slice(self.date_index + 1)
        is_empty = self.accounts["positions"] == 0
        return compute_allowance(
            self.years[history], self.turnover_totals[history], pending, is_empty, max_turnover
        )

    def execute_orders(self, orders: PortfolioOrders, max_fills: int) -> np.ndarray:
        """Queue `orders` and fill those that are due, if `max_fills` is positive."""
        accounts = self.accounts[None].copy()
        if max_fills:
            self._enqueue_orders(orders.positions)
            self.fill_orders(self._build_due_positions(self._pop_due_orders()))
            self._split_queued_orders()
            previous_equity = np.maximum(abs(accounts["equity"][0]), ROUNDING_TOLERANCE)
            totals = self.turnover_totals[self.date_index - 1]
            turnovers = self.accounts["traded"] / previous_equity
            self.turnover_totals[self.date_index] = totals + turnovers
        return accounts

    def _enqueue_orders(self, positions: np.ndarray) -> None:
        indices = np.flatnonzero(positions["order"])
        orders = np.zeros(len(indices), QUEUED_ORDER_DTYPE)
        for name in ("order", "lots", "account", "code"):
            orders[name] = positions[name][indices]
        orders["group"] = self.group_count + np.cumsum(~positions["tied"])[indices]
        self.group_count += len(positions) + 1
        self.queue.append(QueuedBatch(self.date_index + 1 + self.delay, orders))

    def _pop_due_orders(self) -> list[np.ndarray]:
        """Remove the orders that reach the next open from `queue`, and return them by batch."""
        next_index = self.date_index + 1
        due_batches = []
        waiting_batches = []
        for due_index, orders in self.queue:
            is_due = ~self.is_market_closed[next_index, orders["code"]] & (due_index <= next_index)
            if is_due.any():
                due_batches.append(orders[is_due])
            if not is_due.all():
                waiting_batches.append(QueuedBatch(due_index, orders[~is_due]))
        self.queue = waiting_batches
        return due_batches

    def _build_due_positions(self, batches: list[np.ndarray]) -> np.ndarray:
        """Return the `POSITION_DTYPE` records that fill `batches`, with one order per position."""
        orders = batches[0] if batches else np.zeros(0, QUEUED_ORDER_DTYPE)
        if len(batches) > 1:
            orders = np.concatenate(batches)
            cell_numbers = orders["account"] * self.lots.shape[1] + orders["code"]
            orders = orders[np.sort(np.unique(cell_numbers, return_index=True)[1])]
            orders = orders[np.argsort(orders["account"], kind="stable")]
        cells = orders["account"], orders["code"]
        positions, indices = self.build_positions(*cells)
        positions["order"][indices] = self._apply_orders(batches)[cells] - self.lots[cells]
        positions["tied"][indices[1:]] = np.diff(orders["group"]) == 0
        return positions

    def _split_queued_orders(self) -> None:
        """Restate the queued orders in the shares after any split on the current date."""
        previous_rows, rows = self.panel.bar_indices[self.date_index - 1 : self.date_index + 1]
        splits = self.panel.market_data.bars["split"]
        for _, orders in self.queue:
            codes = orders["code"]
            ratios = np.where(rows[codes] == previous_rows[codes], 1, splits[rows[codes]])
            for index in np.flatnonzero(ratios != 1):
                order = orders[index]
                order["lots"], order["order"] = apply_split(
                    order["lots"], order["order"], ratios[index]
                )


@dataclass
class ScheduledStrategy:
    """Calls `strategy` on the dates of `is_rebalance`, within any `max_turnover`.

    On other dates it orders only forced sales, and repeats the latest `targets` object.
    """

    strategy: Strategy[PortfolioSimulator, PortfolioOrders]
    is_rebalance: np.ndarray
    max_turnover: float | None
    targets: Targets | None = None

    def generate_orders(
        self, simulator: QueuedPortfolioSimulator, max_bars: int
    ) -> PortfolioOrders:
        if self.targets and not self.is_rebalance[simulator.date_index]:
            return build_forced_orders(simulator.project_orders(), self.targets)
        if not simulator.delay:  # the new orders replace those that wait for a closed market
            for _, waiting_orders in simulator.queue:
                simulator.is_pending[waiting_orders["account"], waiting_orders["code"]] = True
            simulator.queue.clear()
        projection = simulator.project_orders()
        orders = self.strategy.generate_orders(projection, max_bars)
        simulator.is_pending[:] = False
        if self.max_turnover:
            allowances = simulator.compute_allowances(self.max_turnover)
            orders = limit_turnover(projection, orders, allowances)
        self.targets = orders.targets
        return orders
