"""The yearly files of FinanceData's marcap, which has every Korean share since 1995."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd
import requests
from pyarrow import ArrowException, parquet

from a3c_trader.data.providers import download
from a3c_trader.data.providers.download import (
    DateRange,
    ServiceUnavailableError,
    TransientServiceError,
)
from a3c_trader.data.providers.remote_files import RemoteFile
from a3c_trader.data.timestamps import DAY
from a3c_trader.utils import UserError

log = logging.getLogger("a3c_trader")

DEFAULT_URL = "https://raw.githubusercontent.com/FinanceData/marcap/master/data"
URL_VARIABLE = "A3C_MARCAP_URL"
FIRST_YEAR = 1995
KOREAN_UTC_OFFSET = pd.Timedelta(hours=9)
WARM_UP_DURATION = 400 * DAY  # before --start_date, for the features over a year of bars
REQUIRED_COLUMNS = ("Date", "Code", "Close", "Changes", "Marcap")
MIN_RETAINED_ROW_FRACTION = 0.9  # a revision that drops more rows is a fault of the source
CONNECTION_COUNT = 4

type ProgressCallback = Callable[[float, str], None]


def download_marcap(
    directory: Path, date_range: DateRange, report_progress: ProgressCallback
) -> list[Path]:
    """Update the files in `directory` that `date_range` needs, and return them, oldest first."""
    base_url = (os.environ.get(URL_VARIABLE) or DEFAULT_URL).rstrip("/")
    if not base_url.lower().startswith(("http://", "https://")):
        raise UserError(f"{URL_VARIABLE} must start with https:// or http://. Correct or unset it.")
    files = {
        year: RemoteFile(
            f"{base_url}/marcap-{year}.parquet",
            directory / f"marcap-{year}.parquet",
            partial(validate_yearly_file, year),
        )
        for year in list_required_years(date_range)
    }
    try:
        refresh_files(list(files.values())[::-1], report_progress)
    except ServiceUnavailableError as error:
        validate_offline_files(files, error)
        log.warning(f"{error} Continuing with the files in {directory}.")
    paths = {year: path for year, file in files.items() if (path := file.local_path)}
    validate_years(list(files), list(paths), base_url)
    return list(paths.values())


def get_current_year() -> int:
    return (download.get_utc_now() + KOREAN_UTC_OFFSET).year


def list_required_years(date_range: DateRange) -> range:
    start, end = date_range
    first_year = (pd.Timestamp(start) - WARM_UP_DURATION).year if start else FIRST_YEAR
    last_year = min(int(end[:4]), get_current_year()) if end else get_current_year()
    if not (years := range(max(first_year, FIRST_YEAR), last_year + 1)):
        raise UserError(f"--universe krx runs from {FIRST_YEAR} to today. Change the dates.")
    return years


def refresh_files(files: Sequence[RemoteFile], report_progress: ProgressCallback) -> None:
    """Refresh `files` until one fails. The first goes alone, so that an outage is retried once."""
    cancellation = threading.Event()
    downloaded_count = 0
    with requests.Session() as session, ThreadPoolExecutor(CONNECTION_COUNT) as pool:
        try:
            report_progress(0.0, "downloading")
            downloaded_count += files[0].refresh_copy(session, cancellation)
            outcomes = pool.map(lambda file: file.refresh_copy(session, cancellation), files[1:])
            for completed_count, is_downloaded in enumerate(outcomes, 2):
                downloaded_count += is_downloaded
                report_progress(completed_count / len(files), "downloading")
        finally:
            cancellation.set()
            pool.shutdown(cancel_futures=True)
    if downloaded_count:
        directory = files[0].path.parent
        log.info(f"Downloaded {downloaded_count} of marcap's {len(files)} files to {directory}.")


def read_dates(path: Path, columns: Sequence[str] | None = None) -> pd.DatetimeIndex:
    """Return the date of each row in `path`, after decoding its `columns`, or else all of them."""
    with path.open("rb") as file:
        table = parquet.ParquetFile(file).read(columns)
    return pd.DatetimeIndex(table.select(columns or REQUIRED_COLUMNS)["Date"].to_numpy())


def validate_yearly_file(year: int, path: Path, previous_path: Path | None) -> None:
    """Raise unless `path` has marcap's rows of `year`, and those that `previous_path` has."""
    read_errors = ArrowException, OSError, KeyError, TypeError, ValueError
    try:
        dates = read_dates(path)
    except read_errors:
        dates = pd.DatetimeIndex([])
    if not (dates.year == year).any():
        raise TransientServiceError(f"The server sent a corrupt marcap-{year}.parquet.")
    previous_dates = dates
    with contextlib.suppress(*read_errors):  # a damaged copy has nothing to lose
        previous_dates = read_dates(previous_path, ["Date"]) if previous_path else dates
    is_shorter = len(dates) < MIN_RETAINED_ROW_FRACTION * len(previous_dates)
    if is_shorter or dates.max() < previous_dates.max():
        raise ServiceUnavailableError(
            f"The server's marcap-{year}.parquet lacks bars that {previous_path} has. "
            "To accept it, delete that file."
        )


def validate_offline_files(files: dict[int, RemoteFile], error: ServiceUnavailableError) -> None:
    """Raise `error` if one of `files`, by year, was never fetched or would leave a gap.

    Without the current year alone, the bars are merely stale.
    """
    last_year = max((year for year, file in files.items() if file.local_path), default=0)
    for year, file in files.items():
        is_optional = file.state.is_absent or year == last_year + 1 == get_current_year()
        is_missing = not file.local_path and not is_optional
        is_truncated = file.local_path and file.state.sha256 and file.check_time.year <= year
        if is_missing or (is_truncated and year < last_year):
            raise ServiceUnavailableError(
                f"{error} The year {year} is not completely downloaded. The same command resumes, "
                "and --start_date and --end_date can select other years."
            ) from None


def validate_years(required_years: list[int], years: list[int], base_url: str) -> None:
    """Raise UserError unless `years` are consecutive, and warn of other `required_years`."""
    if not years:
        raise UserError(
            f"{base_url} has no file for {required_years[0]} to {required_years[-1]}. "
            f"Check the dates, and {URL_VARIABLE} if it is set."
        )
    if gap_years := sorted({*range(years[0], years[-1])} - {*years}):
        raise ServiceUnavailableError(
            f"{base_url} has no file for {gap_years[0]}. Try again later, or select other years "
            "with --start_date and --end_date."
        )
    # The file of a new year appears after its first session.
    if {*required_years} - {*years, get_current_year()}:
        log.warning(f"{base_url} has files only for {years[0]} to {years[-1]}.")
