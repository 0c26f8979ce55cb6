"""Backtests of a single code, and their ledgers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from a3c_trader.backtesting.engine import LedgerChunk, run_backtest
from a3c_trader.backtesting.single_queue import open_simulator
from a3c_trader.backtesting.strategies import BuyAndHoldStrategy, SingleStrategy
from a3c_trader.data.market_data import MarketData
from a3c_trader.environment import ACCOUNT_DTYPE, ACTION_NAMES, ActionBatch, Simulator
from a3c_trader.settings.account import AccountSettings
from a3c_trader.settings.execution import ExecutionSettings

LEDGER_COLUMNS = "date open close action confidence quantity price cost carry position cash equity"
EXIT_COLUMNS = "exit_quantity exit_price"  # only in a ledger that can have such fills
UNLIMITED_LOTS = 1e18  # the simulator clips an order to what is affordable


def join_accounts(chunks: Iterable[LedgerChunk[ActionBatch]]) -> np.ndarray:
    """Return the accounts of `chunks` as one array of shape (bars, accounts)."""
    # Bytes concatenate much faster than records.
    return np.concatenate([chunk.accounts.view(np.uint8) for chunk in chunks]).view(ACCOUNT_DTYPE)


def build_ledger(
    chunks: Sequence[LedgerChunk[ActionBatch]], market: MarketData, settings: AccountSettings
) -> pd.DataFrame:
    """Return the ledger of the first account in `chunks`, with every field of the simulator."""
    ledger = pd.DataFrame(join_accounts(chunks)[:, 0])
    actions = np.concatenate([chunk.orders.action[:, 0] for chunk in chunks])
    ledger["action"] = np.array(ACTION_NAMES[settings.orders])[actions]
    ledger["confidence"] = np.concatenate([chunk.orders.confidence[:, 0] for chunk in chunks])
    ledger["date"] = market.dates[ledger["row"]]
    # 0.003 rather than 0.0030000000000000005, and no -0.0
    for name in ("quantity", "position", "exit_quantity"):
        ledger[name] = ledger[name].round(12) + 0.0
    return ledger


def simulate_ledger(
    market: MarketData,
    settings: AccountSettings,
    rows: range,
    strategy: SingleStrategy,
    forced_exits: bool = True,
    execution: ExecutionSettings | None = None,
) -> pd.DataFrame:
    """Return the ledger of one new account that trades `strategy` on `rows` of `market`.

    An account that follows `execution` always has forced exits.
    """
    start_rows = np.array([rows.start])
    if execution:
        simulator = open_simulator(market, settings, start_rows, execution, len(rows))
    else:
        simulator = Simulator(market, settings, start_rows, forced_exits)
    return build_ledger(list(run_backtest(simulator, strategy, len(rows))), market, settings)


def simulate_buy_and_hold(
    market: MarketData, settings: AccountSettings, rows: range
) -> pd.DataFrame:
    """Return the ledger of an unleveraged purchase on `rows`, held with no forced exit."""
    instrument = market.instrument
    lot_value = abs(market.open[rows.start + 1]) * instrument.lot_multiplier
    if instrument.leverage > 1 and lot_value * 1.01 > market.initial_cash:
        lots = 1.0  # even one lot needs margin
    else:
        lots = UNLIMITED_LOTS
        market = replace(market, instruments=(replace(instrument, leverage=1.0),))
    return simulate_ledger(market, settings, rows, BuyAndHoldStrategy(lots), forced_exits=False)
