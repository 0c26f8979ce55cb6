"""A loopback stand-in for Binance's public archive and for the public endpoints of its USD-M API.

The archive follows the README of binance/binance-public-data and S3's ListObjects, and the API
follows Binance's reference. Each request is answered as of the client's clock.
"""

import contextlib
import hashlib
import io
import json
import threading
import zipfile
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import numpy as np
import pandas as pd

from a3c_trader.data.providers import download
from a3c_trader.data.providers.binance import api
from tests.fake_hosts import LOOPBACK, TIME_HEADER, route_requests

ORIGINS = [
    "https://data.binance.vision",
    "https://s3-ap-northeast-1.amazonaws.com",
    "https://fapi.binance.com",
]
ROOT = "data/futures/um"
KLINE_HEADER = (
    "open_time,open,high,low,close,volume,close_time,quote_volume,count,taker_buy_volume,"
    "taker_buy_quote_volume,ignore"
)
FUNDING_HEADER = "calc_time,funding_interval_hours,last_funding_rate"
FIRST_HEADER_PERIOD = "2022-04"  # older kline files have none
DAILY_UPLOAD_DELAY = pd.Timedelta(hours=8)  # after the day's end
AGGREGATIONS = {"open": "first", "high": "max", "low": "min", "close": "last", "volume": "sum"}
RESTRICTED_REPLY = 451, {"code": 0, "msg": "Service unavailable from a restricted location."}


@dataclass(eq=False)
class Contract:
    """4-hour `bars`, and `rates` by time of payment. A bar without volume follows a settlement."""

    bars: pd.DataFrame
    rates: pd.Series
    omitted_days: set = field(default_factory=set)  # by the monthly files only

    def get_bars(self, interval):
        if interval == "4h":
            return self.bars
        daily_bars = self.bars.groupby(self.bars.index.normalize()).agg(AGGREGATIONS)
        return daily_bars.round({"volume": 3})

    def is_trading(self, now):
        volumes = self.bars["volume"][now - pd.Timedelta(hours=4, seconds=-1) : now]
        return bool(volumes.any())


def make_contract(
    start, end, price=100.0, decimals=1, funding_hours=8, settlement=None, seed=0, drift=0.0
):
    """Return a random walk whose quantity step is 10 ** -`decimals`, flat from `settlement` on."""
    rng = np.random.default_rng(seed)
    times = pd.date_range(start, end, freq="4h")
    is_trading = times < pd.Timestamp(settlement or "2100")
    closes = price * np.exp(np.cumsum(rng.normal(drift, 0.01, len(times)) * is_trading))
    opens = np.append(price, closes[:-1])
    wicks = 1 + rng.uniform(0, 0.005, len(times)) * is_trading
    volumes = rng.lognormal(np.log(1e7 / price), 0.3, len(times)).round(decimals) * is_trading
    columns = [opens, np.maximum(opens, closes) * wicks, np.minimum(opens, closes) / wicks, closes]
    bars = pd.DataFrame(dict(zip(AGGREGATIONS, [*columns, volumes], strict=True)), times)
    frequency = f"{funding_hours}h"
    payment_times = pd.date_range(times[1].ceil(frequency), times[-1], freq=frequency)
    rates = rng.normal(1e-4, 2e-4, len(payment_times)).round(8)
    return Contract(bars, pd.Series(rates, payment_times))


def make_contracts(start, end, count=8):
    """Return trending contracts whose prices run from 100,000 to a fraction of a cent."""
    prices = np.geomspace(1e5, 1e-4, count)
    return {
        f"COIN{index}USDT": make_contract(
            start, end, price, 3 * (price > 100), seed=index, drift=0.0015 * (-1) ** (index + 1)
        )
        for index, price in enumerate(prices)
    }


@cache
def list_rows(contract, dataset):
    """Return each row's day and fields. A payment is stamped up to a few milliseconds late."""
    if dataset == "fundingRate":
        times = contract.rates.index
        stamps = times.as_unit("ms").asi8 + times.day.to_numpy() % 7
        hours = (times[1] - times[0]) // pd.Timedelta(hours=1)
        rows = [
            [t, hours, f"{r:.8f}"] for t, r in zip(stamps.tolist(), contract.rates, strict=True)
        ]
    else:
        bars = contract.get_bars(dataset)
        times = bars.index
        duration_ms = 3_600_000 * (4 if dataset == "4h" else 24)
        rows = [
            [stamp, *map(repr, bar), stamp + duration_ms - 1, "0", 0, "0", "0", "0"]
            for stamp, bar in zip(
                times.as_unit("ms").asi8.tolist(), bars.values.tolist(), strict=True
            )
        ]
    return list(zip(times.values.astype("datetime64[D]").astype(str).tolist(), rows, strict=True))


