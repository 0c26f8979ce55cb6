"""Types and the retry policy shared by the providers, and the cache in data/downloads/."""

import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from a3c_trader.data.providers.connections import get_connection
from a3c_trader.data.timestamps import DAY, format_timestamp
from a3c_trader.serialization import JsonObject
from a3c_trader.utils import UserError, atomic_write, resolve_latest_path, write_text

log = logging.getLogger("a3c_trader")

RETRY_DELAYS_SECONDS = (2.0, 5.0, 15.0)
OFFLINE_HINT = "--code NASDAQ works offline, and --data reads a local file."
CACHE_TTL = pd.Timedelta(minutes=10)  # consecutive runs that end today reuse one download
MAX_UTC_OFFSET = pd.Timedelta(hours=12)
MAX_HOLIDAY_DURATION = 12 * DAY  # the Korea Exchange was closed from 2017-09-30 to 2017-10-09
MAX_RECORDED_GAP_COUNT = 100
# After this many bars, the slowest moving average is bit-identical for any initial value.
WARM_UP_BAR_COUNT = 3000
KOREAN_SYMBOL_PATTERN = re.compile(r"\.K[SQ]$|\^K[SQ]\d")
KOREAN_CLOSE_FINAL_TIME = pd.Timedelta(hours=7)  # 16:00 in Seoul, in UTC
# What yfinance and ccxt raise when a response does not have the expected structure.
PARSE_ERRORS = (AttributeError, LookupError, TypeError, ValueError)

type DateRange = tuple[str | None, str | None]  # inclusive ISO dates; None is unbounded


class ServiceUnavailableError(UserError):
    """The provider is unavailable, although the request may be valid."""


class TransientServiceError(ServiceUnavailableError):
    """The provider is unavailable, and a retry may succeed."""


class UnlistedCodeError(UserError):
    """The provider has no current bars of the code, as after a delisting."""

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(f"{reason} {hint}")
        self.reason = reason


@dataclass(frozen=True)
class Download:
    bars: pd.DataFrame
    source: str
    funding: pd.DataFrame | None = None
    is_fund: bool = False
    start: str | None = None  # the first date covered, or None for the full history
    end: str | None = None  # the last date requested, if newer bars were excluded
    expiry_time: pd.Timestamp | None = None  # when the next bar is complete, in UTC
    fresh_until: pd.Timestamp | None = None  # no further bar can be complete before this UTC time
    skipped_ranges: list[tuple[int, int]] = field(default_factory=list)  # never requested; Unix ms


def get_utc_now() -> pd.Timestamp:
    """Return the current UTC time as a naive timestamp."""
    return pd.Timestamp.now("UTC").tz_localize(None)


def get_bar_duration(interval: str) -> pd.DateOffset | pd.Timedelta:
    if interval == "1mo":
        return pd.DateOffset(months=1)
    return pd.Timedelta({"1d": "24h", "1wk": "168h"}.get(interval, interval.replace("m", "min")))


def is_intraday(interval: str) -> bool:
    return interval.endswith(("m", "h"))


def retry_request[T](request: Callable[[], T], provider: str, sleep: Callable[[float], Any]) -> T:
    """Return `request()`, retrying a `TransientServiceError` after each of `RETRY_DELAYS_SECONDS`.

    `sleep` performs each delay. Once the retries of a request to `provider` have failed, the run's
    later requests are not retried until one succeeds.
    """
    import tenacity  # deferred, because most runs download nothing

    connection = get_connection(provider)
    if connection.is_suspended:
        raise ServiceUnavailableError(connection.failure_message)
    retry_count = 0 if connection.failure_count else len(RETRY_DELAYS_SECONDS)

    def log_retry(state: tenacity.RetryCallState) -> None:
        log.info(f"A request to {provider} failed. Trying again in {state.upcoming_sleep:g} s.")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TransientServiceError),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_DELAYS_SECONDS)),
        stop=tenacity.stop_after_attempt(retry_count + 1),
        before_sleep=log_retry,
        sleep=sleep,
        reraise=True,
    )
    try:
        response = retrying(request)
    except ServiceUnavailableError as error:
        connection.record_failure(str(error))
        raise
    except UserError:
        connection.failure_count = 0  # the provider responded, and rejected the code
        raise
    connection.failure_count = 0
    return response


