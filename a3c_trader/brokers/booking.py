"""Real fills in a paper account's journal, in place of the simulator's."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from a3c_trader.backtesting.fill_rules import (
    MIN_EQUITY_FRACTION,
    compute_entry_price,
    compute_fill,
)
from a3c_trader.brokers.order_journal import OrderJournal
from a3c_trader.brokers.timing import SessionCalendar
from a3c_trader.brokers.types import Order
from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.paper.account import CARRY, FILL, BarRecord, PaperAccount, PendingOrder
from a3c_trader.paper.journal import Signal
from a3c_trader.paper.session import PaperSession
from a3c_trader.paper.simulator import BarInputs, simulate_bar
from a3c_trader.paper.snapshot import InstrumentSnapshot

UNREACHABLE_MAINTENANCE = -1e6  # only the broker liquidates


def apply_fills(
    account: PaperAccount, fills: Iterable[Order], snapshots: Mapping[str, InstrumentSnapshot]
) -> PaperAccount:
    """Return `account` after `fills`, at its closes. It must have a position for each."""
    positions = dict(account.positions)
    cash, equity = account.cash, account.equity
    for fill in fills:
        old = positions[fill.code]
        rules = snapshots[fill.code].rules
        quantity = round(old.quantity + fill.position_change, 12)
        entry_price = compute_entry_price(
            old.entry_price, old.quantity / rules["lot"], quantity / rules["lot"], fill.price
        )
        positions[fill.code] = replace(old, quantity=quantity, entry_price=float(entry_price))
        equity += fill.position_change * (old.mark_price - fill.price) - fill.cost
        cash -= fill.position_change * fill.price + fill.cost
        if rules["is_derivative"]:  # whose cash changes only by the realized profit
            cash += quantity * entry_price - old.quantity * old.entry_price
    return replace(account, cash=float(cash), equity=equity, positions=positions)


@dataclasses.dataclass
class FillBooker:
    """Books the fills in `journal` on the new bars of `session`."""

    session: PaperSession
    journal: OrderJournal

    def list_fills(self, previous_date: str, last_date: str = "9999") -> list[Order]:
        """Return `OrderJournal.list_fills`, under the codes that the source now uses."""
        return [
            replace(fill, code=self.session.renames.get(fill.code, fill.code))
            for fill in self.journal.list_fills(previous_date, last_date)
        ]

    def book_bar(
        self, account: PaperAccount, snapshots: Mapping[str, InstrumentSnapshot], inputs: BarInputs
    ) -> tuple[PaperAccount, BarRecord, np.ndarray]:
        """Like `simulate_bar`, but the bar's only trades are the real fills."""
        fills = self.list_fills(account.date, format_timestamp(inputs.date))
        was_closed = account.is_closed
        account = self.session.add_positions(account, [fill.code for fill in fills])
        unliquidated_snapshots = {
            code: disable_liquidation(snapshots[code]) for code in account.positions
        }
        account, record, position_rows = simulate_bar(
            replace(account, is_closed=False),
            {**snapshots, **unliquidated_snapshots},
            inputs._replace(orders={}, delisted_codes=()),
        )
        account = apply_fills(account, fills, snapshots)
        rows = dict(zip(account.positions, position_rows, strict=True))
        totals = dict(record.totals)
        events = list(record.events)
        total_funding = 0.0
        for fill in fills:
            snapshot = snapshots[fill.code]
            events.append((FILL, fill.code, fill.position_change, fill.price, fill.cost))
            totals["cost"] += fill.cost
            totals["traded"] += abs(fill.position_change) * fill.price
            totals["fills"] += 1
            lots = fill.position_change / snapshot.rules["lot"]
            row = rows[fill.code]
            if filled_lots := row["filled"] + lots:
                row["price"] = (row["price"] * row["filled"] + fill.price * lots) / filled_lots
            row["filled"] = filled_lots
            row["lots"] += lots
            if (bar := snapshot.find_bar(inputs.date)) is None:
                continue
            if funding := float(fill.position_change * bar["close"] * bar["funding"]):
                events.append((CARRY, fill.code, 0.0, 0.0, funding))
                total_funding += funding
            price, cost = compute_fill(lots, bar["open"], snapshot.rules, bar)
            if fill.key in self.journal.orders:  # unless it has been renamed
                comparison = {"simulated_price": price, "simulated_cost": cost}
                self.journal.append_record(replace(fill, open_price=bar["open"], **comparison))
        equity = account.equity - total_funding
        account = replace(
            account,
            cash=account.cash - total_funding,
            equity=equity,
            is_closed=was_closed or equity <= MIN_EQUITY_FRACTION * account.initial_equity,
        )
        positions = account.open_positions.values()
        totals |= {
            "cash": account.cash,
            "equity": equity,
            "carry": totals["carry"] + total_funding,
            "gross": sum(abs(position.quantity) * position.mark_price for position in positions),
            "positions": len(positions),
        }
        return account, replace(record, totals=totals, events=events), position_rows

    def restate_pending_orders(self, calendar: SessionCalendar) -> PaperAccount:
        """Return the stored account with its orders as they stand at the broker.

        An order is sent in its own session or never. Where a past session has no bar yet and did
        not go as planned, its fills replace its orders, so that the next signal starts from them.
        """
        session = self.session
        assert session.account
        now = session.clock.now
        orders = [replace(order, is_late=False) for order in session.account.orders]
        past_count = min(calendar.count_past_windows(now), session.clock.delay)
        previous_date = format_timestamp(calendar.last_date)
        for offset in range(past_count):
            date = calendar.get_date(offset, now)
            record = self.journal.sessions.get(date)
            if not (record and record.is_complete):
                wait_bars = len(session.new_dates) + offset
                orders = [order for order in orders if order.wait_bars != wait_bars]
                orders += [
                    # A base of 0 marks it as delayed, and leaves its quantity unchanged.
                    PendingOrder(
                        fill.code, fill.position_change, "", fill.sent_at, False, wait_bars, 0.0
                    )
                    for fill in self.list_fills(previous_date, date)
                ]
            previous_date = date
        account = session.add_positions(session.account, [order.code for order in orders])
        return replace(account, orders=sorted(orders, key=lambda order: order.wait_bars))

    def has_missed_orders(self, signals: Sequence[Signal], calendar: SessionCalendar) -> bool:
        """Return whether the latest orders of `signals` expired unsent, or were all rejected."""
        if not (signal := next((signal for signal in signals[::-1] if signal.orders), None)):
            return False
        dates, now = self.session.clock.dates, self.session.clock.now
        offset = signal.delay - int((dates > signal.date).sum())
        if offset >= calendar.count_past_windows(now):
            return False
        date = format_timestamp(dates[offset]) if offset < 0 else calendar.get_date(offset, now)
        record = self.journal.sessions.get(date)
        orders = self.journal.list_session_orders(date)
        is_rejected = bool(orders) and not any(order.broker_id for order in orders)
        return is_rejected or not (record and record.is_finished)


def disable_liquidation(snapshot: InstrumentSnapshot) -> InstrumentSnapshot:
    rules = snapshot.rules.copy()
    rules["maintenance"] = UNREACHABLE_MAINTENANCE
    return dataclasses.replace(snapshot, rules=rules)
