"""Selection of the provider for a ticker (Yahoo Finance or a crypto exchange) or a --universe."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from a3c_trader.data.funding import DEFAULT_FUNDING_INTERVAL, detect_payment_gaps
from a3c_trader.data.providers.download import DateRange, DownloadCache, read_cached_frame
from a3c_trader.data.providers.exchange import download_pair, validate_linear_contract
from a3c_trader.data.providers.yahoo import download_yahoo_bars
from a3c_trader.data.symbol_matching import standardize_share_class
from a3c_trader.data.timestamps import DAY
from a3c_trader.settings import Settings
from a3c_trader.utils import UserError, sanitize_file_name


def get_download_directory(settings: Settings) -> Path:
    return Path(settings.run.home, "data", "downloads")


def download_universe(
    settings: Settings, date_range: DateRange, report_progress: Callable[[float, str], None]
) -> list[Path]:
    """Update the price files of --universe krx to cover `date_range`, and return them."""
    # Deferred, because most runs need no HTTP client.
    from a3c_trader.data.providers.marcap import download_marcap

    return download_marcap(get_download_directory(settings) / "krx", date_range, report_progress)


def download_prices(
    settings: Settings, code: str, date_range: DateRange
) -> tuple[Path, Path | None, bool]:
    """Update the cache of `code` to cover `date_range`.

    Return the path of its bars, the path of its funding rates if any, and whether it is a fund.
    """
    code = standardize_share_class(code.upper())
    interval = settings.source.interval
    # In a portfolio, a code with stale bars would be treated as halted.
    allow_stale = not settings.scope.combines_codes
    cache_directory = get_download_directory(settings)
    stem = f"{sanitize_file_name(code)}.{interval}"
    if "/" not in code:
        cache = DownloadCache(cache_directory, stem, interval)
        # Download the full history, because each dividend changes all earlier adjusted prices.
        cache.refresh_files(
            date_range, lambda: download_yahoo_bars(code, cache), lambda: True, allow_stale
        )
        return cache.bars_path, None, cache.metadata["is_fund"]

    validate_linear_contract(code)
    exchange_name = settings.source.exchange
    include_funding = ":" in code and not settings.source.funding
    cache = DownloadCache(cache_directory, f"{stem}.{sanitize_file_name(exchange_name)}", interval)
    cache.refresh_files(
        date_range,
        lambda: download_pair(code, exchange_name, date_range, cache, include_funding),
        lambda: not include_funding or has_complete_funding(cache, *date_range),
        allow_stale,
    )
    if include_funding and read_payment_times(cache).empty:
        raise UserError(
            f"No funding rates of {code} were received from {exchange_name} for these dates. "
            "Use later dates, another --exchange, or a --funding file."
        )
    return cache.bars_path, cache.funding_path if include_funding else None, False


def read_payment_times(cache: DownloadCache) -> pd.DatetimeIndex:
    path = cache.funding_path
    return read_cached_frame(path).index if path.exists() else pd.DatetimeIndex([])


def has_complete_funding(cache: DownloadCache, start: str | None, end: str | None) -> bool:
    """Return whether the funding rates in `cache` cover `start` to `end` without gaps.

    Rates that are still missing after a download are reported when funding is applied to the bars.
    """
    payment_times = read_payment_times(cache).round("min")
    start_time = pd.Timestamp(max(cache.metadata["first"], start or ""))
    stop_time = pd.Timestamp(cache.metadata["next"])
    if end:
        stop_time = min(stop_time, pd.Timestamp(end) + DAY)
    if (
        payment_times.empty
        or payment_times[0] > start_time + DAY + DEFAULT_FUNDING_INTERVAL
        or payment_times[-1] < stop_time - DEFAULT_FUNDING_INTERVAL
    ):
        return False
    is_in_range = (payment_times[1:] > start_time) & (payment_times[:-1] < stop_time)
    return not (detect_payment_gaps(payment_times) & is_in_range).any()
