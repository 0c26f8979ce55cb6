"""One session's orders: check them, reduce positions, and open others with the funds released."""

import logging
import uuid
from collections.abc import Iterable, Mapping
from math import copysign

import pandas as pd
from msgspec.structs import replace

from a3c_trader.backtesting.prediction import format_decimal
from a3c_trader.brokers import checks
from a3c_trader.brokers.mandate import Mandate
from a3c_trader.brokers.order_journal import SessionRecord
from a3c_trader.brokers.tracker import OrderTracker
from a3c_trader.brokers.types import Leg, Order, Quote, round_to_step
from a3c_trader.console import format_table
from a3c_trader.settings.broker import BrokerSettings
from a3c_trader.utils import RunError

log = logging.getLogger("a3c_trader")

QUOTE_TTL = pd.Timedelta(seconds=30)


class SessionExecutor:
    """Carries out `mandate`. Another executor can resume it at any step, from the journal."""

    def __init__(self, mandate: Mandate, tracker: OrderTracker, settings: BrokerSettings) -> None:
        self.mandate = mandate
        self.window = mandate.window
        self.tracker = tracker
        self.broker = tracker.broker
        self.journal = tracker.journal
        self.clock = tracker.clock
        self.settings = settings
        self.quotes: dict[str, Quote] = {}
        self.quote_times: dict[str, pd.Timestamp] = {}
        self.buying_power: float | None = None  # the broker's, less the orders sent since
        self.omissions: dict[str, str] = {}  # why a code's order was cut or not sent

    @property
    def orders(self) -> list[Order]:
        return self.journal.list_session_orders(self.window.date)

    def find_order(self, code: str, leg: Leg) -> Order | None:
        return self.journal.orders.get((self.window.date, code, leg))

    def is_sendable(self, code: str, leg: Leg) -> bool:
        return self.tracker.is_sendable((self.window.date, code, leg))

    def validate_balances(self) -> None:
        unfilled_codes = [order.code for order in self.journal.list_unfilled_orders()]
        if codes := list(dict.fromkeys([*self.mandate.holdings, *unfilled_codes])):
            balances = self.broker.fetch_balances(codes)
            checks.reconcile_positions(self.mandate, self.journal, balances.quantities)
            if not self.journal.list_unresolved_orders():
                checks.validate_cash(self.mandate, balances.cash)

    def prepare_orders(self) -> dict[str, dict[Leg, float]]:
        """Run the checks, and log and return the legs of each code's order."""
        self.tracker.validate_not_stopped()
        self.validate_balances()
        if codes := list(self.mandate.targets):
            self.broker.validate_codes(codes, self.window.date, self.mandate.leverage, self.orders)
        self.refresh_quotes(codes)
        checks.validate_quotes(self.mandate, self.quotes, self.settings.max_gap)
        plan = self.plan_orders()
        rows = [
            [
                code,
                "buy" if quantity > 0 else "sell",
                format_decimal(abs(quantity)),
                format_decimal(self.compute_limit_price(code, quantity, self.settings.limit_band)),
            ]
            for code, legs in plan.items()
            for leg, quantity in legs.items()
            if self.is_sendable(code, leg)
        ]
        table = format_table(["Code", "Order", "Quantity", "Limit"], rows) if rows else " none."
        log.info(f"\nOrders for the broker, in the session of {self.window.date}:{table}")
        return plan

    def execute_orders(self) -> None:
        window = self.window
        if self.clock.get_time() < window.start_time:
            log.info("Waiting for the opening auction.")
        self.tracker.wait_until(window.start_time)
        plan = self.prepare_orders()
        record = SessionRecord(window.date, str(window.deadline), dict(self.mandate.targets))
        if window.date not in self.journal.sessions:
            self.journal.append_record(record)
        self.reduce_positions(plan)
        if plan:
            self.tracker.wait_until(window.open_time)
        if codes := [order.code for order in self.orders if order.state == "premature"]:
            self.refresh_quotes(codes)
            self.reduce_positions(self.plan_orders())
        self.tracker.settle_orders()
        self.refresh_quotes(
            code
            for code, quantity in self.mandate.targets.items()
            if "open" in self.mandate.split_order(code, quantity)
        )
        for code, legs in self.plan_orders().items():
            if "open" in legs:
                self.open_position(code, legs)
        self.tracker.settle_orders()
        is_complete = not self.omissions and all(order.state == "filled" for order in self.orders)
        self.journal.append_record(replace(record, is_finished=True, is_complete=is_complete))

    def report_failures(self) -> None:
        """Log the omitted orders, and raise RunError if the broker did not take every other."""
        for code, reason in self.omissions.items():
            log.warning(f"{code} was not traded as planned: {reason}.")
        failed_orders = [o for o in self.orders if o.state not in ("filled", "cancelled")]
        if failed_orders:
            raise RunError(
                f"The broker did not take {len(failed_orders):,} of the orders, such as "
                f"{failed_orders[0].describe()}. {failed_orders[0].message}"
            )

    def refresh_quotes(self, codes: Iterable[str]) -> None:
        """Fetch the quotes of `codes`, unless they are recent and follow the open."""
        min_time = max(self.clock.get_time() - QUOTE_TTL, self.window.open_time)
        for code in codes:
            if code not in self.quotes or self.quote_times[code] < min_time:
                self.quote_times[code] = self.clock.get_time()
                self.quotes[code] = self.broker.fetch_quote(code)

    def get_prices(self) -> dict[str, float]:
        """Return the quoted price of each code that can be traded."""
        prices = {}
        for code, quote in self.quotes.items():
            close = self.mandate.holdings[code].close
            if quote.is_halted:
                self.omissions[code] = "it is halted or not listed"
            elif checks.is_far_from_close(quote, close, self.settings.max_gap):
                self.omissions[code] = "its price has moved beyond --max_gap"
            else:
                prices[code] = quote.price
        return prices

    def plan_orders(self) -> dict[str, dict[Leg, float]]:
        """Return the legs that the simulator would fill at the quotes, if they pass the caps."""
        prices = self.get_prices()
        for order in self.orders:
            if order.leg == "reduce" and order.filled_quantity and order.code in prices:
                prices[order.code] = order.price
        quantities = self.mandate.size_orders(prices)
        plan = {
            code: self.mandate.split_order(code, quantity) for code, quantity in quantities.items()
        }
        order_values = [
            (code, abs(quantity) * prices[code])
            for code, legs in plan.items()
            for quantity in legs.values()
        ]
        holdings = self.mandate.holdings
        position_count = max(
            sum(bool(holding.quantity) for holding in holdings.values()),
            sum(bool(holdings[code].quantity + quantities.get(code, 0.0)) for code in holdings),
        )
        earlier_value = sum(
            abs(order.filled_quantity) * order.price
            for order in self.journal.orders.values()
            if order.session[:10] == self.window.date[:10] and order.session != self.window.date
        )
        checks.validate_caps(
            self.mandate, order_values, position_count, earlier_value, self.settings
        )
        return plan

    def compute_limit_price(self, code: str, quantity: float, band: float) -> float:
        """Return the furthest price on the tick grid that is within `band` of the quote."""
        quote = self.quotes[code]
        price = quote.price * (1 + copysign(band, quantity))
        price = min(max(price, quote.min_price), quote.max_price)
        return round_to_step(price, self.broker.get_tick_size(code, price), is_upward=quantity < 0)

    def send_order(self, code: str, leg: Leg, quantity: float, limit_price: float) -> bool:
        """Send `quantity` in whole steps, and return whether that reaches the broker's minimum."""
        quote = self.quotes[code]
        size = round_to_step(abs(quantity), quote.quantity_step)
        is_exempt = self.mandate.is_derivative and leg == "reduce"  # or it could never be closed
        is_below_min_value = size * min(limit_price, quote.price) < quote.min_value
        if not size or size < quote.min_quantity or (is_below_min_value and not is_exempt):
            return False
        order = Order(
            session=self.window.date,
            code=code,
            leg=leg,
            quantity=copysign(size, quantity),
            limit_price=limit_price,
            cost_rate=self.mandate.holdings[code].get_cost_rate(quantity),
            sent_at=f"{self.clock.get_time():%Y-%m-%dT%H:%M:%SZ}",
            client_id=f"a{uuid.uuid4().hex[:23]}",
        )
        self.tracker.send_order(order)
        if self.buying_power is not None and leg != "reduce":
            self.buying_power -= size * limit_price * (1 + order.cost_rate)
        return True

    def reduce_positions(self, plan: Mapping[str, Mapping[Leg, float]]) -> None:
        for code, legs in plan.items():
            if "reduce" in legs and self.is_sendable(code, "reduce"):
                quantity = legs["reduce"]
                limit_price = self.compute_limit_price(code, quantity, self.settings.limit_band)
                if not self.send_order(code, "reduce", quantity, limit_price):
                    self.omissions[code] = "its order is below the broker's minimum"

    def get_available_funds(self, code: str) -> float:
        """Return the account's free funds, up to the broker's buying power."""
        if self.buying_power is None:
            self.buying_power = self.broker.fetch_buying_power(code, self.quotes[code].price)
        free_funds = self.mandate.compute_free_funds(self.orders, self.get_prices())
        return max(min(free_funds, self.buying_power), 0.0)

    def release_funds(self) -> None:
        """Settle the open orders, which reserve funds at their limit prices."""
        if self.journal.list_unresolved_orders():
            self.tracker.settle_orders()
            self.buying_power = None

    def compute_unit_outlay(self, code: str, quantity: float, price: float) -> float:
        """Return the free funds that one unit of `quantity` uses up if it fills at `price`."""
        holding = self.mandate.holdings[code]
        quoted_price = self.quotes[code].price
        cost = max(price, quoted_price) * holding.get_cost_rate(quantity)
        return quoted_price / holding.leverage + abs(price - quoted_price) + cost

    def open_position(self, code: str, legs: Mapping[Leg, float]) -> None:
        """Send what the funds cover at the usual limit, and then the rest at a tighter one."""
        quantity = legs["open"]
        closing_order = self.find_order(code, "reduce")
        if "reduce" in legs and not (closing_order and closing_order.state == "filled"):
            self.omissions[code] = "its opposite position is not closed"
            return
        if self.find_order(code, "remainder"):
            return
        if not self.find_order(code, "open"):
            limit_price = self.compute_limit_price(code, quantity, self.settings.limit_band)
            unit_outlay = self.compute_unit_outlay(code, quantity, limit_price)
            if abs(quantity) * unit_outlay > self.get_available_funds(code):
                self.release_funds()
            size = min(abs(quantity), self.get_available_funds(code) / unit_outlay)
            self.send_order(code, "open", copysign(size, quantity), limit_price)
        first_order = self.find_order(code, "open")
        remaining_size = abs(quantity) - (abs(first_order.quantity) if first_order else 0.0)
        if round_to_step(remaining_size, self.quotes[code].quantity_step) > 0:
            self.open_remainder(code, copysign(remaining_size, quantity))
        elif not first_order:
            self.omissions[code] = "its order is below the broker's minimum"

    def open_remainder(self, code: str, quantity: float) -> None:
        self.release_funds()
        first_order = self.find_order(code, "open")
        if first_order and first_order.state != "filled":
            return
        quote = self.quotes[code]
        funds = self.get_available_funds(code)
        unit_outlay = self.compute_unit_outlay(code, quantity, quote.price)
        size = round_to_step(min(abs(quantity), funds / unit_outlay), quote.quantity_step)
        if size < round_to_step(abs(quantity), quote.quantity_step):
            self.omissions[code] = "the funds do not cover its whole order"
        if size:
            cost_rate = self.mandate.holdings[code].get_cost_rate(quantity)
            affordable_band = (funds / size - unit_outlay) / (1 + cost_rate) / quote.price
            band = min(max(affordable_band, 0.0), self.settings.limit_band)
            limit_price = self.compute_limit_price(code, quantity, band)
            if not self.send_order(code, "remainder", copysign(size, quantity), limit_price):
                self.omissions[code] = "its order, or the rest of it, is below the broker's minimum"
