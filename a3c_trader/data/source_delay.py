"""The default of --delay for a source that publishes its bars late."""

import logging
from collections.abc import Sequence

from a3c_trader.data.prices import PriceData
from a3c_trader.settings import Settings

log = logging.getLogger("a3c_trader")

LATE_SOURCE_DELAY = 1  # in bars


def apply_source_delay(settings: Settings, price_data: Sequence[PriceData]) -> Settings:
    """Return `settings` with the --delay at which orders from `price_data` can be placed.

    Call this only without a saved model, whose own delay takes precedence like an explicit one.
    """
    is_default = "delay" not in settings.explicit_names and settings.run.mode != "data"
    delay = max((prices.archive_delay for prices in price_data), default=0)
    reason = "Binance's archive publishes each day's bars on the next day"
    if any(prices.is_late for prices in price_data):
        delay = LATE_SOURCE_DELAY
        reason = "marcap publishes each bar a session late"
    if not (is_default and delay):
        return settings
    log.info(
        f"Using --delay {delay}, because {reason}. "
        "Give --delay 0 if you will trade from a timelier source."
    )
    return settings.with_values(delay=delay)