def read_cached_frame(path: Path) -> pd.DataFrame:
    """Read the cached CSV file `path` into a DataFrame indexed by date."""
    frame = pd.read_csv(path, index_col="date")
    return frame.set_axis(pd.DatetimeIndex(frame.index))


class DownloadCache:
    """The cached bars and funding rates of one ticker, and a JSON file of their metadata."""

    def __init__(self, directory: Path, stem: str, interval: str) -> None:
        self._bars_path = directory / f"{stem}.csv"
        self._funding_path = directory / f"{stem}.funding.csv"
        self._metadata_path = directory / f"{stem}.json"
        self.bars_journal_path = self._bars_path.with_suffix(".part")
        self.funding_journal_path = self._funding_path.with_suffix(".part")
        self.lock_path = directory / f".{stem}.lock"
        self.interval = interval
        self.metadata: JsonObject = {}  # the JSON file's content; empty if nothing is cached

    @property
    def bars_path(self) -> Path:
        return resolve_latest_path(self._bars_path)

    @property
    def funding_path(self) -> Path:
        return resolve_latest_path(self._funding_path)

    def read_bars(self) -> pd.DataFrame:
        """Return the cached bars, even without metadata. A missing or corrupt file has none."""
        try:
            return read_cached_frame(self.bars_path)
        except FileNotFoundError, ValueError:
            return pd.DataFrame(index=pd.DatetimeIndex([]))

    def refresh_files(
        self,
        date_range: DateRange,
        download: Callable[[], Download],
        is_complete: Callable[[], bool],
        allow_stale: bool,
    ) -> None:
        """Store `download()`, unless the cache covers `date_range` and `is_complete()` is true.

        With `allow_stale`, the cache is used during an outage if `date_range` has no end.
        """
        self.lock_path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.lock_path):
            self.load_metadata()
            is_covered = self.is_range_covered(*date_range)
            try:
                if not (is_covered and is_complete()):
                    fetch_time = get_utc_now()
                    result = download()
                    self.store_download(result, fetch_time)
                    self.delete_journals()
                    log.info(
                        f"Saved {len(result.bars):,} bars from {result.source} to {self.bars_path}."
                    )
            except UserError as error:
                if not self.metadata:
                    raise
                self.fall_back_to_cache(error, is_covered, allow_stale and not date_range[1])
        self.log_gaps(*date_range)

    def fall_back_to_cache(self, error: UserError, is_covered: bool, allow_stale: bool) -> None:
        """Log a warning if the cached bars are usable despite `error`, and otherwise raise it."""
        cached_range = "from {first} to {last}".format(**self.metadata)
        is_outage = isinstance(error, ServiceUnavailableError)
        if isinstance(error, UnlistedCodeError):
            log.warning(f"{error.reason} Continuing with the cached bars, {cached_range}.")
        elif is_covered or (is_outage and allow_stale):
            log.warning(f"{error} Continuing with the cached bars, {cached_range}.")
        elif is_outage:
            raise ServiceUnavailableError(
                f"{error} The cached bars run {cached_range}: "
                "--start_date and --end_date can use them."
            ) from None
        else:
            raise error

    def delete_journals(self) -> None:
        for journal_path in (self.bars_journal_path, self.funding_journal_path):
            journal_path.unlink(missing_ok=True)

    def load_metadata(self) -> None:
        """Read `metadata` from its file. Treat a missing or corrupt cache as empty."""
        try:
            self.metadata = (
                json.loads(resolve_latest_path(self._metadata_path).read_bytes())
                if self.bars_path.exists()
                else {}
            )
            if self.metadata and "next" not in self.metadata:
                self.migrate_legacy_format()
        except OSError, KeyError, ValueError:
            self.metadata = {}

    def migrate_legacy_format(self) -> None:
        """Rewrite a cache whose metadata has no "next" key, keeping only the reliable bars."""
        metadata = self.metadata
        bars = read_cached_frame(self.bars_path)
        source = metadata["source"]
        fetch_time = pd.Timestamp(metadata["fetched"])
        fetch_date = fetch_time.normalize()
        is_korean = KOREAN_SYMBOL_PATTERN.search(source)
        if is_korean and fetch_time - fetch_date < KOREAN_CLOSE_FINAL_TIME:
            bars = bars[bars.index < fetch_date]
        if bars.empty:
            raise ValueError("the cache has no complete bars")
        # Older releases ended an exchange download at the first empty page, so the bars may stop
        # long before `fetch_time`.
        end = None if source.startswith("Yahoo") else f"{bars.index[-1] - DAY:%Y-%m-%d}"
        download = Download(bars, source, None, metadata["is_fund"], metadata["start"], end)
        self.store_download(download, fetch_time)

    def store_download(self, download: Download, fetch_time: pd.Timestamp) -> None:
        """Write the tables of `download` and their metadata. `fetch_time` is in UTC."""
        tables = (download.bars, self._bars_path), (download.funding, self._funding_path)
        for frame, path in tables:
            if frame is not None:
                with atomic_write(path) as temporary_path:
                    frame.to_csv(temporary_path, index_label="date")
        start_times = download.bars.index
        end_times = start_times + get_bar_duration(self.interval)
        gaps = pd.Series(start_times[1:] - end_times[:-1])
        if download.source.startswith("Yahoo"):
            max_expected_gap = MAX_HOLIDAY_DURATION
        else:
            max_expected_gap = (end_times[0] - start_times[0]) / 2
        gap_indices = gaps[gaps > max_expected_gap].nlargest(MAX_RECORDED_GAP_COUNT).index
        self.metadata = {
            "source": download.source,
            "fetched": fetch_time.isoformat(),
            "expires": download.expiry_time and download.expiry_time.isoformat(),
            "fresh_until": download.fresh_until and download.fresh_until.isoformat(),
            "skipped": download.skipped_ranges,
            "start": download.start,
            "end": download.end,
            "first": f"{start_times[0]:%Y-%m-%d}",
            "last": f"{start_times[-1]:%Y-%m-%d}",
            "next": format_timestamp(end_times[-1]),
            "holes": [
                [format_timestamp(start_times[index]), format_timestamp(start_times[index + 1])]
                for index in gap_indices
            ],
            "is_fund": download.is_fund,
        }
        write_text(self._metadata_path, json.dumps(self.metadata, indent=2))

    def is_range_covered(self, start: str | None, end: str | None) -> bool:
        """Return whether the cached bars are up to date for the dates from `start` to `end`."""
        metadata = self.metadata
        bar_duration = get_bar_duration(self.interval)
        if not metadata or (metadata["start"] and (start is None or start < metadata["start"])):
            return False
        if self.overlaps_skipped_range(start, end):
            return False
        if end and pd.Timestamp(end) + DAY <= pd.Timestamp(metadata["next"]):
            return True
        if metadata["end"] and (end is None or end > metadata["end"]):
            return False
        fetch_time = pd.Timestamp(metadata["fetched"])
        if end:
            # A weekly or monthly bar that starts by `end` is complete only well after `end`.
            completion_time = max(pd.Timestamp(end) + DAY, pd.Timestamp(end) + bar_duration)
            if fetch_time > completion_time + MAX_UTC_OFFSET:
                return True
        expiry_time = pd.Timestamp(metadata["expires"] or fetch_time + bar_duration)
        fresh_until = pd.Timestamp(metadata.get("fresh_until") or fetch_time)
        return get_utc_now() < max(fresh_until, min(fetch_time + CACHE_TTL, expiry_time))

    def overlaps_skipped_range(self, start: str | None, end: str | None) -> bool:
        """Return whether bars from the warm-up of `start` to `end` have never been requested."""
        for skipped_range in self.metadata.get("skipped", ()):
            start_time, stop_time = pd.to_datetime(skipped_range, unit="ms")
            warm_up_stop_time = stop_time + WARM_UP_BAR_COUNT * get_bar_duration(self.interval)
            starts_before_stop = not start or pd.Timestamp(start) < warm_up_stop_time
            if starts_before_stop and (not end or pd.Timestamp(end) + DAY > start_time):
                return True
        return False

    def log_gaps(self, start: str | None, end: str | None) -> None:
        """Log a warning about the longest gap in the bars from `start` to `end`, if any."""
        gaps = [
            (gap_start, gap_end)
            for gap_start, gap_end in self.metadata["holes"]
            if (not start or gap_end > start) and (not end or gap_start[:10] <= end)
        ]
        if gaps:
            log.warning(
                "{} has no bars between {} and {}".format(self.metadata["source"], *gaps[0])
                + (", the longest of several gaps." if gaps[1:] else ".")
                + " Nothing is traded during a gap, and an open position is held."
            )
