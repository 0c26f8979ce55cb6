"""The mandate of the current session, from the paper account's pending orders and its simulator."""

import dataclasses
from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd
from msgspec.structs import replace

from a3c_trader.backtesting.fill_rules import make_flat_bars
from a3c_trader.brokers.booking import FillBooker, apply_fills
from a3c_trader.brokers.mandate import Holding, Mandate
from a3c_trader.brokers.timing import TradingWindow
from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.paper.account import PaperAccount
from a3c_trader.paper.corrections import apply_correction, sum_order_quantities
from a3c_trader.paper.session import PaperSession
from a3c_trader.paper.simulator import BarInputs, convert_lots_to_quantity, simulate_bar
from a3c_trader.paper.snapshot import InstrumentSnapshot
from a3c_trader.utils import UserError

MAX_MISSING_CODE_FRACTION = 0.2  # of the codes that had the previous bar


def validate_bars(session: PaperSession, account: PaperAccount, window: TradingWindow) -> None:
    """Raise UserError if the last bar is too old for `window`, or is not complete."""
    last_date = format_timestamp(session.last_bar_date)
    if window.offset > session.clock.delay or last_date < account.date:
        raise UserError(
            f"The prices are stale: they end on {last_date}, too early for orders on {window.date} "
            f"with --delay {session.clock.delay}. Refresh them. For marcap, give --delay 1 or "
            "--top_up."
        )
    if session.clock.now < session.clock.next_bar_status.end_time:
        raise UserError(f"The bar of {last_date} is partial. Repeat the command once it has ended.")
    code_count = session.count_codes(last_date) or 0
    previous_count = session.count_codes(format_timestamp(session.clock.dates[-2])) or 0
    if previous_count - code_count > max(MAX_MISSING_CODE_FRACTION * previous_count, 1):
        raise UserError(
            f"The bar of {last_date} is partial: {code_count:,} codes have it, and "
            f"{previous_count:,} the one before. Repeat the command once the prices are complete."
        )


def build_current_account(
    account: PaperAccount, booker: FillBooker, excluded_session: str = ""
) -> PaperAccount:
    """Return `account` after its pending correction, and the fills whose bars are still to come."""
    session = booker.session
    if account.corrections:
        account = apply_correction(account, account.corrections[-1], session.snapshots)
    fills = booker.list_fills(account.date)
    account = session.add_positions(account, [fill.code for fill in fills])
    fills = [fill for fill in fills if fill.session != excluded_session]
    return apply_fills(account, fills, session.snapshots)


def build_mandate(
    stored_account: PaperAccount, booker: FillBooker, window: TradingWindow
) -> Mandate:
    session = booker.session
    account = build_current_account(stored_account, booker, window.date)
    due_orders = [order for order in account.orders if order.wait_bars == window.offset]
    targets = sum_order_quantities(due_orders, account)
    if account.is_closed:
        targets = {code: -position.quantity for code, position in account.open_positions.items()}
    # A code that lacks the last bar has no close to check its price against.
    targets = {
        code: quantity
        for code, quantity in targets.items()
        if quantity and account.positions[code].mark_date == account.date
    }
    if record := booker.journal.sessions.get(window.date):  # revised prices change nothing now
        targets = record.targets
    account = session.add_positions(account, targets)
    holdings = {
        code: build_holding(account, code, session.snapshots[code])
        for code in [*account.open_positions, *targets]
    }
    return Mandate(
        window=window,
        holdings=holdings,
        cash=build_current_account(stored_account, booker).cash,
        equity=account.equity,
        is_derivative=session.instrument.is_derivative,
        targets=targets,
        size_orders=partial(size_orders, session, account, targets),
    )


def build_holding(account: PaperAccount, code: str, snapshot: InstrumentSnapshot) -> Holding:
    position = account.positions[code]
    if position.multiplier != 1:
        raise UserError(f"{code} has a multiplier, but orders count units. Give --multiplier 1.")
    bar = snapshot.find_bar(pd.Timestamp(account.date))
    purchase_tax, sale_tax = (0.0, 0.0) if bar is None else (bar["purchase_tax"], bar["tax"])
    return Holding(
        position.quantity,
        position.mark_price,
        float(snapshot.rules["fee"] + purchase_tax),
        float(snapshot.rules["fee"] + sale_tax),
        position.unlisted_quantity,
        float(snapshot.rules["leverage"]),
    )


def size_orders(
    session: PaperSession,
    account: PaperAccount,
    targets: Mapping[str, float],
    prices: Mapping[str, float],
) -> dict[str, float]:
    """Return what the simulator fills of `targets` on a bar that opens at `prices`."""
    date = pd.Timestamp(account.date)
    snapshots = {}
    for code in account.positions:
        snapshot = session.snapshots[code]
        if code in prices and (last_bar := snapshot.find_bar(date)) is not None:
            bars = make_flat_bars(np.array([last_bar]))
            bars["open"] = bars["high"] = bars["low"] = bars["close"] = prices[code]
            snapshots[code] = dataclasses.replace(snapshot, dates=np.array([date]), bars=bars)
        else:
            snapshots[code] = InstrumentSnapshot(snapshot.rules)
    if not (orders := {code: targets[code] for code in targets if code in prices}):
        return {}
    inputs = BarInputs(date, orders, {}, (), session.has_equal_priorities)
    _, _, position_rows = simulate_bar(replace(account, orders=[]), snapshots, inputs)
    quantities = {}
    for (code, target), row in zip(orders.items(), position_rows, strict=False):
        quantity = convert_lots_to_quantity(row["filled"], snapshots[code].rules)
        if quantity * target > 0:  # a simulated liquidation is no order
            quantities[code] = min(quantity, target, key=abs)
    return quantities
