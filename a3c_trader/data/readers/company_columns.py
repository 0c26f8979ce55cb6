"""What a price table says about its companies: names, market capitalisations and restrictions."""

import contextlib
from dataclasses import replace

import numpy as np
import pandas as pd

from a3c_trader.data.instruments import get_rates
from a3c_trader.data.readers.column_names import find_market_cap_header
from a3c_trader.data.readers.numbers import parse_numbers
from a3c_trader.data.readers.table import Table
from a3c_trader.utils import UserError

COMPANY_COLUMNS = ["market_cap", "restrictions"]  # optional columns of a universe's bars

# The bits of `restrictions`. Each depends on its own row alone.
SPAC = 1
PREFERRED = 2
ADMINISTRATIVE = 4
BEYOND_LIMIT = 8  # a price outside the daily limit, which liquidation trading does not have

SPAC_NAME_PATTERN = r"(?:스팩|SPAC)\s*(?:제?\d+호?)?$|기업인수목적"
LIMIT_TOLERANCE = 0.01  # a limit is rounded to a tick


def find_name_changes(names: pd.Series) -> pd.Series | None:
    """Return those of `names`, by date, that differ from the previous one, or None if empty."""
    if names.empty:
        return None
    names = names.dropna().sort_index(kind="stable").astype("str").str.strip()
    names = names[(names != "") & ~names.index.duplicated()]
    return names[names != names.shift()] if len(names) else None


def read_company_columns(
    table: Table, rows: pd.DataFrame, decimal: str | None
) -> dict[str, np.ndarray]:
    """Return the `COMPANY_COLUMNS` that `table` supplies, for its parsed `rows`."""
    header = find_market_cap_header(list(table.extra_fields))
    if header is None:
        return {}
    row_indices = table.fields.index.get_indexer(rows["line"])
    columns = {}
    # The prices are usable without this column, so text in it is no error.
    with contextlib.suppress(UserError):
        cap_table = replace(table, fields=table.extra_fields[[header]])
        market_caps = parse_numbers(cap_table, [header], decimal)[header].to_numpy()[row_indices]
        columns["market_cap"] = np.where(market_caps > 0, market_caps, np.nan)
    if "change" in rows:
        restrictions = classify_marcap_shares(table)[row_indices]
        columns["restrictions"] = restrictions | detect_limit_breaches(rows) * np.uint8(
            BEYOND_LIMIT
        )
    return columns


def classify_marcap_shares(table: Table) -> np.ndarray:
    """Return the restrictions that the code, name and section show on each row of `table`."""
    sections = table.extra_fields.get("Dept")
    rules = (
        (SPAC, table.fields.get("name"), SPAC_NAME_PATTERN),
        (SPAC, sections, "SPAC"),
        # A share has one section, so an investment alert hides an administrative issue.
        (ADMINISTRATIVE, sections, "관리종목|투자주의환기"),
        # The code of a common share ends in 0.
        (PREFERRED, table.fields.get("code"), r"^A?[0-9A-Z]{1,5}[1-9A-Z]$"),
    )
    restrictions = np.zeros(len(table.fields), np.uint8)
    for bit, labels, pattern in rules:
        if labels is not None:
            label_indices, unique_labels = pd.factorize(labels, use_na_sentinel=False)
            is_match = unique_labels.astype("str").str.strip().str.contains(pattern)
            restrictions[is_match[label_indices]] |= bit
    return restrictions


def detect_limit_breaches(rows: pd.DataFrame) -> np.ndarray:
    """Return a mask of marcap's `rows` that traded beyond the daily limit from their base price."""
    from a3c_trader.data.liquidity import KOREAN_DAILY_LIMITS  # which imports Numba

    limits = get_rates(None, KOREAN_DAILY_LIMITS, rows.index.to_numpy())
    base_prices = (rows["close"] - rows["change"]).to_numpy()
    max_changes = base_prices * (limits + LIMIT_TOLERANCE)
    is_breach = np.zeros(len(rows), bool)
    for _, column in rows.filter(["high", "low", "close"]).items():
        prices = column.to_numpy()
        is_breach |= (prices > 0) & (abs(prices - base_prices) > max_changes)
    return is_breach & (base_prices > 0)
