"""The settlement of late, revised and withdrawn corporate actions with their holders."""

import logging
from bisect import bisect_left

from msgspec.structs import replace

from a3c_trader.backtesting.fill_rules import apply_split
from a3c_trader.data.instruments import Instrument
from a3c_trader.paper.account import CARRY, FILL, ActionRecord, Event, PaperAccount
from a3c_trader.paper.history import NO_ADJUSTMENT, Adjustments, CodeHistory

log = logging.getLogger("a3c_trader")


def list_revisions(code: str, history: CodeHistory, adjustments: Adjustments) -> list[ActionRecord]:
    """Return the `adjustments` of the recorded dates that differ from those in `history`."""
    last_date = next(reversed(history.closes), "")
    return [
        record
        for ex_date, adjustment in sorted(adjustments.items())
        if history.start_date < ex_date <= last_date
        for record in adjustment.list_changes(
            history.adjustments.get(ex_date, NO_ADJUSTMENT), code, ex_date
        )
    ]


def replay_trades(
    history: CodeHistory, adjustments: Adjustments, lot: float
) -> tuple[float, float]:
    """Return the position after the trades of `history` under `adjustments`, and the cash received.

    The cash is that of the corporate actions, and of any trade's difference from its record.
    """
    dates = list(history.closes)
    ex_dates = sorted(date for date in adjustments if history.start_date < date <= dates[-1])
    quantity = history.start_quantity
    cash = 0.0
    # The sort is stable, so an ex-date precedes the trades of its date.
    steps = [(date, None) for date in ex_dates] + [(trade.date, trade) for trade in history.trades]
    for date, trade in sorted(steps, key=lambda step: step[0]):
        if trade:
            quantity += trade.quantity
            position = quantity if quantity * trade.position > 0 else 0.0
            if trade.is_absolute:
                position = trade.position
            cash += (quantity - position) * trade.net_price
            quantity = position
        elif (adjustment := adjustments[date]).split == 1:
            cash += quantity * adjustment.dividend
        else:
            previous_close = history.closes[dates[max(bisect_left(dates, date) - 1, 0)]]
            lots, _ = apply_split(round(quantity / lot, 6), 0.0, adjustment.split)
            fraction = quantity * adjustment.split - lots * lot
            cash += quantity * adjustment.dividend
            cash += fraction * adjustment.adjust_price(previous_close)
            quantity = lots * lot
    return quantity, cash


def settle_revisions(
    account: PaperAccount,
    history: CodeHistory,
    adjustments: Adjustments,
    revisions: list[ActionRecord],
    instrument: Instrument,
) -> PaperAccount:
    """Return `account` with the shares and cash that it would have had under `adjustments`.

    `revisions` are their differences from `history`. The result is `account` itself if it held no
    shares on those ex-dates.
    """
    code = revisions[0].code
    old_quantity, old_cash = replay_trades(history, history.adjustments, instrument.lot)
    new_quantity, new_cash = replay_trades(
        history, history.adjustments | adjustments, instrument.lot
    )
    granted = round(new_quantity - old_quantity, 9)
    cash = (new_cash - old_cash) * instrument.multiplier
    share_value = granted * instrument.multiplier * next(reversed(history.closes.values()))
    equity = account.equity + cash + share_value
    if not (granted or abs(cash) > 1e-9):
        return account
    events: list[Event] = []
    if granted and code in account.open_positions:
        account = grant_shares(account, code, granted)
        events.append((FILL, code, granted, 0.0, 0.0))
    else:
        cash += share_value
        granted = 0.0
    if cash:
        events.append((CARRY, code, 0.0, 0.0, -cash))
    descriptions = ", ".join(f"{record.kind} of {record.ex_date}" for record in revisions)
    log.info(
        f"{code}: settled the late or revised {descriptions}, with {granted:+,.12g} shares and "
        f"{cash:+,.2f} in cash."
    )
    return replace(
        account,
        cash=account.cash + cash,
        equity=equity,
        pending_events=account.pending_events + events,
    )


def grant_shares(account: PaperAccount, code: str, granted: float) -> PaperAccount:
    """Add `granted` shares to the position in `code`, and to an order that would close it."""
    position = account.positions[code]
    quantity = round(position.quantity + granted, 12)
    orders = [
        replace(order, quantity=-quantity, base_quantity=quantity if order.is_delayed else None)
        if (order.code, order.quantity) == (code, -position.quantity)
        else order
        for order in account.orders
    ]
    position = replace(
        position,
        quantity=quantity,
        entry_price=position.entry_price * position.quantity / (quantity or position.quantity),
        # The next bar releases these unless the source marks them as unlisted.
        unlisted_quantity=max(position.unlisted_quantity + granted, 0.0) if quantity > 0 else 0.0,
    )
    return replace(account, positions=account.positions | {code: position}, orders=orders)
