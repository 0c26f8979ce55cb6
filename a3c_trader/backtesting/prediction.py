"""The orders for the next open, as single codes and portfolios both report them."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from a3c_trader.serialization import JsonObject

log = logging.getLogger("a3c_trader")

STOP_COLUMNS = "code position stop_loss take_profit"


@dataclass(frozen=True, eq=False)
class NextOrders(ABC):
    """What a model would do at the next open.

    Attributes:
        date: The bar after whose close the orders were made.
        stale: Whether newer bars should exist by now.
        late: Whether the next open has passed.
        orders: The rows of orders.csv: sales first, and then purchases by descending priority.
    """

    date: str
    stale: bool
    late: bool
    orders: pd.DataFrame

    @property
    @abstractmethod
    def summary(self) -> JsonObject:
        """The value of `prediction` in summary.json."""

    @property
    @abstractmethod
    def requested_quantities(self) -> Mapping[str, float]:
        """The signed quantities by code before they were clipped, by descending priority."""

    @property
    def stop_table(self) -> pd.DataFrame:
        """The rows of stops.csv. A single code has its stop prices in `summary` instead."""
        return pd.DataFrame()

    @abstractmethod
    def log_orders(self) -> None: ...


def build_order_table(
    date: pd.Timestamp, codes: Any, quantities: Any, prices: Any, multipliers: Any
) -> pd.DataFrame:
    """Return the rows of orders.csv, from scalars or arrays. A sale is negative."""
    table = pd.DataFrame({"date": date, "code": codes, "quantity": quantities, "price": prices})
    table["quantity"] = table["quantity"].round(12)
    table["amount"] = (table["quantity"] * table["price"] * multipliers).round(8)
    return table[table["quantity"] != 0].reset_index(drop=True)


def warn_if_expired(is_stale: bool, is_late: bool) -> None:
    if is_stale:
        log.warning("This bar is stale: newer ones should exist by now, so do not act on it.")
    elif is_late:
        log.warning("The open that this is for has passed. Ask again once that bar has finished.")


def format_decimal(number: float) -> str:
    """Return `number` without an exponent, as a broker's order form takes it."""
    digit_count = 12 if abs(number) < 1 else 8 if abs(number) < 1e6 else 2
    return f"{number:,.{digit_count}f}".rstrip("0").rstrip(".")
