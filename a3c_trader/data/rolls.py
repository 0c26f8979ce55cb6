"""Detect contract rolls in a futures series, and back-adjust the prices for them."""

import logging
import re
from collections.abc import Callable

import numpy as np
import pandas as pd
from pandas.tseries import holiday

from a3c_trader.data import rolling
from a3c_trader.data.adjustments import rescale_prices
from a3c_trader.data.bar_table import BarTable
from a3c_trader.data.liquidity import MAX_CLIPPED_RETURN
from a3c_trader.data.outliers import PRICE_COLUMNS
from a3c_trader.data.ticks import MIN_GRID_SCORE, infer_tick_sizes
from a3c_trader.data.timestamps import DAY, DAYS_PER_YEAR, infer_bar_interval

log = logging.getLogger("a3c_trader")

# Matches the expiry in a contract name such as CLH3 or 202303.
CONTRACT_EXPIRY_PATTERN = re.compile(r"(?i)[FGHJKMNQUVXZ] ?\d{1,4}(?![\d!])|\d{4}")
CONTRACT_SYMBOL_PATTERN = re.compile(r"[A-Z0-9]{1,3}[FGHJKMNQUVXZ]\d{1,4}")
MAX_NEGATIVE_CLOSE_COUNT = 5  # WTI has had one. More indicate back-adjustment by difference.
ASSUMED_ROLLS_PER_YEAR = 12  # the most that listed futures need
# The annual cost of roll gaps that cannot be removed, as a fraction of the annual volatility.
ASSUMED_GAP_COST_FRACTION = 0.5
VOLATILITY_WINDOW_BARS = 250
# The US holidays that can occur in the last days of an energy contract.
US_HOLIDAYS = [
    holiday.USMartinLutherKingJr,
    holiday.USPresidentsDay,
    holiday.GoodFriday,
    holiday.USMemorialDay,
    holiday.Holiday(
        "Juneteenth", month=6, day=19, start_date="2022-01-01", observance=holiday.nearest_workday
    ),
    holiday.USThanksgivingDay,
    holiday.Holiday("Christmas", month=12, day=25, observance=holiday.nearest_workday),
]

type ExpiryRule = Callable[[np.ndarray], np.ndarray]  # maps months to their last trading days


def make_quarterly_expiry_rule(weekday: str, occurrence: int) -> ExpiryRule:
    """Return a rule for expiry on the given `occurrence` of `weekday` in a quarter's last month.

    Holidays are ignored: they make the expiry earlier, which does not change the next bar.
    """

    def compute_expiries(months: np.ndarray) -> np.ndarray:
        month_starts = months[months.astype(int) % 3 == 2].astype("datetime64[D]")
        return np.busday_offset(month_starts, occurrence - 1, "forward", weekmask=weekday)

    return compute_expiries


def compute_crude_oil_expiries(months: np.ndarray) -> np.ndarray:
    """Return the date 3 business days before the 25th of each of `months`.

    If the 25th is not a business day, count from the preceding business day.
    """
    reference_dates = months + np.timedelta64(24, "D")
    margin = np.timedelta64(31, "D")
    calendar = holiday.AbstractHolidayCalendar(rules=US_HOLIDAYS)
    holidays = calendar.holidays(reference_dates[0] - margin, reference_dates[-1] + margin)
    return np.busday_offset(
        reference_dates, -3, "backward", holidays=holidays.to_numpy("datetime64[D]")
    )


EXPIRY_RULES: dict[str, ExpiryRule] = {
    **dict.fromkeys(
        ("ES", "MES", "NQ", "MNQ", "YM", "MYM", "RTY", "M2K"), make_quarterly_expiry_rule("Fri", 3)
    ),
    "KOSPI200": make_quarterly_expiry_rule("Thu", 2),
    "CL": compute_crude_oil_expiries,
}


def has_futures_contracts(bars: BarTable) -> bool:
    """Return whether the `contract` column of `bars` has several futures symbols and no others.

    The symbol format is checked because a stock's ticker can also change.
    """
    symbols = pd.Series(bars["contract"]).dropna().unique() if "contract" in bars else ()
    return len(symbols) > 1 and all(CONTRACT_SYMBOL_PATTERN.fullmatch(symbol) for symbol in symbols)


def adjust_for_rolls(
    bars: BarTable, row_range: range, code: str, is_adjusted: bool, source: str
) -> None:
    """Set `roll` on each new contract's first bar, and back-adjust `bars` unless `is_adjusted`.

    The last contract in `row_range` keeps its prices. If the rolls cannot be found, their cost is
    spread over all bars instead.
    """
    is_adjusted = is_adjusted or int((bars["close"] < 0).sum()) > MAX_NEGATIVE_CLOSE_COUNT
    roll_indices, detection_method = find_rolls(bars, code)
    bars["roll"] = np.isin(np.arange(len(bars)), roll_indices)
    roll_indices = roll_indices[roll_indices < row_range.stop]
    if not detection_method:
        add_assumed_roll_costs(bars, is_adjusted, source)
    elif is_adjusted:
        log.info(f"{source}: its prices are treated as already adjusted for rolls.")
    elif roll_indices.size:
        back_adjust_contracts(bars, roll_indices)
        log.info(
            f"{source}: removed the jump at each roll ({len(roll_indices):,}), "
            f"by {detection_method}."
        )


