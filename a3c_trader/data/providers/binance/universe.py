"""The download of `--universe binance`, from whichever of the archive and the API respond."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
import pandas as pd
import requests

from a3c_trader.data.providers.binance.api import ApiTopUp
from a3c_trader.data.providers.binance.archive import ArchiveClient
from a3c_trader.data.providers.binance.mirror import ArchiveMirror
from a3c_trader.data.providers.binance.request import (
    HOUR_MS,
    MINUTE_MS,
    BarRequest,
    ProgressCallback,
    format_day,
    format_month,
    parse_period,
)
from a3c_trader.data.providers.binance.store import FUNDING, Store, open_store
from a3c_trader.data.providers.binance.table import ContractRows, build_table
from a3c_trader.data.providers.download import DateRange, ServiceUnavailableError
from a3c_trader.data.providers.paging import DAY_MS
from a3c_trader.data.providers.routing import get_download_directory
from a3c_trader.settings import Settings
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")

ARCHIVE_LAG_MS = 36 * HOUR_MS  # from the start of a day until its file is published
MAX_API_OUTAGE_MS = 7 * DAY_MS  # after a longer one, the user is taken to have no access
SETTLEMENT_DELAY_MS = 5 * MINUTE_MS  # after a bar's close, until its last rate is surely served
MAX_ARCHIVE_AGE_MS = 62 * DAY_MS  # the archive has published everything older
# The archive uploads one symbol after another. These fractions of the previous count are complete.
MIN_DAY_FRACTION = 0.98
MIN_MONTH_FRACTION = 0.9


class Perpetuals(NamedTuple):
    table: pd.DataFrame
    lots: dict[str, float]  # by code
    delay: int  # the bars by which orders from the reachable sources are late


class Coverage(msgspec.Struct):
    """What the store has of every contract at one interval.

    Attributes:
        first_month: The first month of its bars.
        stop_ms: The end of its complete bars. A failed download can leave later ones.
        api_stop_ms: The end of the bars and rates that the API had supplied at `api_ms`.
        contact_ms: When the API last responded.
    """

    first_month: str = "9999-12"
    stop_ms: int = 0
    api_stop_ms: int = 0
    api_ms: int = 0
    contact_ms: int = 0


def find_complete_stop(counts: Mapping[str, int], min_fraction: float) -> int:
    """Return the end of the last period of `counts`, or its start if it is only partly uploaded."""
    if not (periods := sorted(counts)):
        return 0
    is_partial = len(periods) > 1 and counts[periods[-1]] < min_fraction * counts[periods[-2]]
    return parse_period(periods[-1], 0 if is_partial else 1)


@dataclass
class UniverseDownload:
    store: Store
    mirror: ArchiveMirror
    request: BarRequest
    needs_latest_bars: bool
    coverage: Coverage = field(init=False)

    def __post_init__(self) -> None:
        self.coverage = self.store.read_state(self.request.interval, Coverage)

    def update_coverage(self, **changes: object) -> None:
        self.coverage = msgspec.structs.replace(self.coverage, **changes)
        self.store.write_state(self.request.interval, self.coverage)
        self.store.commit_changes()

    def find_archive_stop(self) -> int:
        """Return the end of the last month whose funding rates the archive has supplied."""
        return find_complete_stop(self.store.count_files(FUNDING), MIN_MONTH_FRACTION)

    def find_usable_stop(self) -> int:
        """Return the end of the bars that the run may use, if they are complete."""
        if self.needs_latest_bars:
            return self.request.stop_ms
        # The payment at a month's last close is in the next month's file.
        funding_stop_ms = self.find_archive_stop() - self.request.bar_ms
        return min(self.request.stop_ms, max(funding_stop_ms, self.coverage.api_stop_ms))

    def is_current(self) -> bool:
        request = self.request
        coverage = self.coverage
        final_stop_ms = min(coverage.api_stop_ms, coverage.api_ms - SETTLEMENT_DELAY_MS)
        is_recent = 0 <= request.now_ms - coverage.contact_ms < DAY_MS
        has_range = coverage.first_month <= request.first_month and request.stop_ms <= final_stop_ms
        return has_range and is_recent

    def update_store(self) -> None:
        """Fetch the archive's months, the API's latest rows, and the days that neither has."""
        try:
            self.mirror.update_monthly_files()
        except ServiceUnavailableError as error:
            self.handle_archive_outage(error)
            self.top_up_from_api()
            return
        live_symbols = self.top_up_from_api()
        try:
            self.top_up_from_archive(live_symbols)
        except ServiceUnavailableError as error:
            self.handle_archive_outage(error)

    def handle_archive_outage(self, error: ServiceUnavailableError) -> None:
        """Log `error` if the store lacks at most the latest months, and otherwise raise it."""
        request = self.request
        coverage = self.coverage
        min_stop_ms = min(request.stop_ms, request.now_ms - MAX_ARCHIVE_AGE_MS)
        if coverage.first_month <= request.first_month and coverage.stop_ms >= min_stop_ms:
            log.warning(f"{error} Continuing with its cached files.")
            return
        message = f"{error} These dates are not completely downloaded. The same command resumes."
        if coverage.first_month <= request.first_month < format_month(coverage.stop_ms):
            message += f" --end_date {format_day(coverage.stop_ms - DAY_MS)} uses the cached bars."
        raise ServiceUnavailableError(message) from None

    def top_up_from_api(self) -> Collection[str]:
        """Extend the contracts that are trading, and return their symbols. On failure, none."""
        request = self.request
        coverage = self.coverage
        archive_stop_ms = self.find_archive_stop()
        is_needed = request.stop_ms >= archive_stop_ms
        if not is_needed and 0 <= request.now_ms - coverage.contact_ms < DAY_MS:
            return ()
        try:
            top_up = ApiTopUp(self.store, request, self.mirror.report_progress)
            markets = top_up.fetch_live_markets()
            self.update_coverage(contact_ms=request.now_ms)
            if not is_needed:
                return ()
            top_up.update_bars(markets, coverage.api_stop_ms)
            known_stop_ms = min(coverage.api_stop_ms, request.stop_ms) - request.bar_ms
            repair_ms = max(known_stop_ms, request.now_ms - MAX_ARCHIVE_AGE_MS)
            start_ms = max(known_stop_ms, archive_stop_ms, request.start_ms)
            top_up.update_funding(markets, start_ms, repair_ms)
        except UserError as error:  # also if ccxt is not installed
            log.debug(str(error))
            reason = re.split(r"[.:](?: |$)", str(error))[0]  # its advice is for a single code
            log.warning(
                f"Binance's API is unavailable, as it always is in some countries: {reason}. "
                "Continuing with its archive, which has a day's bars on the next day, and a "
                "month's funding in the next month."
            )
            return ()
        self.update_coverage(
            stop_ms=max(coverage.stop_ms, request.stop_ms),
            api_stop_ms=max(coverage.api_stop_ms, request.stop_ms),
            api_ms=request.now_ms,
        )
        return markets

    def top_up_from_archive(self, live_symbols: Collection[str]) -> None:
        """Extend the contracts other than `live_symbols` with the archive's daily files."""
        coverage = self.coverage
        stop_ms = self.find_usable_stop()
        self.mirror.update_daily_files(stop_ms, live_symbols)
        if stop_ms > coverage.stop_ms:
            stop_ms = min(stop_ms, self.find_last_complete_day())
        self.update_coverage(
            first_month=min(coverage.first_month, self.request.first_month),
            stop_ms=max(coverage.stop_ms, stop_ms),
        )

    def find_last_complete_day(self) -> int:
        """Return the end of the last day that is stored for nearly all contracts still trading."""
        day_counts: Counter[str] = Counter()
        for symbol in self.store.list_symbols(self.request.interval):
            rows = self.store.read_rows(self.request.interval, symbol)
            end_times = rows[-3 * DAY_MS // self.request.bar_ms :, 0] + self.request.bar_ms
            if len(rows) and rows[-1, -1]:
                day_counts.update(map(format_day, end_times[end_times % DAY_MS == 0] - DAY_MS))
        return find_complete_stop(day_counts, MIN_DAY_FRACTION)

    def iterate_contracts(self, stop_ms: int) -> Iterator[ContractRows]:
        request = self.request
        for symbol in self.store.list_symbols(request.interval):
            bars = self.store.read_rows(request.interval, symbol)
            bars = bars[slice(*np.searchsorted(bars[:, 0], [request.start_ms, stop_ms]))]
            yield ContractRows(symbol, bars, self.store.read_rows(FUNDING, symbol))


def download_perpetuals(
    settings: Settings, date_range: DateRange, report_progress: ProgressCallback
) -> Perpetuals:
    """Update the store under --home, and return every contract's bars for `date_range`.

    They end with the known funding rates, unless the mode makes orders or an end date is given.
    """
    request = BarRequest.from_dates(settings.source.interval, date_range)
    directory = get_download_directory(settings) / "binance"
    needs_latest_bars = settings.mode.makes_orders or bool(date_range[1])
    with open_store(directory) as store, requests.Session() as session:
        mirror = ArchiveMirror(ArchiveClient(session), store, request, report_progress)
        job = UniverseDownload(store, mirror, request, needs_latest_bars)
        if not job.is_current():
            job.update_store()
        stop_ms = min(job.find_usable_stop(), job.coverage.stop_ms)
        table, lots = build_table(job.iterate_contracts(stop_ms), request.bar_ms)
    if file_count := len(mirror.downloaded_keys):
        log.info(f"Downloaded {file_count:,} files of Binance's archive to {directory}.")
    if table.empty:
        raise UserError("Binance's archive has no perpetual between those dates. Change them.")
    if stop_ms < request.stop_ms and not needs_latest_bars:
        log.info(
            f"The bars end with the known funding rates, on {format_day(stop_ms - 1)}. "
            "--end_date today adds the later ones, which pay an assumed rate."
        )
    is_late = request.now_ms - job.coverage.contact_ms > MAX_API_OUTAGE_MS
    return Perpetuals(table, lots, (ARCHIVE_LAG_MS - 1) // request.bar_ms if is_late else 0)
