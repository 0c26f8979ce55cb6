"""The choice of the archive's files that the store lacks, and their concurrent download."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from itertools import takewhile

import msgspec
import numpy as np

from a3c_trader.data.providers.binance.archive import ArchiveClient, ArchiveFile
from a3c_trader.data.providers.binance.request import (
    HOUR_MS,
    BarRequest,
    ProgressCallback,
    format_day,
    format_month,
    parse_period,
)
from a3c_trader.data.providers.binance.store import FUNDING, Store
from a3c_trader.data.providers.download import ServiceUnavailableError
from a3c_trader.data.providers.paging import DAY_MS

log = logging.getLogger("a3c_trader")

CONNECTION_COUNT = 10  # the size of the connection pool of a `requests.Session`
# From the start of the next month. Monthly files are due on its first Monday, and can be late.
MONTHLY_DELAY_MS = 7 * DAY_MS
MAX_MONTHLY_DELAY_MS = 20 * DAY_MS
MAX_DAILY_DELAY_MS = 5 * DAY_MS
MAX_MISSING_MS = 15 * DAY_MS  # without a daily file for this long, a contract has ended
LISTING_TTL_MS = HOUR_MS


class SymbolList(msgspec.Struct):
    symbols: list[str] = []
    checked_ms: int = 0


class SymbolState(msgspec.Struct):
    """What was last requested of the archive for one symbol and interval.

    Attributes:
        first_month, last_month: The range whose monthly files were stored at `monthly_ms`.
        listed_month: The newest month for which the archive then had both bars and rates.
        daily_stop_ms: The time up to which the newest daily files were stored at `daily_ms`.
    """

    first_month: str = "9999-12"
    last_month: str = ""
    listed_month: str = ""
    monthly_ms: int = 0
    daily_stop_ms: int = 0
    daily_ms: int = 0


def find_incomplete_days(times: np.ndarray, bar_ms: int) -> set[str]:
    """Return the days on which a bar is missing between the first and the last of `times`."""
    if not len(times):
        return set()
    missing_times = np.setdiff1d(np.arange(times[0], times[-1], bar_ms), times)
    return set(map(format_day, np.unique(missing_times - missing_times % DAY_MS)))


@dataclass
class ArchiveMirror:
    client: ArchiveClient
    store: Store
    request: BarRequest
    report_progress: ProgressCallback
    downloaded_keys: list[str] = field(default_factory=list)

    def read_state(self, symbol: str) -> SymbolState:
        return self.store.read_state(f"{self.request.interval}/{symbol}", SymbolState)

    def update_state(self, symbol: str, **changes: object) -> None:
        state = msgspec.structs.replace(self.read_state(symbol), **changes)
        self.store.write_state(f"{self.request.interval}/{symbol}", state)

    def is_final(self, checked_ms: int) -> bool:
        """Return whether every monthly file of the request had been published by `checked_ms`."""
        return checked_ms > parse_period(self.request.last_month, 1) + MAX_MONTHLY_DELAY_MS

    def list_symbols(self) -> list[str]:
        now_ms = self.request.now_ms
        listing = self.store.read_state("symbols", SymbolList)
        is_fresh = 0 <= now_ms - listing.checked_ms < LISTING_TTL_MS
        if not (is_fresh or self.is_final(listing.checked_ms)):
            if not (symbols := self.client.list_symbols()):
                raise ServiceUnavailableError(f"{self.client.listing_url} lists no perpetuals.")
            listing = SymbolList(symbols, now_ms)
            self.store.write_state("symbols", listing)
        return listing.symbols

    def update_monthly_files(self) -> None:
        symbols = list(filter(self.needs_monthly_files, self.list_symbols()))
        self.run_concurrently(self.fetch_monthly_files, symbols, "downloading months")

    def needs_monthly_files(self, symbol: str) -> bool:
        """Return whether the archive can have monthly files of `symbol` that the store lacks."""
        request = self.request
        state = self.read_state(symbol)
        due_month = format_month(request.now_ms - MONTHLY_DELAY_MS)  # the earlier ones are due
        if request.first_month < state.first_month:
            return True
        if state.last_month < min(request.last_month, due_month):
            return True
        if self.is_final(state.monthly_ms):
            return False
        if format_month(state.monthly_ms - MONTHLY_DELAY_MS) < due_month:
            return True
        deadline_ms = parse_period(due_month) + MAX_MONTHLY_DELAY_MS
        is_late = state.listed_month == format_month(parse_period(due_month, -2))
        return is_late and state.monthly_ms < deadline_ms <= request.now_ms

    def fetch_monthly_files(self, symbol: str) -> None:
        """Store the new and revised months of `symbol`, and the daily files of days they lack."""
        request = self.request
        state = self.read_state(symbol)
        first_month = min(request.first_month, state.first_month)
        last_month = max(request.last_month, state.last_month)
        listed_months = []
        for dataset in (request.interval, FUNDING):
            files = list(self.client.iterate_files("monthly", dataset, symbol))
            self.fetch_files(file for file in files if first_month <= file.period <= last_month)
            listed_months.append(files[-1].period if files else "")
        times = self.store.read_rows(request.interval, symbol)[:, 0]
        self.fetch_days(symbol, find_incomplete_days(times, request.bar_ms))
        self.update_state(
            symbol,
            first_month=first_month,
            last_month=last_month,
            listed_month=min(listed_months),
            monthly_ms=request.now_ms,
        )

    def update_daily_files(self, stop_ms: int, skipped_symbols: Collection[str]) -> None:
        """Extend each symbol that has not ended with its daily files up to `stop_ms`."""
        symbols = [symbol for symbol in self.list_symbols() if symbol not in skipped_symbols]
        days_by_symbol = {symbol: self.list_missing_days(symbol, stop_ms) for symbol in symbols}

        def fetch_missing_days(symbol: str) -> None:
            self.fetch_days(symbol, days_by_symbol[symbol])
            self.update_state(symbol, daily_stop_ms=stop_ms, daily_ms=self.request.now_ms)

        symbols = list(filter(days_by_symbol.get, symbols))
        self.run_concurrently(fetch_missing_days, symbols, "downloading days")

    def list_missing_days(self, symbol: str, stop_ms: int) -> set[str]:
        """Return the days after the stored bars of `symbol` that can have a file by now."""
        request = self.request
        state = self.read_state(symbol)
        rows = self.store.read_rows(request.interval, symbol)
        stop_ms = min(stop_ms, request.now_ms - request.now_ms % DAY_MS)
        if len(rows) and rows[-1, -1]:
            start_ms = int(rows[-1, 0]) + request.bar_ms
            deadline_ms = min(stop_ms, start_ms + MAX_MISSING_MS)
        elif not len(rows) and not state.listed_month:  # a new contract
            start_ms = max(request.start_ms, parse_period(format_month(request.now_ms), -2))
            deadline_ms = stop_ms
        else:  # it has settled, or it has no bars in the range
            return set()
        is_fresh = 0 <= request.now_ms - state.daily_ms < LISTING_TTL_MS
        is_final = state.daily_ms > deadline_ms + MAX_DAILY_DELAY_MS
        if start_ms >= stop_ms or (state.daily_stop_ms >= deadline_ms and (is_fresh or is_final)):
            return set()
        return set(map(format_day, range(start_ms - start_ms % DAY_MS, stop_ms, DAY_MS)))

    def fetch_days(self, symbol: str, days: set[str]) -> None:
        if not days:
            return
        last_day = max(days)
        files = self.client.iterate_files("daily", self.request.interval, symbol, min(days))
        files = takewhile(lambda file: file.period <= last_day, files)
        self.fetch_files(file for file in files if file.period in days)

    def fetch_files(self, files: Iterable[ArchiveFile]) -> None:
        """Store those of `files` that are new or revised."""
        for file in files:
            if self.store.read_etag(file.dataset, file.symbol, file.period) == file.etag:
                continue
            if (rows := self.client.fetch_rows(file)) is None:
                log.warning(f"Binance's archive lists {file.key} but lacks it, so it is left out.")
                continue
            self.store.add_rows(file.dataset, file.symbol, rows, file.period, file.etag)
            self.downloaded_keys.append(file.key)

    def run_concurrently(
        self, fetch_symbol: Callable[[str], None], symbols: Sequence[str], label: str
    ) -> None:
        """Call `fetch_symbol` on each of `symbols`, until one call fails."""
        with ThreadPoolExecutor(CONNECTION_COUNT) as pool:
            try:
                futures = [pool.submit(fetch_symbol, symbol) for symbol in symbols]
                for completed_count, future in enumerate(as_completed(futures), 1):
                    future.result()
                    self.store.commit_changes()
                    self.report_progress(completed_count / len(symbols), label)
            except BaseException:
                self.client.cancellation.set()
                pool.shutdown(cancel_futures=True)
                raise
