"""The codes that a portfolio may not buy, as known at each date's close."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from a3c_trader.data import rolling
from a3c_trader.data.adjustments import get_quoted_closes
from a3c_trader.data.bar_arrays import get_column_values
from a3c_trader.data.prices import PRICE_FILE_SUFFIXES
from a3c_trader.data.readers.code_lists import read_code_list
from a3c_trader.data.readers.company_columns import BEYOND_LIMIT
from a3c_trader.data.symbol_matching import format_code_list, normalize_code
from a3c_trader.data.universe import Universe, transpose_mask
from a3c_trader.settings.portfolio import PortfolioSettings
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")

# A code is excluded for this many bars from a close under --min_price. Without a wait, one that
# hovers at the threshold would be bought and sold every few bars.
MIN_PRICE_WINDOW_BARS = 20
LIQUIDATION_WINDOW_BARS = 15  # it lasts 7 sessions, and lasted 15 in earlier years


def compute_exclusion_mask(universe: Universe, settings: PortfolioSettings) -> np.ndarray:
    """Return a (dates, codes) mask of what `settings` exclude from the constituents."""
    is_excluded = np.zeros(universe.is_tradable.shape[::-1], bool)
    is_excluded[find_excluded_columns(universe, settings.exclude)] = True
    for column, prices in enumerate(universe.price_series):
        is_excluded_bar = detect_excluded_bars(prices.bars, settings)
        if is_excluded_bar.any():
            # A bar's state lasts until the next bar.
            date_indices = universe.get_date_indices(prices)
            date_counts = np.diff(date_indices, append=len(universe.calendar))
            is_excluded[column, date_indices[0] :] |= is_excluded_bar.repeat(date_counts)
    return transpose_mask(is_excluded)


def detect_excluded_bars(bars: pd.DataFrame, settings: PortfolioSettings) -> np.ndarray:
    """Return a mask of the `bars` that `min_price` or `standard_exclusions` rule out."""
    is_excluded = np.zeros(len(bars), bool)
    if settings.min_price:
        min_closes = rolling.compute_min(get_quoted_closes(bars), MIN_PRICE_WINDOW_BARS)
        is_excluded |= min_closes < settings.min_price
    if settings.standard_exclusions and "restrictions" in bars:
        # The rows from a file of another source have no value.
        restrictions = np.fmax(get_column_values(bars, "restrictions"), 0).astype(np.uint8)
        is_excluded |= restrictions & ~np.uint8(BEYOND_LIMIT) > 0
        is_breach = restrictions & BEYOND_LIMIT > 0
        is_breach[0] = False  # the day of a listing has a wider limit
        if is_breach.any():
            is_excluded |= rolling.compute_max(is_breach, LIQUIDATION_WINDOW_BARS) > 0
    return is_excluded


def find_excluded_columns(universe: Universe, entries: Sequence[str]) -> list[int]:
    """Return the columns of the codes in `entries` of --exclude, and in the files among them."""

    def is_known_code(code: str) -> bool:
        return normalize_code(code) in universe.code_indices

    codes = []
    for entry in entries:
        path = Path(entry)
        if path.is_file():
            codes += read_code_list(path, is_known_code)
        elif path.is_absolute() or path.suffix.lower() in PRICE_FILE_SUFFIXES:
            raise UserError(f"There is no file {entry}. Check --exclude.")
        else:
            codes += filter(None, map(str.strip, entry.split(",")))
    if unknown_codes := [code for code in codes if not is_known_code(code)]:
        log.warning(
            f"--exclude names codes that the universe lacks: {format_code_list(unknown_codes)}."
        )
    return [universe.code_indices[normalize_code(code)] for code in codes if is_known_code(code)]


def describe_exclusions(universe: Universe, settings: PortfolioSettings) -> str | None:
    """Return a sentence on the exclusions of `settings` that apply to `universe`, if any do."""
    parts = []
    if settings.exclude:
        parts.append("the codes of --exclude")
    if settings.min_price:
        parts.append(f"prices under {settings.min_price:,.10g}")
    if settings.standard_exclusions and any(
        "restrictions" in prices.bars for prices in universe.price_series
    ):
        parts.append(
            "SPACs, preferred shares, administrative issues and liquidation trading, where marcap "
            "shows them (--no_standard_exclusions allows these)"
        )
    return f"Not bought: {'; '.join(parts)}." if parts else None
