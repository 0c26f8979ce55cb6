"""Classify the changes of an exchange's base price, and adjust bars for the corporate actions.

The base price, close - change, is the previous close adjusted for any action. After a long halt it
is the price of an auction instead, and its change is a real return. The listed share count tells
them apart. No classification reads a later bar.
"""

from collections.abc import Container, Sequence
from typing import Literal, NamedTuple

import numpy as np

from a3c_trader.data.adjustments import apply_splits, find_common_split_ratio, rescale_prices
from a3c_trader.data.bar_table import BarTable
from a3c_trader.data.rolling import shift_values

MIN_LONG_HALT_BARS = 5
MIN_LONG_GAP = np.timedelta64(14, "D")  # between rows; no holiday is this long
# An auction's price is at most twice its reference price, so a larger rise is a reverse split.
MAX_AUCTION_RISE = 2.02
MIN_UNCOUNTED_SPLIT_RATIO = 4.0  # a split that the share count does not show yet
SAME_RATIO_LOG_TOLERANCE = 0.015  # base prices are rounded to a tick
EXACT_RATIO_LOG_TOLERANCE = 0.002
MAX_REDUCTION_RATIO = 0.95  # a smaller fall of the share count cancels treasury shares
# An issue is listed when the share count rises by this fraction of it, less the rounding error.
MIN_LISTED_FRACTION = 0.9
ISSUE_ROUNDING_ERROR = 0.003
MAX_UNLISTED_BARS = 90  # an issue of another share class never changes the code's own count

type AdjustmentKind = Literal["issue", "split", "reduction", "spin-off", "real move"]


class BasePriceChange(NamedTuple):
    """A classified change of the base price. `share_ratio` is new shares per old share."""

    row_index: int
    kind: AdjustmentKind
    share_ratio: float
    price_ratio: float  # the previous close over the base price


def has_base_prices(rows: Container[str]) -> bool:
    """Return whether the column names in `rows` are those of marcap, an exchange's records."""
    return "change" in rows


def apply_base_prices(bars: BarTable) -> dict[str, np.ndarray]:
    """Back-adjust `bars` in place, and return its corporate action columns, if any."""
    count_ratios = compute_count_ratios(bars)
    changes = classify_base_price_changes(bars, count_ratios)
    if not changes:
        return {}
    previous_closes = shift_values(bars["close"], fill_value=0)
    share_ratios = np.ones(len(bars))
    cash_yields = np.zeros(len(bars))
    for change in changes:
        share_ratios[change.row_index] = change.share_ratio
        if change.kind == "spin-off":
            cash_yields[change.row_index] = 1 - change.share_ratio / change.price_ratio
    apply_splits(bars, {change.row_index: change.share_ratio for change in changes})
    if cash_yields.any():
        rescale_prices(bars, np.cumprod(1 - shift_values(cash_yields, -1, 0)[::-1])[::-1])
    return {
        "split": share_ratios,
        "dividend": cash_yields * previous_closes,
        "unlisted": compute_unlisted_mask(count_ratios, changes),
    }


def compute_count_ratios(bars: BarTable) -> np.ndarray:
    """Return each bar's listed share count over the previous bar's, or NaN if unknown."""
    if "shares" not in bars:
        return np.full(len(bars), np.nan)
    counts = bars["shares"]
    counts = np.where(counts > 0, counts, np.nan)
    return counts / shift_values(counts)


def classify_base_price_changes(bars: BarTable, count_ratios: np.ndarray) -> list[BasePriceChange]:
    """Return a classified change for each of `bars` whose base price is not the previous close."""
    closes = bars["close"]
    base_prices = closes - bars["change"]
    price_ratios = shift_values(closes) / np.where(base_prices > 0, base_prices, np.nan)
    is_changed = abs(price_ratios - 1) > 1e-9
    if not is_changed.any():
        return []
    count_ratios = np.where(np.isnan(count_ratios), 1.0, count_ratios)
    is_halted = bars["halted"]
    opens = bars["open"]
    dates = bars.index.values
    last_trade_indices = np.maximum.accumulate(np.arange(len(bars)) * ~is_halted)
    changes = []
    for row_index in np.flatnonzero(is_changed).tolist():
        price_ratio = float(price_ratios[row_index])
        halt_rows = slice(last_trade_indices[row_index - 1] + 1, row_index)
        halt_length = row_index - halt_rows.start
        opens_at_base = opens[row_index] == base_prices[row_index]
        is_auction = not is_halted[row_index] and (
            halt_length >= MIN_LONG_HALT_BARS
            or (halt_length > 1 and opens_at_base)
            or dates[row_index] - dates[row_index - 1] >= MIN_LONG_GAP
        )
        count_ratio = float(count_ratios[row_index])
        if not (is_structural(count_ratio) or is_changed[halt_rows].any()):
            # The count may have changed during the halt, before the price.
            count_ratio = next(filter(is_structural, count_ratios[halt_rows]), count_ratio)
        if halt_length and is_structural(count_ratio) and not is_halted[row_index]:
            is_auction = True
        kind, share_ratio = (
            classify_resumption(price_ratio, count_ratio, opens_at_base)
            if is_auction
            else classify_computed_base(price_ratio, count_ratio)
        )
        changes.append(BasePriceChange(row_index, kind, share_ratio, price_ratio))
    return changes


