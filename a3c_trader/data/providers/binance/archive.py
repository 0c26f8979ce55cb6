"""A client of the public S3 bucket that github.com/binance/binance-public-data documents."""

import hashlib
import io
import logging
import os
import re
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import quote, urlencode, urlsplit
from xml.etree import ElementTree

import numpy as np
import requests

from a3c_trader.data.providers.binance.request import parse_period
from a3c_trader.data.providers.binance.store import FUNDING, create_empty_rows
from a3c_trader.data.providers.download import (
    ServiceUnavailableError,
    TransientServiceError,
    retry_request,
)
from a3c_trader.data.providers.remote_files import REQUEST_TIMEOUT_SECONDS
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")

FILE_URL = "https://data.binance.vision"
LISTING_URL = "https://s3-ap-northeast-1.amazonaws.com/data.binance.vision"
URL_VARIABLE = "A3C_BINANCE_ARCHIVE_URL"  # replaces both
ROOT_PREFIX = "data/futures/um"
# Not BTCUSDC, ETHBTC, the dated BTCUSDT_250627, or BNXUSDTSETTLED, which repeats part of BNXUSDT.
PERPETUAL_PATTERN = re.compile(r"[^\W_]+USDT")
STABLECOIN_SYMBOL = "USDCUSDT"  # without volatility, it would take all of an account's margin
PERIOD_PATTERN = re.compile(r"-(\d{4}-\d\d(?:-\d\d)?)\.zip$")
MAX_RESPONSE_BYTES = 4 * 2**20  # a listing has under 0.5 MB, and a month's CSV under 0.1 MB
MIN_MICROSECOND_TIMESTAMP = 1e14  # the archive's spot files have changed to microseconds


class ArchiveFile(NamedTuple):
    dataset: str  # FUNDING, or the interval of its bars
    symbol: str
    period: str  # its month or day, in ISO format
    key: str
    etag: str


def is_perpetual(symbol: str) -> bool:
    return bool(PERPETUAL_PATTERN.fullmatch(symbol)) and symbol != STABLECOIN_SYMBOL


def parse_listing(content: bytes) -> ElementTree.Element:
    try:
        page = ElementTree.fromstring(content)
    except ElementTree.ParseError:
        page = None
    if page is None or page.find("{*}IsTruncated") is None:
        raise TransientServiceError("Binance's archive sent a corrupt listing.")
    return page


