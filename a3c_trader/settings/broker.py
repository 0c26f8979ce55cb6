"""The broker of --mode trade, and the limits on its orders."""

import re
from dataclasses import dataclass

from a3c_trader.settings.options import SettingGroup, declare_option
from a3c_trader.utils import UserError


@dataclass(frozen=True)
class BrokerSettings(SettingGroup):
    title = "Your broker"
    used_by = "trade"

    broker: str | None = declare_option(None, "kis, or ccxt's id of an exchange", is_common=True)
    submit: bool = declare_option(False, "send the orders, not only print them", is_common=True)
    live: bool = declare_option(False, "trade real money, not the demo account", is_common=True)
    limit_band: float = declare_option(
        0.03, "distance of an order's limit from the quote, as a fraction", bounds=(0, 0.3)
    )
    max_gap: float = declare_option(
        0.3, "largest distance of a quote from the last close, as a fraction", bounds=(0.001, 10)
    )
    max_order_value: float | None = declare_option(
        None, "cap on one order's value (default: from the equity)", bounds=(1e-6, 1e15)
    )
    max_daily_value: float | None = declare_option(
        None, "cap on the value of a day's orders (default: from the equity)", bounds=(1e-6, 1e15)
    )
    call_rate: float = declare_option(1.0, "most calls a second to kis", bounds=(0.1, 18))
    top_up: bool = declare_option(
        False, "add the sessions that the prices lack from kis's daily bars", used_by="portfolio"
    )

    def validate_values(self) -> None:
        if self.broker is None:
            return
        self.set_normalized("broker", self.broker.lower())
        # The value is not repeated, because it may be a key that was pasted by mistake.
        if not re.fullmatch(r"[a-z0-9]{2,24}", self.broker):
            raise UserError("--broker takes kis, or ccxt's id of an exchange, such as binance.")
