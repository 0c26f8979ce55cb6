"""Portfolio backtests of strategies and of the random baseline, and their ledgers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import pandas as pd

from a3c_trader.backtesting.allocation import build_orders
from a3c_trader.backtesting.engine import Strategy, run_backtest
from a3c_trader.backtesting.order_sizing import OrderSizer, size_equal_weight_orders
from a3c_trader.backtesting.panel import MarketPanel
from a3c_trader.backtesting.portfolio_queue import QueuedPortfolioSimulator, ScheduledStrategy
from a3c_trader.backtesting.portfolio_records import assign_substitutes
from a3c_trader.backtesting.portfolio_simulator import (
    PortfolioOrders,
    PortfolioSimulator,
    Targets,
    extract_fills,
)
from a3c_trader.backtesting.schedule import compute_row_schedule
from a3c_trader.data.liquidity import get_previous_values
from a3c_trader.data.market_data import ROUNDING_TOLERANCE

LEDGER_COLUMNS = "date cash equity benchmark cost carry turnover positions"


@dataclass(frozen=True)
class SimulationLog:
    """The history of a simulation. `positions` and `targets` are empty for multiple accounts."""

    panel: MarketPanel
    accounts: np.ndarray  # (dates, accounts) of PORTFOLIO_ACCOUNT_DTYPE
    positions: list[np.ndarray]  # of POSITION_DTYPE, for each date after the first
    targets: list[Targets]
    simulator: PortfolioSimulator

    def compute_ledger_columns(self) -> dict[str, np.ndarray]:
        """Return the ledger columns by name, each with shape (dates, accounts)."""
        accounts = self.accounts
        absolute_equity = np.maximum(abs(accounts["equity"]), ROUNDING_TOLERANCE)
        names = "cash", "equity", "cost", "carry", "positions", "fills"
        return {name: accounts[name] for name in names} | {
            "turnover": accounts["traded"] / get_previous_values(absolute_equity),
            "exposure": accounts["gross"] / absolute_equity,
        }

    def build_ledger(self, benchmark: np.ndarray) -> pd.DataFrame:
        """Return the first account's ledger, with `benchmark` as a column."""
        columns = {name: values[:, 0] for name, values in self.compute_ledger_columns().items()}
        return pd.DataFrame({"date": self.panel.dates, **columns, "benchmark": benchmark})

    def build_fill_table(self) -> pd.DataFrame:
        """Return a row for each fill. A split's change in quantity is a row with a price of 0."""
        return self._build_trade_table(*extract_fills(self._position_records, self._date_indices))

    def build_carry_table(self) -> pd.DataFrame:
        """Return each nonzero carry of a position, as the cost of a fill of quantity 0."""
        carry = self._position_records["carry"]
        return self._build_trade_table(np.flatnonzero(carry), 0.0, 0.0, carry[carry != 0])

    @cached_property
    def _position_records(self) -> np.ndarray:
        return np.concatenate(self.positions)

    @cached_property
    def _date_indices(self) -> np.ndarray:
        return np.arange(1, len(self.accounts)).repeat(list(map(len, self.positions)))

    def _build_trade_table(
        self,
        record_indices: np.ndarray,
        lots: np.ndarray | float,
        prices: np.ndarray | float,
        costs: np.ndarray,
    ) -> pd.DataFrame:
        panel = self.panel
        code_indices = self._position_records["code"][record_indices]
        return pd.DataFrame(
            {
                "date": panel.dates[self._date_indices[record_indices]],
                "code": panel.codes[code_indices],
                "quantity": (lots * panel.rules["lot"][code_indices]).round(12),
                "price": prices,
                "cost": costs,
            }
        )


