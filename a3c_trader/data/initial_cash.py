"""Choose an account's initial cash when --balance is not given."""

import numpy as np
import pandas as pd

from a3c_trader.data.adjustments import get_quoted_closes
from a3c_trader.data.instruments import Instrument
from a3c_trader.data.liquidity import compute_median_volume
from a3c_trader.data.symbols import is_priced_in_krw

DEFAULT_CASH_KRW = 1e8
DEFAULT_CASH_NON_KRW = 1e5
# With this many lots, rounding an order to whole lots has a negligible effect.
MIN_TOTAL_LOTS = 100
MIN_LOTS_PER_POSITION = 20
MAX_DEPTH_FRACTION = 0.01  # of a bar's median traded value, per position


def estimate_lot_value_and_depth(
    bars: pd.DataFrame, instrument: Instrument, is_unadjusted: bool = False
) -> tuple[float, float]:
    """Return the value of one lot and the median traded value per bar, at the last of `bars`.

    The second value, the depth, is NaN if `instrument` has no market impact. If `is_unadjusted`,
    the lot is valued at quoted prices.
    """
    lot_values = abs(bars["close"].to_numpy()) * instrument.lot_multiplier
    depth = compute_median_volume(bars.iloc[-1000:])[-1] / instrument.lot * lot_values[-1]
    if is_unadjusted:
        lot_values = abs(get_quoted_closes(bars)) * instrument.lot_multiplier
    lot_value = max(lot_values[-1], float(np.median(lot_values)) / 10)
    return lot_value, depth if instrument.impact else np.nan


def scale_initial_cash(
    lot_value: float, depth: float, default_cash: float, position_count: int = 1
) -> float:
    """Return `default_cash` scaled by a power of 10 for `position_count` positions.

    It is raised to cover the minimum lot count at `lot_value`, then lowered toward
    `MAX_DEPTH_FRACTION` of `depth` per position while it still covers that count.
    """
    min_cash = lot_value * max(MIN_TOTAL_LOTS, MIN_LOTS_PER_POSITION * position_count)
    cash = default_cash
    while cash < min(min_cash, DEFAULT_CASH_KRW):
        cash *= 10
    while cash > MAX_DEPTH_FRACTION * depth * position_count and cash / 10 >= min_cash:
        cash /= 10
    return cash


def get_default_cash(code: str, market_type: str) -> float:
    """Return the default initial cash in the quote currency of `code`."""
    return DEFAULT_CASH_KRW if is_priced_in_krw(code, market_type) else DEFAULT_CASH_NON_KRW