def is_structural(count_ratio: float) -> bool:
    """Return whether `count_ratio` changes every holding, unlike an issue to a third party."""
    is_split = count_ratio > 1.9 and find_common_split_ratio(count_ratio, EXACT_RATIO_LOG_TOLERANCE)
    return bool(count_ratio < MAX_REDUCTION_RATIO or is_split)


def is_same_ratio(ratio: float, other_ratio: float) -> bool:
    return bool(abs(np.log(ratio / other_ratio)) < SAME_RATIO_LOG_TOLERANCE)


def classify_computed_base(price_ratio: float, count_ratio: float) -> tuple[AdjustmentKind, float]:
    """Return the kind and share ratio of a base price that the exchange derived by formula."""
    if count_ratio < MAX_REDUCTION_RATIO and is_spin_off(price_ratio, count_ratio):
        return "spin-off", count_ratio
    is_issue = price_ratio > 1 and not covers_issue(count_ratio, price_ratio)
    return "issue" if is_issue else "split", price_ratio


def classify_resumption(
    price_ratio: float, count_ratio: float, opens_at_base: bool
) -> tuple[AdjustmentKind, float]:
    """Return the kind and share ratio of the base price on the first bar after a halt."""
    if count_ratio != 1 and is_same_ratio(price_ratio, count_ratio):
        exact_ratio = find_common_split_ratio(price_ratio, SAME_RATIO_LOG_TOLERANCE / 2)
        return "split", exact_ratio or count_ratio
    if count_ratio < MAX_REDUCTION_RATIO and is_spin_off(price_ratio, count_ratio):
        return "spin-off", count_ratio
    is_counted = is_structural(count_ratio) and (count_ratio < 1 or price_ratio > count_ratio**0.5)
    share_ratio = count_ratio if is_counted else 1.0
    if share_ratio / price_ratio > MAX_AUCTION_RISE:
        return "reduction", price_ratio  # new shares issued on the same day hide its ratio
    if is_counted:
        exact_ratio = find_common_split_ratio(count_ratio, EXACT_RATIO_LOG_TOLERANCE)
        return "reduction" if count_ratio < 1 else "split", exact_ratio or count_ratio
    exact_ratio = find_common_split_ratio(price_ratio, SAME_RATIO_LOG_TOLERANCE)
    if exact_ratio and exact_ratio >= MIN_UNCOUNTED_SPLIT_RATIO and not opens_at_base:
        return "split", exact_ratio
    return "real move", 1.0


def is_spin_off(price_ratio: float, count_ratio: float) -> bool:
    """Return whether the shares that `count_ratio` removes have moved to a new company.

    The price of the remaining ones then stays or falls, whereas a capital reduction raises it.
    """
    is_one_for_n = abs(1 / count_ratio - round(1 / count_ratio)) < EXACT_RATIO_LOG_TOLERANCE
    if is_one_for_n and price_ratio <= MAX_AUCTION_RISE * count_ratio:
        return False
    return price_ratio > count_ratio**0.5


def covers_issue(count_ratio: float, share_ratio: float) -> bool:
    """Return whether `count_ratio` is enough to list an issue of `share_ratio`."""
    min_growth = MIN_LISTED_FRACTION * (share_ratio - 1) - ISSUE_ROUNDING_ERROR
    return count_ratio - 1 > max(min_growth, 0)


def compute_unlisted_mask(
    count_ratios: np.ndarray, changes: Sequence[BasePriceChange]
) -> np.ndarray:
    """Return a mask of the bars from each issue in `changes` to the last one before its listing.

    Each rise in `count_ratios` lists one issue: the oldest that it covers.
    """
    is_unlisted = np.zeros(len(count_ratios), bool)
    rise_indices = np.flatnonzero(count_ratios > 1).tolist()
    for change in changes:
        if change.kind != "issue" or np.isnan(count_ratios[change.row_index]):
            continue
        stop_index = change.row_index + MAX_UNLISTED_BARS
        for index in rise_indices:
            is_pending = change.row_index < index < stop_index
            if is_pending and covers_issue(count_ratios[index], change.share_ratio):
                stop_index = index
                rise_indices.remove(index)
                break
        is_unlisted[change.row_index : stop_index] = True
    return is_unlisted
