"""What one session may trade: the account's own funds and positions, and the model's orders."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from a3c_trader.brokers.timing import TradingWindow
from a3c_trader.brokers.types import Leg, Order


class Holding(NamedTuple):
    """The account's `quantity` of one code before the session, and its trading rules."""

    quantity: float
    close: float
    purchase_cost_rate: float
    sale_cost_rate: float
    unlisted_quantity: float = 0.0
    leverage: float = 1.0

    def get_cost_rate(self, quantity: float) -> float:
        return self.purchase_cost_rate if quantity > 0 else self.sale_cost_rate


@dataclass(frozen=True)
class Mandate:
    """The inputs of one session's orders.

    Attributes:
        holdings: Each code that is held or in `targets`.
        cash: The cash now, for messages.
        equity: The equity before the session, at the closes of `holdings`.
        targets: The model's signed quantities by code, in descending priority.
        size_orders: Returns the part of `targets` that the simulator would fill at the prices by
            code. A code without a price is not traded.
    """

    window: TradingWindow
    holdings: Mapping[str, Holding]
    cash: float
    equity: float
    is_derivative: bool
    targets: Mapping[str, float]
    size_orders: Callable[[Mapping[str, float]], dict[str, float]]

    @property
    def leverage(self) -> float:
        return max((holding.leverage for holding in self.holdings.values()), default=1.0)

    def apply_fills(self, orders: Iterable[Order]) -> dict[str, float]:
        """Return the quantities by code after the fills of the session's `orders`."""
        quantities = {code: holding.quantity for code, holding in self.holdings.items()}
        for order in orders:
            if not order.is_superseded:
                quantities[order.code] = round(quantities[order.code] + order.position_change, 12)
        return quantities

    def split_order(self, code: str, quantity: float) -> dict[Leg, float]:
        """Return the parts of `quantity` that reduce and that open a position, if not 0.

        Only a derivative can be sold short, so no sale exceeds the account's own listed shares.
        """
        holding = self.holdings[code]
        sign = 1.0 if quantity > 0 else -1.0
        closing_size = min(abs(quantity), max(-sign * holding.quantity, 0.0))
        opening_size = round(abs(quantity) - closing_size, 12)
        if sign < 0 and not self.is_derivative:
            listed_size = max(holding.quantity - holding.unlisted_quantity, 0.0)
            closing_size = min(closing_size, listed_size)
            opening_size = 0.0
        sizes: dict[Leg, float] = {"reduce": closing_size, "open": opening_size}
        return {leg: sign * size for leg, size in sizes.items() if size}

    def compute_free_funds(self, orders: Sequence[Order], prices: Mapping[str, float]) -> float:
        """Return the equity less the margin at `prices`, which for shares is the cash.

        An opening order whose outcome is not certain counts as filled at its limit.
        """
        marks = {code: prices.get(code, holding.close) for code, holding in self.holdings.items()}
        quantities = {code: holding.quantity for code, holding in self.holdings.items()}
        equity = self.equity + sum(
            holding.quantity * (marks[code] - holding.close)
            for code, holding in self.holdings.items()
        )
        for order in orders:
            quantity, price, cost = order.position_change, order.price, order.cost
            if order.leg != "reduce" and (order.is_unresolved or order.state == "missing"):
                quantity, price = order.quantity, order.limit_price
                cost = abs(quantity) * price * order.cost_rate
            quantities[order.code] += quantity
            equity += quantity * (marks[order.code] - price) - cost
        return equity - sum(
            abs(quantities[code]) * marks[code] / holding.leverage
            for code, holding in self.holdings.items()
        )
