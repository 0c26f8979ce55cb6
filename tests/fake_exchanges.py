"""Fake HTTP APIs of Binance, Bybit, OKX and Upbit, each with that exchange's pagination."""

import json
from urllib.parse import parse_qsl, urlsplit

import pandas as pd
import requests

INTERVALS_BY_FREQUENCY = {
    "min": ("1m", "1", "minutes/1"),
    "h": ("1h", "60", "1H", "minutes/60"),
    "4h": ("4h", "240", "4H", "minutes/240"),
    "D": ("1d", "D", "1Dutc", "days"),
    "W-MON": ("1w", "W", "1Wutc", "weeks"),
    "MS": ("1M", "M", "1Mutc", "months"),
}
FREQUENCY_BY_INTERVAL = {
    name: frequency for frequency, names in INTERVALS_BY_FREQUENCY.items() for name in names
}
OHLCV = ["100", "101", "99", "100", "5000000"]
BINANCE_MARKET = {
    "symbol": "BTCUSDT",
    "pair": "BTCUSDT",
    "contractType": "PERPETUAL",
    "status": "TRADING",
}
BINANCE_MARKET |= {"baseAsset": "BTC", "quoteAsset": "USDT", "marginAsset": "USDT", "filters": []}
BINANCE_MARKET |= {"deliveryDate": 4133404800000, "orderTypes": ["MARKET"]}
BYBIT_MARKET = {"symbol": "BTCUSDT", "contractType": "LinearPerpetual", "status": "Trading"}
BYBIT_MARKET |= {
    "baseCoin": "BTC",
    "quoteCoin": "USDT",
    "settleCoin": "USDT",
    "fundingInterval": 480,
}
OKX_MARKET = {"instId": "BTC-USDT-SWAP", "instType": "SWAP", "uly": "BTC-USDT", "settleCcy": "USDT"}
OKX_MARKET |= {"ctType": "linear", "ctVal": "0.01", "state": "live", "baseCcy": "", "quoteCcy": ""}


def select_timestamps(times, start_ms=0, end_ms=None):
    """Return the `times` from `start_ms` to `end_ms` inclusive, in epoch milliseconds."""
    timestamps = times.as_unit("ms").asi8
    return timestamps[(timestamps >= int(start_ms)) & (timestamps <= int(end_ms or 2**62))].tolist()


