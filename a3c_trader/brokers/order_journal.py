"""broker.jsonl: the append-only record of the orders that were sent, and of what became of them.

A later line about the same order or session supersedes the earlier ones.
"""

import os
from pathlib import Path

import msgspec
from msgspec import Struct, field

from a3c_trader.brokers.types import Order, OrderKey
from a3c_trader.utils import UserError, retry_on_permission_error

ORDER_JOURNAL_FILE = "broker.jsonl"
ORDER_JOURNAL_FORMAT = 1


class AccountRecord(Struct, frozen=True, tag="account"):
    """The first line, which never changes."""

    format_number: int = field(name="format")
    broker_name: str = field(name="broker")
    is_live: bool = field(name="live")
    is_derivative: bool = field(name="derivative")


class SessionRecord(Struct, frozen=True, tag="session"):
    """The `targets` of the bar at `date`, fixed before its first order.

    Attributes:
        deadline: The time after which none of them is sent.
        is_finished: Whether no further order may be sent for it.
        is_complete: Whether every order that the funds allowed was sent and filled.
    """

    date: str = field(name="date")
    deadline: str = field(name="deadline")
    targets: dict[str, float] = field(name="targets")
    is_finished: bool = field(default=False, name="finished")
    is_complete: bool = field(default=False, name="complete")


class ForeignHoldings(Struct, frozen=True, tag="foreign"):
    """The user's own `quantities` of the account's codes, or None until they are measured."""

    quantities: dict[str, float] | None = field(name="quantities")


type Record = AccountRecord | SessionRecord | ForeignHoldings | Order

DECODER: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)


def validate_not_at_broker(directory: Path) -> None:
    """Raise UserError if the account in `directory` has real fills, to keep simulated ones out."""
    if (directory / ORDER_JOURNAL_FILE).exists():
        raise UserError(
            f"{directory.name} trades at a broker. Use --mode trade, or another --name."
        )


class OrderJournal:
    """The latest records in the file of `directory`. The caller must hold the account's lock."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / ORDER_JOURNAL_FILE
        self.account: AccountRecord | None = None
        self.sessions: dict[str, SessionRecord] = {}
        self.orders: dict[OrderKey, Order] = {}
        self.foreign_quantities: dict[str, float] | None = None
        content = self.path.read_bytes() if self.path.exists() else b""
        # An unterminated line was not synced, so no order was sent on the strength of it.
        self.end_offset = content.rfind(b"\n") + 1
        for line_number, line in enumerate(content[: self.end_offset].splitlines(), 1):
            try:
                self._apply_record(DECODER.decode(line))
            except msgspec.DecodeError:
                raise UserError(
                    f"Line {line_number} of {self.path} is damaged. Cancel any open order at the "
                    "broker, and open an account under another --name, with --holdings and --cash."
                ) from None

    def _apply_record(self, record: Record) -> None:
        match record:
            case AccountRecord():
                if record.format_number > ORDER_JOURNAL_FORMAT:
                    raise UserError(
                        f"{self.path} was written by a newer a3c-trader. Upgrade this one."
                    )
                self.account = record
            case SessionRecord():
                self.sessions[record.date] = record
            case ForeignHoldings():
                self.foreign_quantities = record.quantities
            case Order():
                self.orders[record.key] = record

    def append_record(self, record: Record) -> None:
        """Write `record`, and return only once it is on the disk."""
        if isinstance(record, Order) and self.orders.get(record.key) == record:
            return
        line = msgspec.json.encode(record, enc_hook=lambda scalar: scalar.item()) + b"\n"
        DECODER.decode(line)  # a NaN is written as null, which would make the file unreadable
        retry_on_permission_error(self._write_line, line)
        self.end_offset += len(line)
        self._apply_record(record)

    def _write_line(self, line: bytes) -> None:
        with self.path.open("ab") as file:
            file.truncate(self.end_offset)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())

    def list_session_orders(self, *dates: str) -> list[Order]:
        return [order for order in self.orders.values() if order.session in dates]

    def list_unresolved_orders(self) -> list[Order]:
        return [order for order in self.orders.values() if order.is_unresolved]

    def list_unfilled_orders(self) -> list[Order]:
        """Return the latest session's orders that have no fill, as far as the broker has said."""
        orders = self.list_session_orders(max(self.sessions, default=""))
        return [order for order in orders if not (order.filled_quantity or order.is_superseded)]

    def list_fills(self, previous_date: str, last_date: str = "9999") -> list[Order]:
        """Return the fills to book, of the sessions after `previous_date` up to `last_date`."""
        return [
            order
            for order in self.orders.values()
            if previous_date < order.session <= last_date
            and order.filled_quantity
            and not order.is_superseded
        ]
