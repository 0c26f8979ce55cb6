"""The console messages of a paper session."""

import logging

import pandas as pd

from a3c_trader.backtesting.prediction import format_decimal, warn_if_expired
from a3c_trader.data.company_names import CompanyNames
from a3c_trader.data.symbol_matching import format_code_list
from a3c_trader.paper.account import FILL, BarRecord
from a3c_trader.paper.journal import Journal
from a3c_trader.paper.timing import SessionClock

log = logging.getLogger("a3c_trader")

MAX_LOGGED_FILLS = 6


def log_new_bars(bars: list[BarRecord]) -> None:
    """Log the fills in `bars`, and the number of bars that had no signal."""
    fills = [
        (bar.date, code, quantity, price)
        for bar in bars
        for kind, code, quantity, price, _ in bar.events
        if kind == FILL
    ]
    if len(fills) > MAX_LOGGED_FILLS:
        log.info(f"Added {len(fills):,} fills to fills.csv.")
    else:
        for fill in fills:
            log.info(format_fill(*fill))
    missed_count = len(bars) - 1
    if missed_count > 0:
        noun = "bars" if missed_count > 1 else "bar"
        log.info(f"The account placed no orders on {missed_count:,} missed {noun}.")


def format_fill(date: str, code: str, quantity: float, price: float) -> str:
    """Return the log message of a fill. A `price` of 0 denotes a split or a bankruptcy."""
    if not price:
        return f"{date}: a corporate action changed {code} by {quantity:+,.12g}."
    verb = "bought" if quantity > 0 else "sold"
    price_text = format_decimal(float(f"{price:.7g}"))
    return f"{date}: {verb} {format_decimal(abs(quantity))} {code} at {price_text}."


def log_pending_orders(journal: Journal, clock: SessionClock, names: CompanyNames) -> None:
    """Log the orders of the last signal in `journal`, and warn if they have expired."""
    signal, _ = journal.signals[-1]
    log.info(f"There is no bar after {signal.date}, so nothing has changed.")
    table = names.append_column(pd.DataFrame(signal.orders, columns=["code", "quantity"]))
    orders = [
        " ".join([code, *name, f"{quantity:+,.12g}"])
        for code, quantity, *name in table.itertuples(index=False)
    ]
    log.info(f"Pending orders: {format_code_list(orders) or 'none'}.")
    warn_if_expired(clock.status.is_stale, clock.status.is_late)
