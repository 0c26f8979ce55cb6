"""The one backtest loop. Single codes, portfolios and paper accounts implement its protocols."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np


class OrderSimulator[OrdersT](Protocol):
    def execute_orders(self, orders: OrdersT, max_fills: int) -> np.ndarray:
        """Fill at most `max_fills` bars of `orders`, each at its next open.

        Returns the accounts at each decision, with shape (bars, accounts).
        """


class Strategy[SimulatorT, OrdersT](Protocol):
    def generate_orders(self, simulator: SimulatorT, max_bars: int) -> OrdersT:
        """Return the orders of the accounts in `simulator`, for 1 to `max_bars` bars."""


class LedgerChunk[OrdersT](NamedTuple):
    """The accounts at consecutive closes, with shape (bars, accounts), and their orders."""

    accounts: np.ndarray
    orders: OrdersT


def run_backtest[SimulatorT: OrderSimulator, OrdersT](
    simulator: SimulatorT, strategy: Strategy[SimulatorT, OrdersT], bar_count: int
) -> Iterator[LedgerChunk[OrdersT]]:
    """Trade `strategy` for `bar_count` bars. The orders of the last bar are not filled."""
    while bar_count:
        orders = strategy.generate_orders(simulator, bar_count)
        accounts = simulator.execute_orders(orders, bar_count - 1)
        bar_count -= len(accounts)
        yield LedgerChunk(accounts, orders)


def generate_next_orders[SimulatorT: OrderSimulator, OrdersT](
    simulator: SimulatorT, strategy: Strategy[SimulatorT, OrdersT]
) -> OrdersT:
    """Return the orders of `strategy` for the next open, as one unfilled step of a backtest."""
    (chunk,) = run_backtest(simulator, strategy, bar_count=1)
    return chunk.orders
