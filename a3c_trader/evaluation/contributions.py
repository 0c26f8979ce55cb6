"""The parts of the return of an account that may sell short."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from a3c_trader.evaluation.metrics import divide_or_zero
from a3c_trader.evaluation.types import Contributions

# The diagnostic column of each field of `Contributions`, with its total in an account's record.
CONTRIBUTION_FIELDS = {
    "long": "long_profit",
    "short": "short_profit",
    "funding": "funding_profit",
    "borrowing": "borrowing_profit",
    "costs": "trading_profit",
}
SIDE_TOTALS = ("net", *CONTRIBUTION_FIELDS.values())
LONG_SHORT_COLUMNS = ("market", "net_exposure", *(f"{name}_return" for name in CONTRIBUTION_FIELDS))


def compute_long_short_columns(
    totals: np.ndarray | pd.DataFrame, previous_equity: np.ndarray, market_equity: np.ndarray
) -> Mapping[str, np.ndarray]:
    """Return `LONG_SHORT_COLUMNS`, and cash as the `benchmark`, from an account's `totals` by bar.

    `totals` has `equity` and `SIDE_TOTALS`. `market_equity` is that of the long benchmark.
    """
    return {
        "benchmark": np.full(len(market_equity), market_equity[0]),
        "market": market_equity,
        "net_exposure": divide_or_zero(totals["net"], abs(totals["equity"])),
    } | {
        f"{name}_return": divide_or_zero(totals[field], abs(previous_equity))
        for name, field in CONTRIBUTION_FIELDS.items()
    }


def compute_contributions(ledger: pd.DataFrame, bars_per_year: float) -> Contributions:
    """Return the annualised means of the `LONG_SHORT_COLUMNS` of `ledger`, after its first row."""
    return Contributions(
        **{
            name: float(ledger[f"{name}_return"].iloc[1:].mean() * bars_per_year)
            for name in CONTRIBUTION_FIELDS
        }
    )


def describe_contributions(contributions: Contributions | None) -> list[str]:
    """Return a line that lists `contributions`, if there are any."""
    if not contributions:
        return []
    parts = [f"{name} {getattr(contributions, name):+z.1%}" for name in CONTRIBUTION_FIELDS]
    return [f"It is judged against cash. Its mean return a year, by source: {', '.join(parts)}."]