def parse_rows(file: ArchiveFile, content: bytes) -> np.ndarray:
    """Return the rows of the zipped CSV `content`. Raise ValueError if they are not `file`'s.

    The zip's CRC-32 detects corruption, so the .CHECKSUM file would only double the requests.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as zip_file:
            (member,) = zip_file.infolist()
            if member.file_size > MAX_RESPONSE_BYTES:
                raise ValueError(f"its CSV exceeds {MAX_RESPONSE_BYTES:,} bytes")
            text = zip_file.read(member).decode("utf-8-sig")
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(str(error)) from None
    lines = [line for line in text.splitlines() if line[:1].isdigit()]  # some have a header
    if not lines:
        return create_empty_rows(file.dataset)
    columns = (0, 2) if file.dataset == FUNDING else range(6)
    rows = np.loadtxt(lines, delimiter=",", usecols=columns, ndmin=2)
    rows[:, 0] //= np.where(rows[:, 0] > MIN_MICROSECOND_TIMESTAMP, 1000, 1)
    times = rows[:, 0]
    is_in_period = (times >= parse_period(file.period)) & (times < parse_period(file.period, 1))
    if not (np.isfinite(rows).all() and is_in_period.any()):
        raise ValueError(f"it has no valid rows of {file.period}")
    return rows


def verify_and_parse_rows(file: ArchiveFile, content: bytes) -> np.ndarray:
    """Return the rows of `file`, or none if the archive itself holds unreadable `content`."""
    try:
        return parse_rows(file, content)
    except ValueError as error:
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != file.etag.strip('"'):
            raise TransientServiceError(f"Binance's archive sent a corrupt {file.key}.") from None
        log.warning(f"Binance's archive has an unreadable {file.key}, which is left out: {error}.")
        return create_empty_rows(file.dataset)


class ArchiveClient:
    """Several threads may share a client. Setting `cancellation` makes their requests fail."""

    def __init__(self, session: requests.Session) -> None:
        mirror_url = os.environ.get(URL_VARIABLE, "").rstrip("/")
        if mirror_url and not mirror_url.lower().startswith(("http://", "https://")):
            raise UserError(
                f"{URL_VARIABLE} must start with https:// or http://. Correct or unset it."
            )
        self.file_url = mirror_url or FILE_URL
        self.listing_url = mirror_url or LISTING_URL
        self.session = session
        self.cancellation = threading.Event()

    def list_symbols(self) -> list[str]:
        """Return every USDT perpetual that has had bars. The newest have only daily files."""
        names = {
            element.findtext("{*}Prefix", "").rstrip("/").rpartition("/")[2]
            for frequency in ("monthly", "daily")
            for page in self.iterate_pages(f"{ROOT_PREFIX}/{frequency}/klines/")
            for element in page.iterfind("{*}CommonPrefixes")
        }
        return sorted(filter(is_perpetual, names))

    def iterate_files(
        self, frequency: str, dataset: str, symbol: str, first_period: str = ""
    ) -> Iterator[ArchiveFile]:
        """Yield the "monthly" or "daily" files from `first_period` on, oldest first."""
        directory = f"{FUNDING}/{symbol}" if dataset == FUNDING else f"klines/{symbol}/{dataset}"
        prefix = f"{ROOT_PREFIX}/{frequency}/{directory}/"
        for page in self.iterate_pages(prefix, f"{prefix}{symbol}-{dataset}-{first_period}"):
            for element in page.iterfind("{*}Contents"):
                key = element.findtext("{*}Key", "")
                if match := PERIOD_PATTERN.search(key):
                    yield ArchiveFile(
                        dataset, symbol, match[1], key, element.findtext("{*}ETag", "")
                    )

    def iterate_pages(self, prefix: str, marker: str = "") -> Iterator[ElementTree.Element]:
        """Yield the pages of S3's ListObjects for the keys under `prefix` that follow `marker`."""
        while True:
            query = urlencode({"delimiter": "/", "prefix": prefix, "marker": marker})
            page = self.fetch_parsed(f"{self.listing_url}?{query}", parse_listing)
            if page is None:
                raise ServiceUnavailableError(f"{self.listing_url} has no listing (HTTP 404).")
            yield page
            if page.findtext("{*}IsTruncated") != "true":
                return
            previous_marker, marker = marker, page.findtext("{*}NextMarker", "")
            if marker <= previous_marker:
                raise ServiceUnavailableError(f"The listing of {prefix} has no next page.")

    def fetch_rows(self, file: ArchiveFile) -> np.ndarray | None:
        """Return the rows of `file`, or None if the server no longer has it."""
        url = f"{self.file_url}/{quote(file.key)}"
        return self.fetch_parsed(url, partial(verify_and_parse_rows, file))

    def fetch_parsed[T](self, url: str, parse: Callable[[bytes], T]) -> T | None:
        """Return `parse` of the content at `url`, with retries, or None after HTTP 404."""

        def attempt_request() -> T | None:
            content = self.request_content(url)
            return None if content is None else parse(content)

        def sleep(seconds: float) -> None:
            self.cancellation.wait(seconds)

        return retry_request(attempt_request, urlsplit(url).hostname or url, sleep)

    def request_content(self, url: str) -> bytes | None:
        if self.cancellation.is_set():
            raise ServiceUnavailableError("The download from Binance's archive was cancelled.")
        failure = f"A request to Binance's archive at {urlsplit(url).netloc}"
        content = b""
        try:
            with self.session.get(url, stream=True, timeout=REQUEST_TIMEOUT_SECONDS) as response:
                for block in response.iter_content(MAX_RESPONSE_BYTES):
                    content += block
                    if len(content) > MAX_RESPONSE_BYTES:
                        break  # parsing rejects the truncated content
        except requests.RequestException as error:
            raise TransientServiceError(f"{failure} failed ({type(error).__name__}).") from None
        status = response.status_code
        if status in (HTTPStatus.OK, HTTPStatus.NOT_FOUND):
            return content if status == HTTPStatus.OK else None
        is_transient = status == HTTPStatus.TOO_MANY_REQUESTS or status >= 500
        error_type = TransientServiceError if is_transient else ServiceUnavailableError
        raise error_type(f"{failure} got HTTP {status}.")
