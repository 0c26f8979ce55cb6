"""The `Broker` protocol, and the orders, quotes and errors that cross it."""

import time
from collections.abc import Collection, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from math import inf
from typing import Literal, NamedTuple, Protocol

import pandas as pd
from msgspec import Struct, field

from a3c_trader.data.providers import download
from a3c_trader.utils import RunError

STEP_TOLERANCE = Decimal("1e-7")  # in steps, for floating-point error

# "reduce" moves a position toward 0, and "open" away from it. "remainder" is the part of an opening
# order that the cash covers only at a tighter limit.
type Leg = Literal["reduce", "open", "remainder"]
# "unconfirmed" is journaled and may have been sent. "missing" was never found at the broker.
# "premature" was rejected because the broker takes no orders before the open.
type OrderState = Literal[
    "unconfirmed", "open", "filled", "cancelled", "rejected", "premature", "missing"
]
type OrderKey = tuple[str, str, Leg]


class BrokerError(RunError):
    """A call failed. If it was an order, the broker may have accepted it nevertheless."""


class RejectedError(BrokerError):
    """The broker has stated that it did not carry out the call."""


class PrematureOrderError(RejectedError):
    """The broker takes no orders before the open."""


class Order(Struct, frozen=True, omit_defaults=True, tag="order"):
    """A limit order. Quantities are signed, and a session has at most one for each code and leg.

    Attributes:
        session: The date of the bar in which it trades.
        cost_rate: The fee and tax by the account's settings, as a fraction of the value.
        price: The mean price of `filled_quantity`.
        stated_fee: The fee in the account's currency, if the broker states it.
        fee_quantity: The fee that the broker took from the position instead.
        is_superseded: Whether a correction of the account includes its fill.
        open_price: The open of its bar. This and the simulated values are set once that is known.
    """

    session: str = field(name="session")
    code: str = field(name="code")
    leg: Leg = field(name="leg")
    quantity: float = field(name="quantity")
    limit_price: float = field(name="limit")
    cost_rate: float = field(name="cost_rate")
    sent_at: str = field(name="sent_at")
    client_id: str = field(name="client_id")
    state: OrderState = field(default="unconfirmed", name="state")
    broker_id: str | None = field(default=None, name="broker_id")
    filled_quantity: float = field(default=0.0, name="filled")
    price: float = field(default=0.0, name="price")
    stated_fee: float | None = field(default=None, name="fee")
    fee_quantity: float = field(default=0.0, name="fee_quantity")
    message: str = field(default="", name="message")
    is_superseded: bool = field(default=False, name="superseded")
    open_price: float | None = field(default=None, name="open")
    simulated_price: float | None = field(default=None, name="simulated_price")
    simulated_cost: float | None = field(default=None, name="simulated_cost")

    @property
    def key(self) -> OrderKey:
        return self.session, self.code, self.leg

    @property
    def is_unresolved(self) -> bool:
        return self.state in ("unconfirmed", "open")

    @property
    def position_change(self) -> float:
        return round(self.filled_quantity - self.fee_quantity, 12)

    @property
    def cost(self) -> float:
        """The fee and tax in the account's currency: as stated, or else by `cost_rate`."""
        if self.stated_fee is None:
            return abs(self.filled_quantity) * self.price * self.cost_rate
        return self.stated_fee + self.fee_quantity * self.price

    def describe(self) -> str:
        side = "buy" if self.quantity > 0 else "sell"
        return f"the order of {self.session} to {side} {abs(self.quantity):,.12g} {self.code}"


class Quote(NamedTuple):
    """The last `price` of a code, and the bounds on an order in it."""

    price: float
    is_halted: bool = False
    min_price: float = 0.0
    max_price: float = inf
    quantity_step: float = 1.0
    min_quantity: float = 0.0
    min_value: float = 0.0


class Balances(NamedTuple):
    """The `cash` and the `quantities` by code of the whole account, managed or not."""

    cash: float
    quantities: dict[str, float]


class Broker(Protocol):
    """One account at a broker. Codes are the journal's, and quantities are in units of the asset.

    A method that fails raises `BrokerError`, or `UserError` if the user must change something.
    """

    def fetch_balances(self, codes: Collection[str]) -> Balances:
        """Return the cash, and the position in each of `codes`."""

    def fetch_quote(self, code: str) -> Quote: ...

    def get_tick_size(self, code: str, price: float) -> float:
        """Return the price grid at `price`, after `fetch_quote(code)`."""

    def fetch_buying_power(self, code: str, price: float) -> float:
        """Return the value of `code` that can be bought without borrowing."""

    def validate_codes(
        self, codes: Collection[str], date: str, leverage: float, own_orders: Sequence[Order]
    ) -> None:
        """Raise UserError if the account's settings or other orders conflict with `codes`.

        `own_orders` are those of the session on `date`.
        """

    def submit_order(self, order: Order) -> str:
        """Send `order`, and return its `broker_id`. `RejectedError` means that none exists."""

    def cancel_order(self, order: Order) -> None: ...

    def fetch_orders(self, orders: Sequence[Order], own_orders: Sequence[Order]) -> list[Order]:
        """Return the current state of those `orders` that the broker has.

        `own_orders` are all orders of their sessions, whose ids cannot belong to another.
        """


class Clock:
    """The time, as naive UTC. Tests replace `sleep` and `download.get_utc_now`."""

    def get_time(self) -> pd.Timestamp:
        return download.get_utc_now()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def get_seconds_until(self, timestamp: pd.Timestamp) -> float:
        return (timestamp - self.get_time()).total_seconds()


def round_to_step(value: float, step: float, is_upward: bool = False) -> float:
    """Return the nearest multiple of `step` below `value`, or with `is_upward` above it."""
    decimal_step = Decimal(str(step))
    step_count = Decimal(str(value)) / decimal_step
    if is_upward:
        return float((step_count - STEP_TOLERANCE).to_integral(ROUND_CEILING) * decimal_step)
    return float((step_count + STEP_TOLERANCE).to_integral(ROUND_FLOOR) * decimal_step)
