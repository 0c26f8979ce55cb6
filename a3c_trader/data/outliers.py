"""Detect price outliers: single prices or whole bars that are inconsistent with adjacent bars."""

import logging
from functools import reduce

import numpy as np
import pandas as pd

from a3c_trader.data.bar_table import BarTable
from a3c_trader.data.rolling import shift_values
from a3c_trader.data.symbols import can_split, is_cryptocurrency, is_currency
from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.data.volume import MIN_VOLUME_SPIKE_RATIO, compute_relative_volume
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")

PRICE_COLUMNS = ["open", "high", "low", "close"]
# An outlier differs from the adjacent prices by more than one of these ratios, in either direction.
MAX_PRICE_RATIO = 1.8
MAX_KOREAN_PRICE_RATIO = 1.31  # the 30% daily limit, plus a rounding tolerance
MAX_HIGH_LOW_RATIO = 3.0
MAX_CURRENCY_HIGH_LOW_RATIO = 1.5
MAX_ADJUSTMENT_RATIO = 1.2
MAX_PLAUSIBLE_RATIO = 8.0  # a decimal point error (10x), less one day's price change
# It also differs by more than this multiple of the median absolute price change. Near zero a ratio
# is uninformative, so the multiple is the only criterion there.
MAX_CHANGE_MULTIPLE = 8
MAX_CHANGE_MULTIPLE_NEAR_ZERO = 60
OUTLIER_WINDOW_BARS = 41
MAX_MESSAGE_ITEM_COUNT = 20
MAX_CONSECUTIVE_SESSION_INTERVAL = np.timedelta64(6, "D")  # the Chuseok holiday plus a weekend

type PriceColumns = dict[str, np.ndarray]


def format_bar_location(bars: BarTable, row_index: int) -> str:
    """Return the date of the bar at `row_index`, with its line number in the file if known."""
    line_suffix = f" (line {bars['line'][row_index]})" if "line" in bars else ""
    return format_timestamp(bars.index[row_index]) + line_suffix


def format_truncated_list(items: list[str], separator: str) -> str:
    """Join the first `MAX_MESSAGE_ITEM_COUNT` of `items` with `separator`, and count the rest."""
    omitted_count = len(items) - MAX_MESSAGE_ITEM_COUNT
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return separator.join(items[:MAX_MESSAGE_ITEM_COUNT]) + suffix


def compute_daily_limit_mask(bars: BarTable, market_type: str) -> np.ndarray:
    """Return a mask of the `bars` whose change from the previous bar has Korea's daily limit."""
    if market_type != "krx":
        return np.zeros(len(bars), bool)
    return np.append(False, np.diff(bars.index.values) <= MAX_CONSECUTIVE_SESSION_INTERVAL)


