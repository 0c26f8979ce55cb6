"""The limits that `--delay` and `--max_turnover` put on an order, for one code and a portfolio.

A turnover is a traded value as a multiple of equity. The functions with `register_jitable` take
scalars or arrays, from Python or from a compiled caller, whose signature must then include
`LIMITS_VERSION`.
"""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numba.extending import register_jitable

from a3c_trader.account import OrderLimits
from a3c_trader.backtesting.schedule import compute_rebalance_mask
from a3c_trader.data.timestamps import DAY, DAYS_PER_YEAR
from a3c_trader.settings.execution import ExecutionSettings

LIMITS_VERSION = f"limits_{zlib.crc32(Path(__file__).read_bytes())}"
UNLIMITED_TURNOVER = 1e9


@register_jitable
def limit_delayed_order(order_lots: Any, base_lots: Any, position_lots: Any) -> Any:
    """Return `order_lots`, made for a position of `base_lots`, for one of `position_lots`.

    The part that reduces the position is limited to what is still held, for example after a stop.
    """
    side = np.sign(base_lots)
    closing_lots = np.minimum(np.maximum(-side * order_lots, 0.0), np.abs(base_lots))
    held_lots = np.maximum(side * position_lots, 0.0)
    return order_lots + side * np.maximum(closing_lots - held_lots, 0.0)


def convert_to_years(dates: np.ndarray | pd.DatetimeIndex) -> np.ndarray:
    """Return `dates` as years since 1970."""
    elapsed_times = np.asarray(dates) - np.datetime64("1970-01-01")
    return elapsed_times / DAY.to_timedelta64() / DAYS_PER_YEAR


@register_jitable
def compute_allowance(
    years: np.ndarray, totals: np.ndarray, pending: Any, is_empty: Any, max_turnover: float
) -> Any:
    """Return the turnover that an order after the last of `years` may have.

    The turnover stays within `max_turnover` both over the last year and per year since the first
    bar. An account's first purchase has no limit, and counts like any other.

    Args:
        years: The time of each of the account's bars.
        totals: The cumulative turnover at each of those bars, with any further axis for accounts.
        pending: The turnover of the orders that are not filled yet.
        is_empty: Whether the account has no position.
        max_turnover: The budget for a year.
    """
    total = totals[-1] + pending
    year_start_index = max(np.searchsorted(years, years[-1] - 1) - 1, 0)
    lifetime_allowance = max_turnover * (years[-1] - years[0]) - total
    annual_allowance = max_turnover - (total - totals[year_start_index])
    opening_allowance = UNLIMITED_TURNOVER * (is_empty & (total == 0))
    return np.maximum(np.minimum(lifetime_allowance, annual_allowance), opening_allowance)


def compute_stateless_allowances(
    dates: pd.DatetimeIndex, execution: ExecutionSettings, unit: float
) -> np.ndarray:
    """Return the turnover allowed after each of `dates`, for an account without a known history.

    Each rebalance gets the budget that accrued since the previous one, in whole multiples of
    `unit` so that a useful order fits. The allowance of any other bar is 0.
    """
    is_rebalance = compute_rebalance_mask(dates, execution.rebalance)
    if execution.max_turnover is None:
        return np.where(is_rebalance, np.inf, 0.0)
    unit = min(unit, execution.max_turnover)
    unit_counts = np.floor(convert_to_years(dates[is_rebalance]) * execution.max_turnover / unit)
    allowances = np.zeros(len(dates))
    allowances[is_rebalance] = unit * np.diff(unit_counts, prepend=unit_counts[0])
    return allowances


def compute_stateless_limits(
    dates: pd.DatetimeIndex, execution: ExecutionSettings, unit: float
) -> OrderLimits:
    """Return the limits after the last of `dates`. See `compute_stateless_allowances`."""
    is_rebalance = compute_rebalance_mask(dates, execution.rebalance)[-1]
    allowance = compute_stateless_allowances(dates, execution, unit)[-1]
    return OrderLimits(bool(is_rebalance), float(allowance))