class FakeExchanges:
    def __init__(self):
        self.now = pd.Timestamp("2023-01-04 10:30")
        self.listing_time = pd.Timestamp("2020-11-05 08:00")
        self.first_minute_time = self.listing_time
        self.suspension = (self.now, self.now)
        self.funding_times = pd.date_range(self.listing_time, self.now, freq="8h")
        self.max_page_size = 1000
        self.request_start_times = []
        self.retry_delays = []
        self.faults = {}  # by the index of the candle or funding request

    def suspend_trading(self, start_time, resume_time):
        self.suspension = start_time, resume_time
        self.funding_times = self.exclude_suspension(
            self.funding_times[self.funding_times != resume_time]
        )
        self.funding_times = self.funding_times.union([pd.Timestamp(start_time)])

    def exclude_suspension(self, times):
        return times[(times < self.suspension[0]) | (times >= self.suspension[1])]

    def get_bar_times(self, frequency):
        start_time = self.first_minute_time if frequency == "min" else self.listing_time
        start_time = start_time if frequency in ("min", "h", "4h") else start_time.normalize()
        return self.exclude_suspension(pd.date_range(start_time, self.now, freq=frequency))

    def request(self, method, url, **_):
        url_parts = urlsplit(url)
        exchange_name = next(
            exchange_name
            for exchange_name in ("binance", "bybit", "okx", "upbit")
            if exchange_name in url_parts.netloc
        )
        query = dict(parse_qsl(url_parts.query))
        fault = None
        if any(endpoint in url_parts.path for endpoint in ("kline", "candles", "unding")):
            fault = self.faults.get(len(self.request_start_times))
            start_ms = query.get("startTime") or query.get("start") or query.get("before") or 0
            self.request_start_times.append(pd.Timestamp(int(start_ms), unit="ms"))
        if isinstance(fault, Exception):
            raise fault
        page_size = (
            0 if fault == "empty" else min(self.max_page_size, int(query.get("limit", 1000)))
        )
        build_response = getattr(self, f"build_{exchange_name}_response")
        status = 200
        body = json.dumps(build_response(url_parts.path, query, page_size))
        if isinstance(fault, tuple):
            status, body = fault
        response = requests.Response()
        response.status_code = status
        response.reason = ""
        response.url = url
        response._content = body.encode()
        return response

    def build_binance_response(self, path, query, page_size):
        """Return the oldest `page_size` rows from `startTime` on, skipping any gap."""
        if path.endswith("exchangeInfo"):
            return {"symbols": [BINANCE_MARKET] if path.startswith("/fapi") else []}
        time_range = query["startTime"], query.get("endTime")
        if path.endswith("klines"):
            return [
                [timestamp, *OHLCV]
                for timestamp in select_timestamps(
                    self.get_bar_times(FREQUENCY_BY_INTERVAL[query["interval"]]), *time_range
                )[:page_size]
            ]
        return [
            {"symbol": "BTCUSDT", "fundingTime": timestamp, "fundingRate": "0.0001"}
            for timestamp in select_timestamps(self.funding_times, *time_range)[:page_size]
        ]

    def build_bybit_response(self, path, query, page_size):
        """Return the newest `page_size` rows of the time window in `query`."""
        if path.endswith("instruments-info"):
            rows = [BYBIT_MARKET] if query["category"] == "linear" and "status" not in query else []
        elif path.endswith("kline"):
            frequency = FREQUENCY_BY_INTERVAL[query["interval"]]
            start_ms = int(query["start"])
            start_time = pd.Timestamp(start_ms, unit="ms")
            end_time = start_time + int(query["limit"]) * pd.tseries.frequencies.to_offset(
                frequency
            )
            timestamps = select_timestamps(
                self.get_bar_times(frequency), start_ms, end_time.timestamp() * 1000 - 1
            )
            rows = [[str(timestamp), *OHLCV, "1"] for timestamp in timestamps[::-1][:page_size]]
        else:
            timestamps = select_timestamps(self.funding_times, query["startTime"], query["endTime"])
            rows = [
                {
                    "symbol": "BTCUSDT",
                    "fundingRate": "0.0001",
                    "fundingRateTimestamp": str(timestamp),
                }
                for timestamp in timestamps[::-1][: min(page_size, 200)]
            ]
        return {"retCode": 0, "result": {"category": query["category"], "list": rows}}

    def build_okx_response(self, path, query, page_size):
        """Return the newest `page_size` rows strictly between `before` and `after`."""
        if path.endswith("instruments"):
            return {"code": "0", "data": [OKX_MARKET] if query["instType"] == "SWAP" else []}
        time_range = int(query["before"]) + 1, int(query["after"]) - 1
        if path.endswith("candles"):
            timestamps = select_timestamps(
                self.get_bar_times(FREQUENCY_BY_INTERVAL[query["bar"]]), *time_range
            )
            rows = [
                [str(timestamp), *OHLCV, "5", "1", "1"]
                for timestamp in timestamps[::-1][: min(page_size, 300)]
            ]
        else:
            rows = [
                {
                    "instId": OKX_MARKET["instId"],
                    "fundingTime": str(timestamp),
                    "realizedRate": "0.0001",
                }
                for timestamp in select_timestamps(self.funding_times, *time_range)[::-1][
                    : min(page_size, 100)
                ]
            ]
        return {"code": "0", "data": rows}

    def build_upbit_response(self, path, query, page_size):
        """Return the newest `page_size` bars before the time `to`, up to 200."""
        if path.endswith("market/all"):
            return [{"market": "KRW-BTC"}]
        assert int(query["count"]) <= 200
        times = self.get_bar_times(FREQUENCY_BY_INTERVAL[path.partition("candles/")[2]])
        times = times[times < pd.Timestamp(query["to"][:19])][::-1][
            : min(page_size, int(query["count"]))
        ]
        field_names = ("opening_price", "high_price", "low_price", "trade_price")
        prices = dict(
            zip((*field_names, "candle_acc_trade_volume"), map(float, OHLCV), strict=True)
        )
        return [{"candle_date_time_utc": time.isoformat(), **prices} for time in times]
