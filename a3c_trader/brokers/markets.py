"""The markets and the account settings that each broker can serve."""

from a3c_trader.brokers.kis import KIS
from a3c_trader.brokers.timing import CONTINUOUS_CALENDAR, SessionCalendar
from a3c_trader.data.calendars import KOREAN_CALENDAR
from a3c_trader.data.instruments import DERIVATIVE_MARKET_TYPES
from a3c_trader.data.prices import PriceData
from a3c_trader.data.sessions import RECENT_BAR_COUNT
from a3c_trader.data.timestamps import DAY, infer_bar_interval
from a3c_trader.settings import Settings
from a3c_trader.utils import UserError

KOREAN_MARKETS = ("krx", "krx_etf")
CRYPTO_MARKETS = ("spot", "perpetual")


def build_calendar(price_data: PriceData) -> SessionCalendar:
    dates = price_data.dates[: price_data.rows.stop][-RECENT_BAR_COUNT:]
    name = KOREAN_CALENDAR if price_data.market in KOREAN_MARKETS else CONTINUOUS_CALENDAR
    return SessionCalendar(name, dates[-1], infer_bar_interval(dates))


def validate_market(broker_name: str, price_data: PriceData, settings: Settings) -> None:
    """Raise UserError unless `broker_name` can trade `price_data` as `settings` simulate it."""
    is_korean = broker_name == KIS
    markets = KOREAN_MARKETS if is_korean else CRYPTO_MARKETS
    if price_data.market not in markets:
        raise UserError(
            f"{broker_name} trades the markets {' and '.join(markets)}, and {price_data.code} is "
            f"in {price_data.market}. Check --broker, or give --market."
        )
    calendar = build_calendar(price_data)
    if calendar.bar_interval > DAY or (is_korean and calendar.bar_interval != DAY):
        kind = "daily bars" if is_korean else "bars of a day or less"
        raise UserError(f"At {broker_name}, --mode trade needs {kind}. Train a model on those.")
    if settings.source.calendar not in (None, calendar.name):
        raise UserError(f"{broker_name} has other sessions. Give --calendar {calendar.name}.")
    account = settings.account
    if account.has_stops:
        raise UserError(
            "--mode trade places no stop orders, so the account would lack the stops that were "
            "tested. Test it with --stop_loss 0 --take_profit 0, and give those here too."
        )
    if price_data.market not in DERIVATIVE_MARKET_TYPES and account.leverage > 1:
        raise UserError("--mode trade borrows no cash. Give --leverage 1.")
    if is_korean and not account.long_only:
        raise UserError("--mode trade sells no shares short. Give --long_only.")
    if settings.broker.top_up and not (is_korean and price_data.is_late):
        raise UserError("--top_up adds kis's bars to marcap's. Give --no_top_up.")