def simulate_portfolio(
    panel: MarketPanel,
    strategy: Strategy[PortfolioSimulator, PortfolioOrders],
    account_count: int = 1,
    fill_panel: MarketPanel | None = None,
    extra_delay: int = 0,
) -> SimulationLog:
    """Trade `strategy` on `panel`, under its execution settings and `extra_delay` bars later.

    See `PortfolioSimulator` for `fill_panel`.
    """
    execution = panel.execution
    if execution.is_immediate and not extra_delay:
        simulator = PortfolioSimulator(panel, account_count, fill_panel)
        chunks = run_backtest(simulator, strategy, len(panel.rows))
    else:
        delay = execution.delay + extra_delay
        simulator = queued = QueuedPortfolioSimulator(panel, account_count, fill_panel, delay)
        is_rebalance = compute_row_schedule(panel.universe.calendar, panel.rows, execution)
        scheduled = ScheduledStrategy(strategy, is_rebalance, execution.max_turnover)
        chunks = run_backtest(queued, scheduled, len(panel.rows))
    accounts = simulator.accounts[None].repeat(len(panel.rows), 0)
    filled_positions = []
    targets = []
    for date_index, chunk in enumerate(chunks):
        accounts[date_index] = chunk.accounts[0]
        if account_count == 1:
            filled_positions.append(simulator.filled_positions)
            targets.append(chunk.orders.targets)
    return SimulationLog(panel, accounts, filled_positions[:-1], targets, simulator)


@dataclass
class ReplayTargetsStrategy:
    """Trades toward `targets`, which has an item for each date, with orders sized by `sizer`."""

    targets: Iterator[Targets]
    sizer: OrderSizer
    next_date_index: int = 0

    def generate_orders(self, simulator: PortfolioSimulator, max_bars: int) -> PortfolioOrders:
        skipped_count = simulator.date_index - self.next_date_index
        self.next_date_index = simulator.date_index + 1
        return build_orders(simulator, next(islice(self.targets, skipped_count, None)), self.sizer)


def simulate_random_portfolios(
    reference: SimulationLog, sizer: OrderSizer, account_count: int, rng: np.random.Generator
) -> SimulationLog:
    """Trade `account_count` accounts that copy the turnover of `reference` in random codes."""
    panel = reference.panel
    if sizer is size_equal_weight_orders:  # the targets have only the swaps within the budget
        panel = replace(panel, execution=replace(panel.execution, max_turnover=None))
    targets = generate_random_targets(panel, reference.targets, account_count, rng)
    return simulate_portfolio(panel, ReplayTargetsStrategy(targets, sizer), account_count)


def generate_random_targets(
    panel: MarketPanel,
    target_history: Sequence[Targets],
    account_count: int,
    rng: np.random.Generator,
) -> Iterator[Targets]:
    """Yield each date's targets for `account_count` random accounts.

    They open and close positions on the same dates as `target_history`, in random constituents.
    """
    code_count = len(panel.columns)
    null_code = code_count  # the sentinel for an unassigned substitute
    # For each account, the code that substitutes for each code of `target_history`.
    substitutes = np.full((account_count, code_count), null_code)
    previous_codes = np.zeros(0, int)
    random_targets = Targets.from_codes(previous_codes)
    for date_index, targets in enumerate(target_history):
        if date_index and targets is target_history[date_index - 1]:  # between two rebalances
            yield random_targets
            continue
        is_retainable = panel.get_retainable_mask(date_index) & ~panel.is_delisted[date_index]
        is_retainable = np.append(is_retainable, False)
        codes = substitutes.take(targets.codes, 1)
        constituents = np.flatnonzero(panel.get_tradable_constituents(date_index))
        if len(constituents) and not is_retainable[codes].all():
            keys = rng.random((account_count, len(constituents)), np.float32)
            assign_substitutes(codes, is_retainable, constituents, keys)
        substitutes[:, previous_codes] = null_code
        substitutes[:, targets.codes] = codes
        previous_codes = targets.codes
        account_indices, target_indices = np.nonzero(is_retainable[codes])
        random_targets = Targets(
            codes[account_indices, target_indices],
            targets.sizes[target_indices],
            targets.drift_policies[target_indices],
            targets.is_tied[target_indices],
            account_indices,
        )
        yield random_targets
