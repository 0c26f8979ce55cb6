"""The next orders of a paper account, given those that are pending and its earlier trades."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from msgspec.structs import replace

from a3c_trader.account import OrderLimits
from a3c_trader.backtesting.order_limits import compute_allowance, convert_to_years
from a3c_trader.backtesting.schedule import compute_rebalance_mask
from a3c_trader.evaluation.metrics import divide_or_zero
from a3c_trader.paper.account import BarRecord, PaperAccount, PendingOrder
from a3c_trader.paper.corrections import project_account
from a3c_trader.paper.journal import Journal, Signal
from a3c_trader.paper.session import PaperSession
from a3c_trader.serialization import JsonObject


def generate_signal(
    account: PaperAccount, session: PaperSession, journal: Journal, new_bars: Sequence[BarRecord]
) -> tuple[PaperAccount, Signal]:
    """Return `account` with the model's next orders pending, and the signal that records them.

    The model trades from the position that results from the earlier orders that stay pending.
    `new_bars` are the bars since those of `journal`.
    """
    clock = session.clock
    is_rebalance = session.is_rebalance_overdue or is_rebalance_due(account, session, journal)
    earlier_orders = [
        order for order in account.orders if is_retained(order, account, session, is_rebalance)
    ]
    account = replace(account, orders=earlier_orders)
    allowance = math.inf
    if max_turnover := session.settings.execution.max_turnover:
        allowance = compute_paper_allowance(account, [*journal.bars, *new_bars], max_turnover)
    state = project_account(drop_reported_orders(account, session), session.snapshots).state
    limits = OrderLimits(is_rebalance, allowance)
    prediction = session.predict_orders(dataclasses.replace(state, limits=limits))
    prediction.log_orders()
    rows = to_json_rows(prediction.orders.drop(columns=["date", "name"], errors="ignore"))
    clipped_quantities = {row["code"]: row["quantity"] for row in rows}
    orders = []
    for model_code, requested_quantity in prediction.requested_quantities.items():
        code = session.get_account_code(model_code)
        is_late = session.has_missed_open(code)
        # The next signal may precede a late order's fill, so its quantity must be feasible.
        quantity = clipped_quantities.get(model_code, 0.0) if is_late else requested_quantity
        order = PendingOrder(code, quantity, account.date, clock.written_at, is_late)
        if clock.delay:
            base_quantity = state.positions[code].quantity if code in state.positions else 0.0
            order = replace(order, wait_bars=clock.delay, base_quantity=base_quantity)
        orders.append(order)
    account = session.add_positions(account, [order.code for order in orders])
    signal = Signal(
        date=account.date,
        written_at=clock.written_at,
        is_late=clock.status.is_late,
        orders=rows,
        stops=to_json_rows(prediction.stop_table),
        prediction=prediction.summary,
        is_replay=clock.is_replay,
        delay=clock.delay,
    )
    return drop_unused_positions(replace(account, orders=earlier_orders + orders)), signal


def is_rebalance_due(account: PaperAccount, session: PaperSession, journal: Journal) -> bool:
    """Return whether `account` is new and empty, or has had a rebalance bar since its last signal.

    So a rebalance that the user missed is made at the next session.
    """
    dates = session.clock.dates
    is_rebalance = compute_rebalance_mask(dates, session.settings.execution.rebalance)
    signal_dates = [signal.date for signal, _ in journal.signals if signal.date < account.date]
    if not signal_dates:
        return bool(is_rebalance[-1]) or not account.open_positions
    first_index = min(int(dates.searchsorted(signal_dates[-1], "right")), len(dates) - 1)
    return bool(is_rebalance[first_index:].any())


def is_retained(
    order: PendingOrder, account: PaperAccount, session: PaperSession, is_rebalance: bool
) -> bool:
    """Return whether `order` stays pending, instead of being replaced by the new orders."""
    if order.signal_date == account.date:
        if order.written_at == session.clock.written_at:
            return False
    elif order.is_delayed or not is_rebalance:
        return True
    # If its open has passed, it has been filled on a bar that the source lacks so far.
    return session.has_missed_open(order.code, order.wait_bars)


def drop_reported_orders(account: PaperAccount, session: PaperSession) -> PaperAccount:
    """Return `account` without the delayed orders whose fills its latest correction includes."""
    if not account.corrections:
        return account
    written_at = account.corrections[-1].written_at
    orders = [
        order
        for order in account.orders
        if order.written_at >= written_at
        or session.clock.is_before_next_open(written_at, order.wait_bars)
    ]
    return replace(account, orders=orders)


def compute_paper_allowance(
    account: PaperAccount, bars: Sequence[BarRecord], max_turnover: float
) -> float:
    """Return the turnover that the next orders of `account` may have, after all of its `bars`."""
    table = pd.DataFrame([bar.totals for bar in bars], columns=["equity", "traded", "correction"])
    previous_equity = abs(table["equity"].shift() + table["correction"].fillna(0)).fillna(0)
    turnovers = divide_or_zero(table["traded"].fillna(0).to_numpy(), previous_equity.to_numpy())
    pending_value = sum(
        abs(order.quantity * position.mark_price) * position.multiplier
        for order in account.orders
        for position in [account.positions[order.code]]
    )
    allowance = compute_allowance(
        convert_to_years(np.array([bar.date for bar in bars], "datetime64[s]")),
        turnovers.cumsum(),
        pending_value / (abs(account.equity) or math.inf),
        not account.open_positions,
        max_turnover,
    )
    return float(allowance)


def drop_unused_positions(account: PaperAccount) -> PaperAccount:
    """Return `account` without the empty positions that no order or correction refers to."""
    used_codes = {order.code for order in account.orders}
    used_codes.update(*(correction.holdings for correction in account.corrections))
    positions = {
        code: position
        for code, position in account.positions.items()
        if position.quantity or code in used_codes
    }
    return replace(account, positions=positions)


def to_json_rows(table: pd.DataFrame) -> list[JsonObject]:
    return table.astype(object).where(table.notna(), None).to_dict("records")
