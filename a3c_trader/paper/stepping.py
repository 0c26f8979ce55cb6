"""The advance of a stored account through the new bars of a session."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from msgspec.structs import replace

from a3c_trader.backtesting.engine import run_backtest
from a3c_trader.data.timestamps import format_timestamp
from a3c_trader.paper.account import FILL, ActionRecord, BarRecord, PaperAccount, PendingOrder
from a3c_trader.paper.actions import find_adjustments
from a3c_trader.paper.corrections import apply_correction, sum_order_quantities
from a3c_trader.paper.history import (
    NO_ADJUSTMENT,
    Adjustment,
    Adjustments,
    build_histories,
    rename_histories,
)
from a3c_trader.paper.journal import JournalEntry
from a3c_trader.paper.rescaling import is_other_instrument
from a3c_trader.paper.session import PaperSession
from a3c_trader.paper.settlement import list_revisions, settle_revisions
from a3c_trader.paper.simulator import BarInputs


class AccountUpdate(NamedTuple):
    """An `account` after `revised_actions` of past dates and then `bars`."""

    account: PaperAccount
    bars: list[BarRecord]
    revised_actions: list[ActionRecord]


class PendingOrderStrategy:
    """Submits the stored orders that can reach the next open. A missed bar has no new orders."""

    def generate_orders(self, simulator: PaperSimulator, max_bars: int) -> list[PendingOrder]:
        if max_bars == 1:  # no bar follows
            return []
        return [order for order in simulator.account.orders if simulator.is_due(order)]


class PaperSimulator:
    """Steps a stored `account` through the new bars of `session`, and collects their `records`."""

    def __init__(
        self, session: PaperSession, account: PaperAccount, adjustments: Mapping[str, Adjustments]
    ) -> None:
        self.session = session
        self.account = account
        self.adjustments = adjustments  # by code
        self.records: list[BarRecord] = []
        self.apply_due_corrections()

    @property
    def next_date(self) -> pd.Timestamp:
        return self.session.new_dates[len(self.records)]

    def is_due(self, order: PendingOrder) -> bool:
        """Return whether `order` fills or expires on the next bar, rather than waits."""
        if order.wait_bars:
            return False
        session = self.session
        date = self.next_date
        snapshot = session.snapshots[order.code]
        prices = None if snapshot.find_bar(date) is None else snapshot.prices
        if not prices and session.is_market_closed(order.code, date):
            return False
        return not order.is_late or session.clock.is_before_open(
            order.written_at, prices or session.price_data, date
        )

    def apply_due_corrections(self) -> None:
        """Apply the corrections that were written before the open after the account's date."""
        session = self.session
        for correction in self.account.corrections:
            written_at = correction.written_at
            if len(self.records) < len(session.new_dates):
                is_due = session.clock.is_before_open(
                    written_at, session.price_data, self.next_date
                )
            else:
                is_due = bool(self.records) and session.clock.is_before_next_open(written_at)
            if is_due:
                self.account = apply_correction(self.account, correction, session.snapshots)

    def execute_orders(self, orders: list[PendingOrder], max_fills: int) -> np.ndarray:
        """Fill `orders` at the next open unless `max_fills` is 0. Return the previous equity."""
        previous_equity = self.account.equity
        if max_fills:
            self.simulate_next_bar(orders)
            self.apply_due_corrections()
        return np.array([[previous_equity]])

    def simulate_next_bar(self, orders: list[PendingOrder]) -> None:
        session = self.session
        date = self.next_date
        account = self.restore_relisted_positions()
        account = replace(
            account, orders=[order for order in account.orders if order not in orders]
        )
        adjustments, actions = self.select_adjustments(account)
        inputs = BarInputs(
            date,
            sum_order_quantities(orders, account),
            adjustments,
            session.find_delisted_codes(date, account),
            session.has_equal_priorities,
        )
        self.account, record, position_rows = session.simulate_bar(
            account, session.snapshots, inputs
        )
        market_fields = session.compute_market_fields(account, inputs, position_rows)
        self.records.append(replace(record, market_fields=market_fields, actions=actions))

    def restore_relisted_positions(self) -> PaperAccount:
        """Return the account with a delisting sale reversed where its bars resume on the next date.

        The sale stands if the code now belongs to another company.
        """
        account = self.account
        positions = dict(account.positions)
        delisted_positions = {}
        events = list(account.pending_events)
        for code, position in account.delisted_positions.items():
            if self.session.snapshots[code].find_bar(self.next_date) is None:
                delisted_positions[code] = position
            elif self.session.is_resumed(code, self.next_date):
                positions[code] = position
                events.append((FILL, code, position.quantity, position.mark_price, 0.0))
        return replace(
            account,
            positions=positions,
            delisted_positions=delisted_positions,
            pending_events=events,
        )

    def select_adjustments(
        self, account: PaperAccount
    ) -> tuple[dict[str, Adjustment], list[ActionRecord]]:
        """Return each code's adjustment from its last recorded close to its bar on the next date.

        The second result has the same corporate actions, each with its own ex-date.
        """
        date = format_timestamp(self.next_date)
        combined: dict[str, Adjustment] = {}
        records = []
        for code, position in account.positions.items():
            for ex_date, adjustment in sorted(self.adjustments.get(code, {}).items()):
                is_pending = position.mark_date < ex_date <= date
                if is_pending and self.session.snapshots[code].find_bar(self.next_date) is not None:
                    combined[code] = combined.get(code, NO_ADJUSTMENT).compose_with(adjustment)
                    records += adjustment.list_changes(NO_ADJUSTMENT, code, ex_date)
        return combined, records


def advance_account(session: PaperSession, entries: Sequence[JournalEntry]) -> AccountUpdate:
    """Settle the corporate actions that have changed since `entries`, and simulate the new bars."""
    account = session.account
    assert account
    if session.last_bar_date < pd.Timestamp(account.date):  # an outdated source revises nothing
        return AccountUpdate(account, [], [])
    session.validate_closes()
    histories = build_histories(entries)
    rename_histories(histories, session.renames)
    adjustments = {}
    revised_actions = []
    for code, history in histories.items():
        prices = session.find_share_prices(code)
        if not (prices and history.closes) or is_other_instrument(history.closes, prices):
            continue
        adjustments[code] = find_adjustments(history, prices)
        if revisions := list_revisions(code, history, adjustments[code]):
            instrument = session.build_instrument(prices)
            account = settle_revisions(account, history, adjustments[code], revisions, instrument)
            revised_actions += revisions
    simulator = PaperSimulator(session, account, adjustments)
    deque(run_backtest(simulator, PendingOrderStrategy(), len(session.new_dates) + 1), maxlen=0)
    account = simulator.account
    if simulator.records:
        account = replace(account, benchmark_returns=session.get_benchmark_returns())
    return AccountUpdate(account, simulator.records, revised_actions)
