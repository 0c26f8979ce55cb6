"""The bars and funding rates that the archive has not published yet, from Binance's API."""

import time
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from a3c_trader.data.providers.binance.archive import is_perpetual
from a3c_trader.data.providers.binance.request import (
    MINUTE_MS,
    BarRequest,
    ProgressCallback,
    format_month,
    parse_period,
)
from a3c_trader.data.providers.binance.store import FUNDING, Store
from a3c_trader.data.providers.binance.table import sum_funding_rates
from a3c_trader.data.providers.ccxt_client import MAX_PAGE_SIZE, ExchangeClient
from a3c_trader.data.providers.download import ServiceUnavailableError
from a3c_trader.data.providers.paging import SECOND_MS
from a3c_trader.serialization import JsonObject

EXCHANGE_NAME = "binanceusdm"  # unlike ccxt's `binance`, it loads only the USD-M markets
FUNDING_REQUEST_SECONDS = 0.65  # the endpoint allows 500 requests in 5 minutes, unknown to ccxt


class ApiTopUp:
    def __init__(
        self, store: Store, request: BarRequest, report_progress: ProgressCallback
    ) -> None:
        self.store = store
        self.request = request
        self.report_progress = report_progress
        self.client = ExchangeClient(EXCHANGE_NAME, "BTC/USDT:USDT")  # each request sets its symbol
        self.next_funding_time = 0.0  # by `time.monotonic`

    def fetch_live_markets(self) -> dict[str, JsonObject]:
        """Return ccxt's market structure of each perpetual that is trading, by Binance's symbol."""
        markets = self.client.send_request(self.client.exchange.load_markets).values()
        live_markets = {
            market["id"]: market
            for market in markets
            if market["swap"] and market["active"] and is_perpetual(market["id"])
        }
        if not live_markets:
            raise ServiceUnavailableError(f"{EXCHANGE_NAME} lists no perpetual that is trading.")
        return live_markets

    def update_bars(self, markets: Mapping[str, JsonObject], complete_stop_ms: int) -> None:
        """Extend the bars of `markets`. Those before `complete_stop_ms` are known to be final."""
        request = self.request
        for index, (symbol, market) in enumerate(markets.items()):
            self.report_progress(index / len(markets), "downloading the latest bars")
            times = self.store.read_rows(request.interval, symbol)[:, 0]
            if len(times) and min(times[-1] + request.bar_ms, complete_stop_ms) >= request.stop_ms:
                continue
            # The last stored bar is requested again, in case a fast clock stored it too early.
            start_ms = int(times[-1]) if len(times) else self.estimate_listing_time(market)
            self.client.symbol = market["symbol"]
            pages = self.client.create_bar_feed(request.interval).iterate_pages(
                start_ms, request.stop_ms - request.bar_ms + SECOND_MS, skip_empty_days=False
            )
            for *_, rows in pages:
                bars = np.array(rows, float).reshape(-1, 6)
                self.store.add_rows(request.interval, symbol, bars[np.isfinite(bars).all(1)])

    def estimate_listing_time(self, market: JsonObject) -> int:
        """Return a time before the first bar of `market`, which has no monthly file yet."""
        request = self.request
        start_ms = max(market["created"] or 0, parse_period(format_month(request.now_ms), -2))
        return start_ms - start_ms % request.bar_ms

    def update_funding(
        self, markets: Mapping[str, JsonObject], start_ms: int, repair_ms: int
    ) -> None:
        """Store the rates of all contracts from `start_ms` on, in a few shared requests.

        Each of `markets` that still lacks rates after `repair_ms` gets a request of its own.
        """
        self.fetch_funding(None, start_ms)
        for symbol, market in markets.items():
            times = self.store.read_rows(self.request.interval, symbol)[:, 0]
            times = times[(times >= repair_ms) & (times < self.request.stop_ms)]
            payments = self.store.read_rows(FUNDING, symbol)
            _, is_missing = sum_funding_rates(times, self.request.bar_ms, payments)
            if is_missing.any():
                self.fetch_funding(market["symbol"], int(times[is_missing][0]))

    def fetch_funding(self, ccxt_symbol: str | None, start_ms: int) -> None:
        """Store the rates of `ccxt_symbol`, or else of every contract, from `start_ms` on."""
        end_ms = self.request.stop_ms + MINUTE_MS  # a payment is stamped a little late
        page_start_ms = start_ms
        while page_start_ms <= end_ms:
            fraction = (page_start_ms - start_ms) / (end_ms - start_ms + 1)
            self.report_progress(fraction, "downloading the latest funding")
            time.sleep(max(self.next_funding_time - time.monotonic(), 0))
            self.next_funding_time = time.monotonic() + FUNDING_REQUEST_SECONDS
            payments = self.client.send_request(
                self.client.exchange.fetch_funding_rate_history,
                *(ccxt_symbol, page_start_ms, MAX_PAGE_SIZE, {"until": end_ms}),
            )
            rows_by_symbol = defaultdict(list)
            for payment in payments:
                symbol = payment["info"].get("symbol", "")
                if is_perpetual(symbol) and payment["fundingRate"] is not None:
                    rows_by_symbol[symbol].append([payment["timestamp"], payment["fundingRate"]])
            for symbol, rows in rows_by_symbol.items():
                self.store.add_rows(FUNDING, symbol, np.array(rows))
            if len(payments) < MAX_PAGE_SIZE:
                return
            # A page can end among the contracts that pay at one time, so that time is repeated.
            page_start_ms = max(payments[-1]["timestamp"], page_start_ms + 1)
