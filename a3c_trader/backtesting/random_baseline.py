"""The random baseline: 1,000 accounts that choose each action with equal probability."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd

from a3c_trader.backtesting.columnar import (
    LANE_COUNT,
    compile_vectorized,
    copy_record,
    from_blocks,
    load_record,
    store_record,
    to_blocks,
)
from a3c_trader.backtesting.fill_rules import StructRow
from a3c_trader.backtesting.order_limits import compute_stateless_allowances
from a3c_trader.data.market_data import ROUNDING_TOLERANCE, MarketData
from a3c_trader.environment import ACCOUNT_DTYPE, ACTION_COUNT, Simulator, compute_order, trade_bar
from a3c_trader.evaluation.metrics import (
    ACCUMULATED_COLUMNS,
    TOTALS_DTYPE,
    MetricsAccumulator,
    add_row,
    compute_median_metrics,
)
from a3c_trader.evaluation.types import Metrics
from a3c_trader.settings.account import AccountSettings
from a3c_trader.settings.execution import NEXT_OPEN, ExecutionSettings
from a3c_trader.utils import get_cpu_count

ACCOUNT_COUNT = 1000
EQUITY_BAND_PERCENTILES = {"monkeys_5": 5, "monkeys_50": 50, "monkeys_95": 95}  # by output column
BLOCK_COUNT = ACCOUNT_COUNT // LANE_COUNT
CHUNK_BARS = 512
ORDER_SIZE = 1 / ACTION_COUNT  # the probability of each action


@compile_vectorized
def _trade_block(
    accounts: np.ndarray,
    templates: tuple[StructRow, StructRow],  # the second puts `SIMULATOR_VERSION` in the signature
    rules: StructRow,
    bar: StructRow,
    orders: np.ndarray,
    is_speculative: bool,
) -> int:
    """Fill `orders` for `accounts`. Returns the number that were under margin inside `bar`."""
    under_margin_count = 0
    for lane in range(LANE_COUNT):
        account = load_record(accounts, lane, templates[0])
        under_margin_count += trade_bar(account, rules, bar, orders[lane], is_speculative)
        # These fields are unused, and constants let LLVM eliminate their computation.
        account.cash = account.gain = account.exposure = 0.0
        store_record(accounts, lane, account)
    return under_margin_count


@compile_vectorized
def _simulate_block(
    accounts: np.ndarray,
    totals: np.ndarray,
    templates: tuple[StructRow, StructRow],
    rules: StructRow,
    bars: np.ndarray,
    allowances: np.ndarray,
    multiplier: float,
    actions: np.ndarray,
    equity: np.ndarray,
    block_index: int,
    is_speculative: bool,
) -> bool:
    """Fill `actions` at the opens of `bars`, and record their closes in `totals` and `equity`.

    `accounts` and `totals` are blocks with the record types of `templates`. `actions` and `equity`
    are (bars, blocks, lanes). With `is_speculative`, stops and liquidations inside a bar are not
    simulated, and False is returned as soon as an account needs such a liquidation.
    `allowances` are the largest turnover of each bar's order.
    """
    account_template, total_template = templates
    rules = copy_record(rules)
    rules_without_stops = copy_record(rules)
    rules_without_stops.has_stops = False  # a constant, so LLVM eliminates the code for stops
    orders = np.empty(LANE_COUNT)
    # Three short loops are faster than one fused loop, because the CPU overlaps their iterations.
    for bar_index in range(len(bars)):
        bar = copy_record(bars[bar_index])
        for lane in range(LANE_COUNT):
            account = load_record(accounts, lane, account_template)
            action = actions[bar_index, block_index, lane]
            orders[lane] = compute_order(account, rules, action, ORDER_SIZE)
        if allowances[bar_index] < np.inf:
            for lane in range(LANE_COUNT):
                account = load_record(accounts, lane, account_template)
                lot_value = max(abs(account.close) * rules.lot_multiplier, ROUNDING_TOLERANCE)
                max_lots = np.floor(allowances[bar_index] * abs(account.equity) / lot_value)
                orders[lane] = min(max(orders[lane], -max_lots), max_lots)
        if not is_speculative:
            _trade_block(accounts, templates, rules, bar, orders, False)
        elif _trade_block(accounts, templates, rules_without_stops, bar, orders, True):
            return False
        for lane in range(LANE_COUNT):
            account = load_record(accounts, lane, account_template)
            total = load_record(totals, lane, total_template)
            total.begun = True  # a constant, so LLVM eliminates the branch on it
            add_row(total, multiplier, account)
            store_record(totals, lane, total)
            equity[bar_index, block_index, lane] = account.equity
    return True


def compute_equity_band(equity: np.ndarray) -> np.ndarray:
    """Return the `EQUITY_BAND_PERCENTILES` of `equity` (bars, accounts), reordering it in place."""
    ranks = [ACCOUNT_COUNT * percentile // 100 for percentile in EQUITY_BAND_PERCENTILES.values()]
    lower_rank, median_rank, upper_rank = ranks
    # NumPy uses SIMD instructions only where a call partitions at one rank.
    equity.partition(median_rank)
    equity[:, :median_rank].partition(lower_rank)
    equity[:, median_rank + 1 :].partition(upper_rank - median_rank - 1)
    return equity[:, ranks].T


def compute_fill_allowances(
    market_data: MarketData, rows: range, execution: ExecutionSettings
) -> np.ndarray:
    """Return the turnover that a random account may fill on each of `rows` after the first."""
    dates = pd.DatetimeIndex(market_data.dates[: rows.stop])
    unit = ORDER_SIZE * market_data.instrument.leverage
    allowances = compute_stateless_allowances(dates, execution, unit)[rows.start :]
    allowances[0] = np.inf  # a new account invests at once
    return np.append(np.zeros(execution.delay), allowances)[: len(rows) - 1]


def simulate_random_baseline(
    market_data: MarketData,
    settings: AccountSettings,
    rows: range,
    bars_per_year: float,
    seed: int,
    execution: ExecutionSettings = NEXT_OPEN,
) -> tuple[Metrics, dict[str, np.ndarray]]:
    """Return the random accounts' median metrics on `rows`, and their equity percentiles by bar."""
    simulator = Simulator(market_data, settings, np.full(ACCOUNT_COUNT, rows.start))
    dates = pd.DatetimeIndex(market_data.dates[rows.start : rows.stop])
    accumulator = MetricsAccumulator(dates, bars_per_year, market_data.instrument.multiplier)
    accumulator.add_chunk({name: simulator[name][None] for name in ACCUMULATED_COLUMNS})
    rng = np.random.default_rng([seed, 1])
    account_blocks = to_blocks(simulator.accounts)
    total_blocks = to_blocks(accumulator.totals)

    def sample_actions() -> np.ndarray:
        return rng.integers(
            ACTION_COUNT, size=(CHUNK_BARS, BLOCK_COUNT, LANE_COUNT), dtype=np.int32
        )

    def simulate_chunk(
        block_index: int, chunk: slice, actions: np.ndarray, equity: np.ndarray
    ) -> None:
        for is_speculative in (False,) if settings.has_stops else (True, False):
            accounts = account_blocks[block_index].copy()
            totals = total_blocks[block_index].copy()
            if _simulate_block(
                accounts,
                totals,
                (simulator.accounts[0], accumulator.totals[0]),
                simulator.rules[0],
                tested_bars[chunk],
                allowances[chunk],
                accumulator.multiplier,
                actions,
                equity,
                block_index,
                is_speculative,
            ):
                break
        account_blocks[block_index] = accounts
        total_blocks[block_index] = totals

    tested_bars = market_data.bars[rows.start + 1 : rows.stop]
    allowances = compute_fill_allowances(market_data, rows, execution)
    actions = sample_actions()
    with ThreadPoolExecutor(min(get_cpu_count(), BLOCK_COUNT)) as pool:
        band_futures = [pool.submit(compute_equity_band, simulator["equity"][None])]
        for start_index in range(0, len(tested_bars), CHUNK_BARS):
            chunk = slice(start_index, start_index + CHUNK_BARS)
            bars = tested_bars[chunk]
            equity = np.empty((len(bars), BLOCK_COUNT, LANE_COUNT))
            simulation_futures = [
                pool.submit(simulate_chunk, block_index, chunk, actions, equity)
                for block_index in range(BLOCK_COUNT)
            ]
            actions = sample_actions()
            for future in simulation_futures:
                future.result()
            band_futures.append(
                pool.submit(compute_equity_band, equity.reshape(len(bars), ACCOUNT_COUNT))
            )
            accounts = from_blocks(account_blocks, ACCOUNT_DTYPE)
            # Every account is closed and has no position, so no later bar changes it.
            if accounts["closed"].all() and not accounts["lots"].any():
                break
    accumulator.totals = from_blocks(total_blocks, TOTALS_DTYPE)
    band = np.concatenate([future.result() for future in band_futures], axis=1)
    band = np.pad(band, ((0, 0), (0, len(rows) - band.shape[1])), mode="edge")
    return compute_median_metrics(accumulator.compute_metrics()), dict(
        zip(EQUITY_BAND_PERCENTILES, band, strict=True)
    )
