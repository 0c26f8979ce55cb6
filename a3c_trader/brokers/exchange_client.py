"""The construction of a ccxt client that can reach only the demo hosts, or only the live ones."""

import logging
from typing import Any

from a3c_trader.brokers.transport import REQUEST_TIMEOUT_SECONDS, RestrictedSession, get_origin
from a3c_trader.utils import UserError, format_suggestion, import_extra

OPTIONS = {
    "maxRetriesOnFailure": 0,  # ccxt would repeat an order after a timeout
    "adjustForTimeDifference": True,  # Binance rejects a clock that is one second fast
    "fetchCurrencies": False,
    "fetchMargins": False,
    "fetchOrder": {"acknowledged": True},  # Bybit finds only the last 500 orders
}


def list_origins(exchange: Any, urls: object) -> set[str]:
    """Return the origin of each URL in `urls`, which is one of ccxt's nested tables."""
    if isinstance(urls, dict):
        return {origin for value in urls.values() for origin in list_origins(exchange, value)}
    return {get_origin(exchange.implode_hostname(urls))} if isinstance(urls, str) else set()


def create_exchange(name: str, is_live: bool, is_derivative: bool) -> Any:
    """Return ccxt's client, without keys. Without `is_live`, it cannot reach a live host."""
    ccxt = import_extra("ccxt", "crypto")
    if name not in ccxt.exchanges:
        suggestion = format_suggestion(name, [*ccxt.exchanges, "kis"])
        raise UserError(f"--broker is neither kis nor an exchange of ccxt.{suggestion}")
    options = OPTIONS | {"defaultType": "swap" if is_derivative else "spot"}
    exchange = getattr(ccxt, name)({"options": options, "timeout": 1000 * REQUEST_TIMEOUT_SECONDS})
    origins = list_origins(exchange, exchange.urls["api"])
    if not is_live:
        if exchange.urls.get("demo") or exchange.urls.get("demotrading"):
            exchange.enable_demo_trading(True)
        elif exchange.urls.get("test"):
            exchange.set_sandbox_mode(True)
        origins = list_origins(exchange, exchange.urls["api"]) - origins
        if not origins:
            raise UserError(
                f"{name} has no demo host apart from its live one, so it needs --live. "
                "Begin on the demo account of an exchange that has one, such as binance."
            )
    if exchange.precisionMode != ccxt.TICK_SIZE or not exchange.has.get("fetchOrder"):
        raise UserError(f"ccxt has no tick sizes or no order lookup for {name}. Choose another.")
    exchange.session = RestrictedSession(origins)
    exchange.logger = logging.Logger(name)  # ccxt logs each request's headers at DEBUG level
    exchange.logger.disabled = True
    return exchange