def compute_symmetric_ratio(values: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return max(r, 1 / r) for r = `values` / `references`, or infinity where r <= 0."""
    with np.errstate(all="ignore"):
        ratios = values / references
        return np.where(ratios <= 0, np.inf, np.maximum(ratios, 1 / ratios))


def clip_to_bounds(values: np.ndarray, *bounds: np.ndarray) -> np.ndarray:
    """Clip `values` to the elementwise minimum and maximum of `bounds`, ignoring NaN bounds."""
    return np.minimum(np.maximum(values, reduce(np.fmin, bounds)), reduce(np.fmax, bounds))


def format_currency_unit_hint(ratio: float) -> str:
    """Return a message suffix about mixed currency units if `ratio` is near 100 or 1/100."""
    is_near_100 = 90 < ratio < 110 or 90 < 1 / ratio < 110
    return ", as when pence and pounds are mixed" if is_near_100 else ""


def validate_prices(
    bars: BarTable,
    row_range: range,
    code: str,
    market_type: str,
    is_adjusted: bool,
    source: str,
    is_universe: bool,
) -> PriceColumns:
    """Return the prices of `bars` with outliers replaced. Raise UserError for one in `row_range`.

    Outliers in the warm-up rows before `row_range`, or anywhere if `is_universe`, are logged as a
    warning.
    """
    raw_prices = {column: bars[column] for column in PRICE_COLUMNS}
    prices = raw_prices | repair_opens_and_closes(bars, raw_prices, code, market_type, is_adjusted)
    prices |= repair_highs_and_lows(bars, prices, code, market_type, is_adjusted)
    outlier_indices = {
        column: np.flatnonzero(prices[column] != raw_prices[column]) for column in PRICE_COLUMNS
    }
    if not any(map(len, outlier_indices.values())):
        return prices
    replacement_table = pd.DataFrame(
        {
            column: pd.Series(prices[column][row_indices], row_indices)
            for column, row_indices in outlier_indices.items()
        }
    ).sort_index()
    replacement_table = replacement_table[replacement_table.index < row_range.stop]
    errors: list[str] = []
    repairs: list[str] = []
    # Real currency files contain such highs and lows, and have no volume that could confirm them.
    is_high_low_repair_allowed = np.isnan(bars["traded"]).all()
    for row_index, *row_prices in replacement_table.itertuples():
        replacements = {
            column: price
            for column, price in zip(PRICE_COLUMNS, row_prices, strict=True)
            if not np.isnan(price)
        }
        column = next(name for name in ("close", "open", "high", "low") if name in replacements)
        raw_price = raw_prices[column][row_index]
        replacement = replacements[column]
        is_whole_bar = {"open", "close"} <= set(replacements)
        unit_hint = format_currency_unit_hint(raw_price / replacement) if is_whole_bar else ""
        description = (
            f"a bad {'bar' if is_whole_bar else column} on {format_bar_location(bars, row_index)}: "
            f"{raw_price:,.8g} among prices near {replacement:,.8g}{unit_hint}"
        )
        is_repaired = (
            is_universe
            or row_index < row_range.start
            or (is_high_low_repair_allowed and column in ("high", "low"))
        )
        (repairs if is_repaired else errors).append(description)
    raise_outlier_errors(errors, source)
    if repairs:
        log.warning(
            f"{source}: the nearest valid price replaces {format_truncated_list(repairs, '; ')}."
        )
    return replace_with_earlier_prices(raw_prices, prices) if is_universe else prices


def replace_with_earlier_prices(raw_prices: PriceColumns, repaired: PriceColumns) -> PriceColumns:
    """Return `raw_prices` with each value that `repaired` changes replaced by the preceding price.

    The values in `repaired` may be the next open, which the bar must not reveal.
    """
    is_outlier = {column: repaired[column] != raw_prices[column] for column in PRICE_COLUMNS}
    sequence = pd.Series(np.column_stack([raw_prices["open"], raw_prices["close"]]).ravel())
    sequence = sequence.mask(np.column_stack([is_outlier["open"], is_outlier["close"]]).ravel())
    opens, closes = sequence.ffill().bfill().to_numpy().reshape(-1, 2).T
    is_whole_bar = is_outlier["open"] & is_outlier["close"]
    extremes = {
        column: np.where(is_outlier[column] | is_whole_bar, closes, raw_prices[column])
        for column in ("high", "low")
    }
    return {"open": opens, **extremes, "close": closes}


def raise_outlier_errors(errors: list[str], source: str) -> None:
    """Raise one UserError that lists the `errors` in `source`, if there are any."""
    if errors:
        raise UserError(
            f"{source} has {format_truncated_list(errors, '; ')}. "
            "Correct or delete the row, or choose dates that exclude it."
        )


def repair_opens_and_closes(
    bars: BarTable, prices: PriceColumns, code: str, market_type: str, is_adjusted: bool
) -> PriceColumns:
    """Return the opens and closes of `prices` with outliers replaced.

    An outlier is far from both the previous close and the next open.
    """
    has_daily_limit = compute_daily_limit_mask(bars, market_type)
    base_max_ratios = np.where(has_daily_limit, MAX_KOREAN_PRICE_RATIO, MAX_PRICE_RATIO)
    if is_adjusted:
        base_max_ratios[:] = MAX_PLAUSIBLE_RATIO
    repaired_prices = {}
    for column, other_column in (("open", "close"), ("close", "open")):
        values = prices[column]
        previous_prices, next_prices = get_adjacent_prices(prices)
        # The first and last bars are compared with their other price, since a gap may be a split.
        previous_prices[0] = prices[other_column][0]
        if can_split(code, market_type):
            next_prices[-1] = prices[other_column][-1]
        is_in_bar_range = values == clip_to_bounds(values, prices["low"], prices["high"])
        max_ratios = base_max_ratios.copy()
        # Those two bars have a single reference price, so their threshold is higher.
        max_ratios[[index for index in (0, -1) if is_in_bar_range[index]]] = MAX_PLAUSIBLE_RATIO
        references = clip_to_bounds(values, previous_prices, next_prices)
        max_spike_ratios = np.where(is_in_bar_range, MAX_PLAUSIBLE_RATIO, 0)
        is_outlier = detect_outliers(bars, prices, column, references, max_ratios, max_spike_ratios)
        repaired_prices[column] = np.where(is_outlier, references, values)

    # A next open that copies the close is not an independent reference, so use adjacent closes.
    closes, previous_closes, next_closes = (
        shift_values(prices["close"], lag) for lag in (0, 1, -1)
    )
    is_copied = closes == get_adjacent_prices(prices)[1]
    references = np.where(is_copied, clip_to_bounds(closes, previous_closes, next_closes), closes)
    references[0] = closes[0]
    is_outlier = detect_outliers(bars, prices, "close", references, MAX_PLAUSIBLE_RATIO, 0)
    is_outlier &= repaired_prices["close"] == closes
    return repaired_prices | {"close": np.where(is_outlier, references, repaired_prices["close"])}


def repair_highs_and_lows(
    bars: BarTable, prices: PriceColumns, code: str, market_type: str, is_adjusted: bool
) -> PriceColumns:
    """Return the highs and lows of `prices` with outliers replaced.

    An outlier is far from the bar's open and close, the previous close and the next open.
    """
    max_ratio = MAX_CURRENCY_HIGH_LOW_RATIO if is_currency(code) else MAX_HIGH_LOW_RATIO
    if is_adjusted or is_cryptocurrency(code, market_type):
        max_ratio = MAX_PLAUSIBLE_RATIO
    bounds = (*get_adjacent_prices(prices), prices["open"], prices["close"])
    # Forced liquidations have briefly moved cryptocurrency prices to nearly zero.
    max_spike_ratios = {
        "high": MAX_PLAUSIBLE_RATIO,
        "low": np.inf if is_cryptocurrency(code, market_type) else MAX_PLAUSIBLE_RATIO,
    }
    repaired_prices = {}
    for column, max_spike_ratio in max_spike_ratios.items():
        references = clip_to_bounds(prices[column], *bounds)
        is_outlier = detect_outliers(bars, prices, column, references, max_ratio, max_spike_ratio)
        repaired_prices[column] = np.where(is_outlier, references, prices[column])
    return repaired_prices


def get_adjacent_prices(prices: PriceColumns) -> tuple[np.ndarray, np.ndarray]:
    """Return the previous close and the next open for each bar of `prices`."""
    return shift_values(prices["close"]), shift_values(prices["open"], -1)


def detect_outliers(
    bars: BarTable,
    prices: PriceColumns,
    column: str,
    references: np.ndarray,
    max_ratio: np.ndarray | float,
    max_spike_ratio: np.ndarray | float,
) -> np.ndarray:
    """Return a mask of where `prices[column]` differs from `references` by over `max_ratio` times.

    On a bar with a volume spike, a ratio below `max_spike_ratio` is accepted.
    """
    values = prices[column]
    ratios = compute_symmetric_ratio(values, references)
    is_outlier = ratios > max_ratio
    if is_outlier.any():
        closes = pd.Series(prices["close"])
        changes = closes.diff().abs()
        changes = changes.mask(is_outlier | np.roll(is_outlier, 1) | (changes == 0))
        median_changes = changes.rolling(OUTLIER_WINDOW_BARS, min_periods=1).median().fillna(0.0)
        is_near_zero = (closes.rolling(OUTLIER_WINDOW_BARS, min_periods=1).min() <= 0).to_numpy()
        max_multiples = np.where(is_near_zero, MAX_CHANGE_MULTIPLE_NEAR_ZERO, MAX_CHANGE_MULTIPLE)
        is_outlier &= abs(values - references) > max_multiples * median_changes.to_numpy()
        relative_volumes = compute_relative_volume(bars["traded"])
        has_volume_spike = relative_volumes >= MIN_VOLUME_SPIKE_RATIO
        is_outlier &= ~(has_volume_spike & ((ratios < max_spike_ratio) | is_near_zero))
    return is_outlier


def detect_adjustment_outliers(factors: pd.Series) -> np.ndarray:
    """Return a mask of the adjustment `factors` that revert on the next bar.

    The step from a split or a dividend is permanent.
    """
    values, previous_values, next_values = (factors.shift(lag).to_numpy() for lag in (0, 1, -1))
    ratios = compute_symmetric_ratio(values, clip_to_bounds(values, previous_values, next_values))
    is_reverted = compute_symmetric_ratio(previous_values, next_values) < MAX_ADJUSTMENT_RATIO
    return (ratios > MAX_ADJUSTMENT_RATIO) & is_reverted


def report_adjusted_close_outliers(
    bars: BarTable, row_indices: np.ndarray, source: str, is_universe: bool
) -> None:
    """Raise a UserError for any adjusted closes at `row_indices`, or warn if `is_universe`."""
    errors = [
        f"a bad adjusted close on {format_bar_location(bars, row_index)}: "
        f"{bars['adj_close'][row_index]:,.8g} "
        f"with a close of {bars['close'][row_index]:,.8g}"
        for row_index in row_indices
    ]
    if not is_universe:
        raise_outlier_errors(errors, source)
    elif errors:
        log.warning(f"{source}: ignored {format_truncated_list(errors, '; ')}.")
