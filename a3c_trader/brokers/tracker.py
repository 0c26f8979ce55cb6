"""The life of each order: journaled, sent at most once, looked up, and cancelled if unfilled."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from msgspec.structs import replace

from a3c_trader.brokers.order_journal import OrderJournal
from a3c_trader.brokers.types import (
    Broker,
    BrokerError,
    Clock,
    Order,
    OrderKey,
    OrderState,
    PrematureOrderError,
    RejectedError,
)
from a3c_trader.utils import RunError, UserError

log = logging.getLogger("a3c_trader")

FILL_TIMEOUT = pd.Timedelta(seconds=150)  # a volatility interruption lasts two minutes
CANCEL_TIMEOUT = pd.Timedelta(seconds=60)
MAX_POLL_INTERVAL_SECONDS = 15.0
STOP_POLL_INTERVAL_SECONDS = 5.0


@dataclass
class OrderTracker:
    """The only caller of `broker.submit_order` and `cancel_order`, and only if `can_submit`."""

    broker: Broker
    journal: OrderJournal
    clock: Clock
    stop_paths: Sequence[Path]
    can_submit: bool

    def validate_not_stopped(self) -> None:
        for path in self.stop_paths:
            if path.exists():
                raise UserError(f"The stop file {path} exists. Delete it to resume trading.")

    def wait_until(self, timestamp: pd.Timestamp) -> None:
        """Sleep in short steps, to notice a stop file and a clock that jumps after a suspension."""
        self.validate_not_stopped()
        while (seconds := self.clock.get_seconds_until(timestamp)) > 0:
            self.clock.sleep(min(seconds, STOP_POLL_INTERVAL_SECONDS))
            self.validate_not_stopped()

    def is_sendable(self, order_key: OrderKey) -> bool:
        order = self.journal.orders.get(order_key)
        return order is None or order.state == "premature"

    def send_order(self, order: Order) -> None:
        if not (self.can_submit and self.is_sendable(order.key)):
            raise RuntimeError(f"Refusing to send {order.describe()}.")
        self.validate_not_stopped()
        deadline = pd.Timestamp(self.journal.sessions[order.session].deadline)
        if self.clock.get_time() > deadline:
            raise UserError(
                f"The time for the orders of {order.session} has passed, so the rest are not sent. "
                "The next signal trades from the positions that result."
            )
        self.journal.append_record(order)
        try:
            broker_id = self.broker.submit_order(order)
        except RejectedError as error:
            state: OrderState = "rejected"
            if isinstance(error, PrematureOrderError):
                state = "premature"
            self.journal.append_record(replace(order, state=state, message=str(error)))
        except BrokerError as error:
            log.warning(f"There is no confirmation of {order.describe()}. {error}")
            self.journal.append_record(replace(order, message=str(error)))
            self.refresh_orders()  # which ends the session if the broker is down
        else:
            self.journal.append_record(replace(order, state="open", broker_id=broker_id))

    def refresh_orders(self) -> list[Order]:
        """Look up the orders whose outcome is not certain, and return those that were found."""
        orders = self.journal.list_unresolved_orders()
        orders += [o for o in self.journal.list_unfilled_orders() if o.state == "missing"]
        if not orders:
            return []
        own_orders = self.journal.list_session_orders(*{order.session for order in orders})
        found_orders = self.broker.fetch_orders(orders, own_orders)
        for order in found_orders:
            self.journal.append_record(order)
        return found_orders

    def poll_orders(self, timeout: pd.Timedelta, before_wait: Callable[[], None]) -> None:
        """Refresh the orders until all are resolved, or `timeout` has passed."""
        deadline = self.clock.get_time() + timeout
        interval_seconds = 1.0
        while self.journal.list_unresolved_orders():
            is_last_attempt = self.clock.get_time() >= deadline
            self.refresh_orders()
            if is_last_attempt or not self.journal.list_unresolved_orders():
                return
            before_wait()
            self.clock.sleep(interval_seconds)
            interval_seconds = min(2 * interval_seconds, MAX_POLL_INTERVAL_SECONDS)

    def settle_orders(self) -> None:
        """Wait for the open orders to fill, and cancel what is left."""
        self.poll_orders(FILL_TIMEOUT, self.validate_not_stopped)
        self.cancel_orders()

    def cancel_orders(self) -> None:
        """Cancel the open orders, and record their final fills."""
        self.request_cancellations()
        self.poll_orders(CANCEL_TIMEOUT, self.request_cancellations)
        for order in self.journal.list_unresolved_orders():
            if order.state == "unconfirmed":
                self.journal.append_record(replace(order, state="missing"))
        if orders := self.journal.list_unresolved_orders():
            raise BrokerError(
                f"The broker has not closed {orders[0].describe()}. Cancel it there, and repeat "
                "the command. If it is not there, state the account with --holdings and --cash."
            )

    def request_cancellations(self) -> None:
        for order in self.journal.list_unresolved_orders():
            if self.can_submit and order.broker_id:
                with contextlib.suppress(BrokerError):  # the next lookup shows the outcome
                    self.broker.cancel_order(order)

    def recover_orders(self) -> None:
        """Resolve an interrupted command's orders, unless this one may resume their session."""
        self.refresh_orders()
        if not (orders := self.journal.list_unresolved_orders()):
            return
        if not self.can_submit:
            raise UserError(
                f"An interrupted command left {orders[0].describe()} unresolved. Repeat the "
                "command with --submit. To have it only cancel, create the stop file first."
            )
        deadline = min(self.journal.sessions[order.session].deadline for order in orders)
        if self.clock.get_time() > pd.Timestamp(deadline):
            self.cancel_orders()

    def validate_abandonment(self) -> None:
        """Let a correction replace the orders that cannot be looked up, but no open one."""
        found_orders = []
        with contextlib.suppress(BrokerError, UserError):
            found_orders = self.refresh_orders()
        if open_orders := [order for order in found_orders if order.is_unresolved]:
            raise UserError(f"The broker has not closed {open_orders[0].describe()}. Cancel it.")

    @contextlib.contextmanager
    def cancel_on_error(self) -> Iterator[None]:
        """Leave no order open if a check, a call or Ctrl-C ends the command."""
        try:
            yield
        except Exception, KeyboardInterrupt:
            if self.can_submit and self.journal.list_unresolved_orders():
                try:
                    self.cancel_orders()
                except (RunError, UserError, OSError) as error:
                    log.warning(f"Orders may still be open, so check them at the broker. {error}")
            raise
