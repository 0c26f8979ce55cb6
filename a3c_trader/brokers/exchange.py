"""Spot pairs and linear perpetuals on an exchange, through ccxt."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from math import copysign, floor, inf, isclose, log10
from typing import Any

import pandas as pd
from msgspec.structs import replace

from a3c_trader.brokers.credentials import Credentials
from a3c_trader.brokers.exchange_client import create_exchange
from a3c_trader.brokers.transport import RETRY_DELAYS_SECONDS
from a3c_trader.brokers.types import (
    Balances,
    BrokerError,
    Clock,
    Order,
    OrderState,
    Quote,
    RejectedError,
)
from a3c_trader.data.providers.download import PARSE_ERRORS
from a3c_trader.data.symbol_matching import format_code_list
from a3c_trader.serialization import JsonObject
from a3c_trader.utils import UserError, import_extra

CREDENTIAL_NAMES = {"apiKey": "KEY"}  # the others are ccxt's names in upper case
REJECTION_TYPES = (
    "InvalidOrder InsufficientFunds BadRequest AuthenticationError OperationRejected NotSupported "
    "ArgumentsRequired InvalidNonce"
)
STATES: dict[str, OrderState] = {
    "closed": "filled",
    "canceled": "cancelled",
    "expired": "cancelled",
    "rejected": "rejected",
}
TRADE_LOOKBACK = pd.Timedelta(minutes=10)  # before an order, in case the clocks differ
MAX_RETRY_AFTER_SECONDS = 120.0


class RateLimitedError(RejectedError):
    """The exchange refused the call because of its rate limit."""


class NotFoundError(RejectedError):
    """The exchange has no such order."""


class ExchangeBroker:
    def __init__(
        self, name: str, credentials: Credentials, is_live: bool, clock: Clock, is_derivative: bool
    ) -> None:
        self.name = name
        self.credentials = credentials
        self.clock = clock
        self.is_derivative = is_derivative
        self.ccxt = import_extra("ccxt", "crypto")
        self.exchange = create_exchange(name, is_live, is_derivative)
        for field, is_required in self.exchange.requiredCredentials.items():
            if is_required:
                secret = credentials.read_secret(CREDENTIAL_NAMES.get(field, field.upper()))
                setattr(self.exchange, field, secret)

    def call_once(self, method: Callable[..., Any], *arguments: object) -> Any:
        self.exchange.session.clear_history()
        try:
            return method(*arguments)
        except (self.ccxt.BaseError, *PARSE_ERRORS) as error:
            reason = self.credentials.format_message(error)
            raise self.classify_error(error)(f"{type(error).__name__}: {reason}") from None

    def classify_error(self, error: Exception) -> type[BrokerError]:
        ccxt = self.ccxt
        session = self.exchange.session
        status = 0 if session.last_response is None else session.last_response.status_code
        # A method can make several requests, so its order may exist although the last one failed.
        if session.has_earlier_write or status >= 500 or isinstance(error, ccxt.DuplicateOrderId):
            return BrokerError
        if status == 429:
            return RateLimitedError
        if isinstance(error, ccxt.OrderNotFound):
            return NotFoundError
        rejection_types = tuple(getattr(ccxt, name) for name in REJECTION_TYPES.split())
        return RejectedError if isinstance(error, rejection_types) else BrokerError

    def call(self, method: Callable[..., Any], *arguments: object, is_order: bool = False) -> Any:
        """Return `method(*arguments)`, with retries. An order is repeated only after HTTP 429."""
        for delay_seconds in RETRY_DELAYS_SECONDS:
            try:
                return self.call_once(method, *arguments)
            except RateLimitedError:
                header = self.exchange.session.last_response.headers.get("Retry-After", "")
                retry_after_seconds = float(header) if header.isdigit() else 0.0
                if retry_after_seconds > MAX_RETRY_AFTER_SECONDS:
                    raise
                self.clock.sleep(max(delay_seconds, retry_after_seconds))
            except BrokerError as error:
                if is_order or isinstance(error, RejectedError):
                    raise
                self.clock.sleep(delay_seconds)
        return self.call_once(method, *arguments)

    @cached_property
    def markets(self) -> dict[str, JsonObject]:
        """The markets of the account's type, by their symbols without punctuation."""
        markets: dict[str, JsonObject] = {}
        for market in self.call(self.exchange.load_markets).values():
            if (market["swap"] and market["linear"]) if self.is_derivative else market["spot"]:
                spellings = market["symbol"], market["id"], market["base"] + market["quote"]
                markets |= dict.fromkeys(map(remove_punctuation, spellings), market)
        return markets

    def is_listed(self, code: str) -> bool:
        return remove_punctuation(code) in self.markets

    def validate_listings(self, codes: Collection[str]) -> None:
        """Require most of `codes`. A demo host, for one, lacks some contracts of the live one."""
        unlisted = [code for code in codes if not self.is_listed(code)]
        if 2 * len(unlisted) >= len(codes):
            kind = "linear perpetual" if self.is_derivative else "spot pair"
            raise UserError(
                f"{self.name} lists no {kind} {format_code_list(unlisted)}. Use ccxt's spelling, "
                "such as BTC/USDT:USDT or BTC/USDT, or give --exclude for the next signals."
            )

    def get_market(self, code: str) -> JsonObject:
        self.validate_listings([code])
        return self.markets[remove_punctuation(code)]

    def fetch_balances(self, codes: Collection[str]) -> Balances:
        self.validate_listings(codes)
        markets = {code: self.get_market(code) for code in codes if self.is_listed(code)}
        currencies = {market["quote"] for market in markets.values()}
        if len(currencies) > 1:
            raise UserError(f"The codes are quoted in {' and '.join(sorted(currencies))}. Use one.")
        totals = self.call(self.exchange.fetch_balance)["total"]
        cash = sum(totals.get(currency) or 0.0 for currency in currencies)
        if self.is_derivative:
            quantities = self.fetch_positions(markets)
        else:
            quantities = {code: totals.get(market["base"]) for code, market in markets.items()}
        return Balances(cash, {code: quantities.get(code) or 0.0 for code in codes})

    def fetch_positions(self, markets: Mapping[str, JsonObject]) -> dict[str, float]:
        """Return the signed quantity in each of `markets`, by code."""
        symbols = [market["symbol"] for market in markets.values()]
        contracts = dict.fromkeys(symbols, 0.0)
        for position in self.call(self.exchange.fetch_positions, symbols):
            if position["symbol"] in contracts:
                sign = -1 if position["side"] == "short" else 1
                contracts[position["symbol"]] += sign * abs(position["contracts"] or 0.0)
        return {
            code: convert_to_units(contracts[market["symbol"]], market)
            for code, market in markets.items()
        }

    def fetch_quote(self, code: str) -> Quote:
        if not self.is_listed(code) or (market := self.get_market(code))["active"] is False:
            return Quote(0.0, is_halted=True)
        price = self.call(self.exchange.fetch_ticker, market["symbol"])["last"] or 0.0
        limits = market["limits"]
        return Quote(
            price,
            is_halted=not price,
            min_price=limits["price"]["min"] or 0.0,
            max_price=limits["price"]["max"] or inf,
            quantity_step=convert_to_units(market["precision"]["amount"], market),
            min_quantity=convert_to_units(limits["amount"]["min"] or 0.0, market),
            min_value=limits["cost"]["min"] or 0.0,
        )

    def get_tick_size(self, code: str, price: float) -> float:
        tick_size = float(self.get_market(code)["precision"]["price"])
        if self.name == "upbit":  # ccxt lacks its table of ticks, but three digits are always on it
            return max(tick_size, float(f"1e{floor(log10(price)) - 2}"))
        return tick_size

    def fetch_buying_power(self, code: str, price: float) -> float:
        if self.is_derivative:  # the exchange itself rejects an order that exceeds its margin
            return inf
        free_balances = self.call(self.exchange.fetch_balance)["free"]
        return float(free_balances.get(self.get_market(code)["quote"]) or 0.0)

    def validate_codes(
        self, codes: Collection[str], date: str, leverage: float, own_orders: Sequence[Order]
    ) -> None:
        symbols = [self.get_market(code)["symbol"] for code in codes if self.is_listed(code)]
        if self.is_derivative and symbols:
            self.validate_margin_settings(symbols, leverage)
        client_ids = {order.client_id for order in own_orders}
        conflicts = [
            symbol
            for symbol in symbols
            if any(
                row["clientOrderId"] not in client_ids
                for row in self.call(self.exchange.fetch_open_orders, symbol)
            )
        ]
        if conflicts:
            raise UserError(
                f"{self.name} has open orders in {format_code_list(conflicts)} that this account "
                "did not send. Cancel them, or give the account a sub-account of its own."
            )

    def validate_margin_settings(self, symbols: list[str], leverage: float) -> None:
        """Require what the simulator assumes: one position for each symbol, on cross margin."""
        exchange = self.exchange
        has_position_mode = exchange.has.get("fetchPositionMode")
        if has_position_mode and self.call(exchange.fetch_position_mode, symbols[0])["hedged"]:
            raise UserError(f"The account is in hedge mode. Set one-way mode at {self.name}.")
        rows = []
        if exchange.has.get("fetchLeverages"):
            rows = list(self.call(exchange.fetch_leverages, symbols).values())
        elif exchange.has.get("fetchLeverage"):
            rows = [self.call(exchange.fetch_leverage, symbol) for symbol in symbols]
        for row in rows:
            if row["marginMode"] == "isolated":
                raise UserError(
                    f"{row['symbol']} is on isolated margin, which is liquidated sooner than was "
                    f"tested. Set cross margin at {self.name}."
                )
            exchange_leverage = min(row["longLeverage"] or inf, row["shortLeverage"] or inf)
            if exchange_leverage < leverage:
                raise UserError(
                    f"{row['symbol']} has a leverage of {exchange_leverage:g} at {self.name}, "
                    f"and the account {leverage:g}. Raise it there, or lower --leverage."
                )

    def submit_order(self, order: Order) -> str:
        market = self.get_market(order.code)
        parameters: JsonObject = {"clientOrderId": order.client_id}
        if self.is_derivative and order.leg == "reduce":
            parameters["reduceOnly"] = True
        if self.supports_immediate_orders:  # so that nothing rests if the process is killed
            parameters["timeInForce"] = "IOC"
        reply = self.call(
            self.exchange.create_order,
            market["symbol"],
            "limit",
            "buy" if order.quantity > 0 else "sell",
            round(abs(order.quantity) / (market["contractSize"] or 1.0), 12),
            order.limit_price,
            parameters,
            is_order=True,
        )
        if not reply["id"]:
            raise BrokerError(f"{self.name} replied without an order id.")
        return str(reply["id"])

    @property
    def supports_immediate_orders(self) -> bool:
        with contextlib.suppress(KeyError, TypeError):
            features = self.exchange.features
            section = features["swap"]["linear"] if self.is_derivative else features["spot"]
            return bool(section["createOrder"]["timeInForce"]["IOC"])
        return False

    def cancel_order(self, order: Order) -> None:
        symbol = self.get_market(order.code)["symbol"]
        self.call(self.exchange.cancel_order, order.broker_id, symbol, is_order=True)

    def fetch_orders(self, orders: Sequence[Order], own_orders: Sequence[Order]) -> list[Order]:
        found_orders = []
        for order in orders:
            with contextlib.suppress(NotFoundError):
                found_orders.append(self.fetch_order(order))
        return found_orders

    def fetch_order(self, order: Order) -> Order:
        exchange = self.exchange
        market = self.get_market(order.code)
        if order.broker_id:
            row = self.call(exchange.fetch_order, order.broker_id, market["symbol"])
        else:
            method = exchange.fetch_order_with_client_order_id
            row = self.call(method, order.client_id, market["symbol"])
            if row["clientOrderId"] != order.client_id:
                raise BrokerError(
                    f"{self.name} cannot look up {order.describe()}. Cancel it if it is open, "
                    "and state the account with --holdings and --cash."
                )
        quantity = convert_to_units(row["filled"] or 0.0, market)
        price = row["average"] or 0.0
        state = STATES.get(row["status"], "open")
        if state == "filled" and not isclose(quantity, abs(order.quantity)):
            state = "cancelled"  # some exchanges call an expired order closed
        if quantity and not price:
            raise BrokerError(f"{self.name} states no price for {order.describe()}.")
        order = replace(
            order,
            broker_id=str(row["id"]),
            state=state,
            filled_quantity=copysign(quantity, order.quantity) + 0.0,
            price=price,
        )
        return self.add_fees(order, row) if quantity and state != "open" else order

    def add_fees(self, order: Order, row: JsonObject) -> Order:
        """Return `order` with the fees of its `row` or its trades, if they can be valued."""
        market = self.get_market(order.code)
        fees = [fee for fee in row["fees"] or () if fee["cost"] is not None]
        if not fees and self.exchange.has.get("fetchMyTrades"):
            start_ms = int((pd.Timestamp(order.sent_at) - TRADE_LOOKBACK).timestamp() * 1000)
            trades = self.call(self.exchange.fetch_my_trades, market["symbol"], start_ms)
            trades = [trade for trade in trades if trade["order"] == row["id"]]
            if isclose(sum(trade["amount"] for trade in trades), row["filled"]):
                fees = [fee for trade in trades for fee in trade["fees"] if fee["cost"] is not None]
        quote_fees = [fee["cost"] for fee in fees if fee["currency"] == market["quote"]]
        base_fees = [
            fee["cost"] for fee in fees if market["spot"] and fee["currency"] == market["base"]
        ]
        if not (quote_fees or base_fees):
            return order
        return replace(order, stated_fee=sum(quote_fees, 0.0), fee_quantity=sum(base_fees, 0.0))


def convert_to_units(amount: float, market: JsonObject) -> float:
    """Convert ccxt's `amount`, which counts contracts for a derivative, to units of the asset."""
    return float(round(amount * (market["contractSize"] or 1.0), 12))


def remove_punctuation(code: str) -> str:
    return "".join(filter(str.isalnum, code.upper()))