def compress_csv(name, lines):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zip_file:
        zip_file.writestr(zipfile.ZipInfo(name), "\n".join(lines) + "\n", zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@cache
def build_file(contract, symbol, dataset, period):
    lines = [
        ",".join(map(str, row))
        for day, row in list_rows(contract, dataset)
        if day.startswith(period) and (day == period or day not in contract.omitted_days)
    ]
    if dataset == "fundingRate" or period >= FIRST_HEADER_PERIOD:
        lines.insert(0, FUNDING_HEADER if dataset == "fundingRate" else KLINE_HEADER)
    return compress_csv(f"{symbol}-{dataset}-{period}.csv", lines)


def list_periods(contract, frequency, dataset, now):
    """Return what is published: a day on the next day, and a month on the next first Monday."""
    days = {day for day, _ in list_rows(contract, dataset)}
    if frequency == "daily":
        today = f"{now - DAILY_UPLOAD_DELAY:%Y-%m-%d}"
        return sorted(day for day in days if day < today and dataset != "fundingRate")
    last_monday = now - DAILY_UPLOAD_DELAY - pd.Timedelta(days=(now - DAILY_UPLOAD_DELAY).weekday())
    return sorted({day[:7] for day in days if day[:7] < f"{last_monday:%Y-%m}"})


def parse_key(key):
    """Return the frequency, the symbol and the dataset of an archive's `key` or directory."""
    frequency, kind, symbol, interval, *_ = key.removeprefix(f"{ROOT}/").split("/")
    return frequency, symbol, interval if kind == "klines" else kind


class BinanceServer(ThreadingHTTPServer):
    """`choose_fault(target)` may return a status, a whole reply, or "truncate" for a request."""

    request_queue_size = 64

    def __init__(self, contracts):
        super().__init__((LOOPBACK, 0), RequestHandler)
        self.contracts = contracts
        self.replaced_files = {}  # by the end of a key
        self.page_size = 1000
        self.is_restricted = False  # the API refuses some countries, but the archive does not
        self.choose_fault = lambda target: None
        self.targets = []

    def list_targets(self, *fragments):
        return [target for target in self.targets if all(text in target for text in fragments)]

    def build_reply(self, path, query, now):
        if path == "/data.binance.vision":
            return 200, self.build_listing(query["prefix"], query.get("marker", ""), now)
        if path.startswith("/fapi/"):
            if self.is_restricted:
                return RESTRICTED_REPLY
            return 200, getattr(self, f"serve_{path.rpartition('/')[2].lower()}")(query, now)
        key = path.removeprefix("/data.binance.vision")[1:]
        if key not in self.list_keys(key.rpartition("/")[0] + "/", now):
            return 404, b"<Error><Code>NoSuchKey</Code></Error>"
        return 200, self.read_file(key)

    def list_keys(self, prefix, now):
        if prefix.count("/") == ROOT.count("/") + 3:
            frequency = prefix.split("/")[-3]
            return sorted(
                f"{prefix}{symbol}/"
                for symbol, contract in self.contracts.items()
                if list_periods(contract, frequency, "1d", now)
            )
        frequency, symbol, dataset = parse_key(prefix)
        return [
            f"{prefix}{symbol}-{dataset}-{period}.zip{suffix}"
            for period in list_periods(self.contracts[symbol], frequency, dataset, now)
            for suffix in ("", ".CHECKSUM")
        ]

    def read_file(self, key):
        name = key.rpartition("/")[2]
        if key.endswith(".CHECKSUM"):
            digest = hashlib.sha256(self.read_file(key.removesuffix(".CHECKSUM"))).hexdigest()
            return f"{digest}  {name.removesuffix('.CHECKSUM')}\n".encode()
        _, symbol, dataset = parse_key(key)
        period = name.removeprefix(f"{symbol}-{dataset}-").removesuffix(".zip")
        content = build_file(self.contracts[symbol], symbol, dataset, period)
        return self.replaced_files.get(name, content)

    def build_listing(self, prefix, marker, now):
        keys = [key for key in self.list_keys(prefix, now) if key > marker]
        is_truncated = len(keys) > self.page_size
        keys = keys[: self.page_size]
        elements = [f"<IsTruncated>{json.dumps(is_truncated)}</IsTruncated>"]
        if is_truncated:
            elements.append(f"<NextMarker>{escape(keys[-1])}</NextMarker>")
        elements += map(self.describe_key, keys)
        return (
            '<?xml version="1.0" encoding="UTF-8"?>\n'
            '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
            f"<Name>data.binance.vision</Name><Prefix>{escape(prefix)}</Prefix>"
            f"<Delimiter>/</Delimiter>{''.join(elements)}</ListBucketResult>"
        ).encode()

    def describe_key(self, key):
        if key.endswith("/"):
            return f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>"
        content = self.read_file(key)
        return (
            f"<Contents><Key>{escape(key)}</Key>"
            f"<ETag>&quot;{hashlib.md5(content).hexdigest()}&quot;</ETag>"
            f"<ChecksumAlgorithm>CRC64NVME</ChecksumAlgorithm><Size>{len(content)}</Size></Contents>"
        )

    def serve_exchangeinfo(self, _, now):
        markets = [
            {
                "symbol": symbol,
                "pair": symbol,
                "contractType": "PERPETUAL",
                "deliveryDate": 4133404800000,
                "onboardDate": contract.bars.index[0].value // 10**6,
                "status": "TRADING" if contract.is_trading(now) else "SETTLING",
                "baseAsset": symbol[:-4],
                "quoteAsset": symbol[-4:],
                "marginAsset": symbol[-4:],
                "filters": [],
                "orderTypes": ["LIMIT", "MARKET"],
            }
            for symbol, contract in self.contracts.items()
            if symbol.endswith(("USDT", "USDC")) and contract.bars.index[0] <= now
        ]
        return {"symbols": markets}

    def serve_klines(self, query, now):
        """Return the oldest rows of the range. The open candle is among them, unmarked."""
        rows = [row for _, row in list_rows(self.contracts[query["symbol"]], query["interval"])]
        return select_rows(rows, query, now)

    def serve_fundingrate(self, query, now):
        symbols = [query["symbol"]] if "symbol" in query else self.contracts
        rows = sorted(
            (row[0], symbol, row[2])
            for symbol in symbols
            for _, row in list_rows(self.contracts[symbol], "fundingRate")
        )
        return [
            {"symbol": symbol, "fundingTime": stamp, "fundingRate": rate, "markPrice": ""}
            for stamp, symbol, rate in select_rows(rows, query, now)
        ]


def select_rows(rows, query, now):
    """Return the first rows from `startTime` to `endTime`, both inclusive."""
    end_ms = min(int(query.get("endTime", 2**62)), now.value // 10**6)
    rows = [row for row in rows if int(query["startTime"]) <= row[0] <= end_ms]
    return rows[: min(int(query.get("limit", 100)), 1000)]


class RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def do_GET(self):
        url = urlsplit(self.path)
        target = unquote(self.path)
        self.server.targets.append(target)
        now = pd.Timestamp(int(self.headers[TIME_HEADER]))
        fault = self.server.choose_fault(target)
        if isinstance(fault, int | tuple):
            status, content = fault if isinstance(fault, tuple) else (fault, b"")
        else:
            query = dict(parse_qsl(url.query))
            status, content = self.server.build_reply(unquote(url.path), query, now)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.close_connection = fault == "truncate"
        self.wfile.write(content[: len(content) // 2] if self.close_connection else content)


@contextlib.contextmanager
def serve_binance(monkeypatch, contracts):
    """Yield a server of `contracts`, by symbol, to which this process sends Binance's requests."""
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0.0,))
    monkeypatch.setattr(api, "FUNDING_REQUEST_SECONDS", 0.0)
    monkeypatch.setattr("ccxt.Exchange.throttle", lambda *_: None)
    with BinanceServer(contracts) as server:
        route_requests(monkeypatch, dict.fromkeys(ORIGINS, server.server_port))
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