def add_assumed_roll_costs(bars: BarTable, is_adjusted: bool, source: str) -> None:
    """Add the daily rates `assumed_rolls` and, if `bars` contains roll gaps, `assumed_carry`.

    Closes on a tick grid are quotes of real contracts, so they contain gaps unless `is_adjusted`.
    """
    bars["assumed_rolls"] = np.full(len(bars), ASSUMED_ROLLS_PER_YEAR / DAYS_PER_YEAR)
    message = f"{source}: its rolls are not known, so a position pays for one each month"
    closes = bars["close"]
    # The last contract of a back-adjusted series is on the grid too, so most closes must be.
    has_ticks = infer_tick_sizes(closes) > 0
    has_gaps = 2 * np.cumsum(has_ticks) > np.maximum(np.arange(len(bars)) - MIN_GRID_SCORE, 0)
    if is_adjusted:
        log.info(f"{message}. Its prices are treated as already adjusted for rolls.")
    elif not has_gaps.any():
        log.warning(f"{message}. Its prices are not quotes, so they count as back-adjusted.")
    else:
        returns = np.diff(closes, prepend=closes[0]) / np.fmax(abs(closes), 1e-12)
        elapsed_days = np.diff(bars.index, prepend=bars.index[:1]) / DAY.to_timedelta64()
        variances, mean_days = (
            rolling.compute_mean(values, VOLATILITY_WINDOW_BARS)
            for values in (np.minimum(returns**2, MAX_CLIPPED_RETURN**2), elapsed_days)
        )
        daily_variances = np.fmax(variances, 0) / np.fmax(mean_days, 1e-12)
        gap_costs = ASSUMED_GAP_COST_FRACTION * np.sqrt(daily_variances / DAYS_PER_YEAR)
        bars["assumed_carry"] = gap_costs * has_gaps
        log.warning(
            f"{message}, and half of its annual volatility a year for the jumps between contracts. "
            "Add a contract column, or give back-adjusted prices with --adjusted."
        )


def find_rolls(bars: BarTable, code: str) -> tuple[np.ndarray, str | None]:
    """Return the indices of the `bars` that start a contract, and the detection method or None."""
    if "contract" in bars:
        contract_indices, symbols = pd.factorize(pd.Series(bars["contract"]).ffill().bfill())
        if len(symbols) > 1 or any(map(CONTRACT_EXPIRY_PATTERN.search, symbols)):
            return np.flatnonzero(np.diff(contract_indices)) + 1, "its contract column"
    root_symbol = re.split(r"[=_ .-]", code.upper())[0]
    bar_interval = infer_bar_interval(bars.index)
    if root_symbol not in EXPIRY_RULES or bar_interval > 4 * DAY:  # a weekly bar contains its roll
        return np.array([], int), None
    first_month, last_month = bars.index[[0, -1]].to_numpy("datetime64[M]")
    one_month = np.timedelta64(1, "M")
    months = np.arange(first_month, last_month + one_month, one_month)
    expiry_dates = pd.DatetimeIndex(EXPIRY_RULES[root_symbol](months))
    roll_indices = bars.index.searchsorted(expiry_dates + DAY)
    if bar_interval < DAY / 2:
        # The roll time depends on the vendor and the time zone, so use the day's largest gap.
        gaps = np.nan_to_num(abs(bars["open"] - rolling.shift_values(bars["close"])))
        for expiry_index, start_index in enumerate(bars.index.searchsorted(expiry_dates)):
            end_index = roll_indices[expiry_index]
            if end_index < len(bars):
                roll_indices[expiry_index] -= gaps[start_index : end_index + 1][::-1].argmax()
    is_in_range = (roll_indices > 0) & (roll_indices < len(bars))
    return np.unique(roll_indices[is_in_range]), f"the expiry calendar of {root_symbol}"


def back_adjust_contracts(bars: BarTable, roll_indices: np.ndarray) -> None:
    """Adjust `bars` in place so that the close before each of `roll_indices` equals its open.

    The adjustment is by ratio if both prices are positive, and otherwise by difference.
    """
    old_closes = bars["close"][roll_indices - 1]
    new_opens = bars["open"][roll_indices]
    is_positive = (old_closes > 0) & (new_opens > 0)
    ratios = np.divide(new_opens, old_closes, out=np.ones(len(roll_indices)), where=is_positive)
    scales = np.append(np.cumprod(ratios[::-1])[::-1], 1.0)
    differences = np.where(is_positive, 0.0, new_opens - old_closes) * scales[1:]
    offsets = np.append(np.cumsum(differences[::-1])[::-1], 0.0)
    bar_counts = np.diff(roll_indices, prepend=0, append=len(bars))
    rescale_prices(bars, np.repeat(scales, bar_counts))
    for column in PRICE_COLUMNS:
        bars[column] = bars[column] + np.repeat(offsets, bar_counts)
