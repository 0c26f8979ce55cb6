"""The state that a paper account stores between sessions. Quantities and prices are unadjusted."""

from collections.abc import Mapping

from msgspec import Struct, field
from msgspec.structs import replace

from a3c_trader.account import AccountState, Position
from a3c_trader.data.corporate_actions import ActionKind

FILL = "fill"
CARRY = "carry"
TRANSFER = "transfer"  # a position correction by the user

type Event = tuple[str, str, float, float, float]  # kind, code, quantity, price and cost
type BenchmarkReturns = dict[str, tuple[float, int]]


class PaperPosition(Struct, frozen=True):
    """The position in one code. Its `quantity` is 0 if the code only has a pending order.

    Attributes:
        closes: A sample of closes by date, newest first, as the source reported them when stored.
        unlisted_quantity: The part of `quantity` that cannot be sold before it is listed.
    """

    quantity: float = field(name="quantity")
    entry_price: float = field(name="entry")
    market_type: str = field(name="market")
    multiplier: float = field(name="multiplier")
    closes: dict[str, float] = field(name="closes")
    unlisted_quantity: float = field(default=0.0, name="unlisted")

    @property
    def mark_date(self) -> str:
        return next(iter(self.closes))

    @property
    def mark_price(self) -> float:
        """The latest close, at which the position is valued."""
        return self.closes[self.mark_date]


class PendingOrder(Struct, frozen=True):
    """A signed `quantity` of `code`, from the signal after the bar of `signal_date`.

    Attributes:
        is_late: Whether it waits for the first open after `written_at`, instead of the next bar.
        wait_bars: The bars after the account's date that pass before the one on which it fills.
        base_quantity: The position that a delayed order was made for, or None without a delay.
    """

    code: str = field(name="code")
    quantity: float = field(name="quantity")
    signal_date: str = field(name="date")
    written_at: str = field(name="written_at")
    is_late: bool = field(name="late")
    wait_bars: int = field(default=0, name="wait")
    base_quantity: float | None = field(default=None, name="base")

    @property
    def is_delayed(self) -> bool:
        return self.base_quantity is not None


class Correction(Struct, frozen=True):
    """The user's `holdings` and `cash` at `written_at`. If `cash` is None, the equity is unchanged.

    Attributes:
        holdings: The quantity and the optional entry price, by code.
    """

    holdings: dict[str, tuple[float, float | None]] = field(name="holdings")
    cash: float | None = field(name="cash")
    written_at: str = field(name="written_at")


class ActionRecord(Struct, frozen=True):
    """A corporate action. A later record of the same `code`, `ex_date` and `kind` supersedes it.

    Attributes:
        value: The new shares or the cash, per old share. A neutral value withdraws the action.
    """

    code: str = field(name="code")
    ex_date: str = field(name="date")
    kind: ActionKind = field(name="kind")
    value: float = field(name="value")


class PaperAccount(Struct, frozen=True):
    """The stored form of an `AccountState` at the close of `date`.

    Attributes:
        initial_equity: The equity that the loss limit is measured from.
        opening_date: The date from which the benchmark is held.
        positions: The positions by code, including each code of `orders` and `corrections`.
        delisted_positions: The written-off positions, stored in case their bars resume.
        equity_correction: The user's change of the equity since that close.
        pending_events: The transfers and settlements since that close, which the next bar reports.
        orders: The unfilled orders, by signal and then by descending priority.
        corrections: The corrections that wait for the close of a bar that had already opened.
        benchmark_returns: A portfolio's recent benchmark returns by ascending date, each with its
            number of constituents, as the source last showed them.
    """

    date: str = field(name="date")
    cash: float = field(name="cash")
    equity: float = field(name="equity")
    initial_equity: float = field(name="start")
    opening_date: str = field(name="opened")
    is_closed: bool = field(default=False, name="closed")
    positions: dict[str, PaperPosition] = field(default_factory=dict, name="lines")
    delisted_positions: dict[str, PaperPosition] = field(default_factory=dict, name="written_off")
    equity_correction: float = field(default=0.0, name="correction")
    pending_events: list[Event] = field(default_factory=list, name="transfers")
    orders: list[PendingOrder] = field(default_factory=list, name="orders")
    corrections: list[Correction] = field(default_factory=list, name="corrections")
    benchmark_returns: BenchmarkReturns = field(default_factory=dict, name="benchmark")

    @property
    def open_positions(self) -> dict[str, PaperPosition]:
        return {code: position for code, position in self.positions.items() if position.quantity}

    @property
    def state(self) -> AccountState:
        positions = {
            code: Position(position.quantity, position.entry_price)
            for code, position in self.open_positions.items()
        }
        unlisted_quantities = {
            code: position.unlisted_quantity
            for code, position in self.open_positions.items()
            if position.unlisted_quantity
        }
        return AccountState(
            self.cash, positions, self.initial_equity, self.is_closed, unlisted_quantities
        )

    def rename_codes(self, renames: Mapping[str, str]) -> PaperAccount:
        """Return a copy in which each code of `renames` is replaced by its value."""
        return replace(
            self,
            positions=rename_keys(self.positions, renames),
            delisted_positions=rename_keys(self.delisted_positions, renames),
            pending_events=rename_events(self.pending_events, renames),
            orders=[
                replace(order, code=renames.get(order.code, order.code)) for order in self.orders
            ],
            corrections=[
                replace(correction, holdings=rename_keys(correction.holdings, renames))
                for correction in self.corrections
            ],
        )


class BarRecord(Struct, frozen=True):
    """The results of one bar of a paper account.

    Attributes:
        totals: The account's totals at the close, by ledger column.
        market_fields: The benchmark's return and, for a single code, its prices and fills.
        closes: The closes of the codes that the account held or ordered, as quoted at that time.
        actions: The corporate actions that were applied at the open.
        final_codes: The codes whose corporate actions up to this bar cannot be revised.
    """

    date: str = field(name="date")
    totals: dict[str, int | float] = field(name="totals")
    market_fields: dict[str, float] = field(name="market")
    events: list[Event] = field(name="events")
    closes: dict[str, float] = field(default_factory=dict, name="closes")
    actions: list[ActionRecord] = field(default_factory=list, name="actions")
    final_codes: list[str] = field(default_factory=list, name="final")


def rename_keys[T](values: Mapping[str, T], renames: Mapping[str, str]) -> dict[str, T]:
    return {renames.get(code, code): value for code, value in values.items()}


def rename_events(events: list[Event], renames: Mapping[str, str]) -> list[Event]:
    return [
        (kind, renames.get(code, code), quantity, price, cost)
        for kind, code, quantity, price, cost in events
    ]
