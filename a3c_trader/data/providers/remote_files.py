"""Local copies of files on an HTTP server, refreshed by conditional and resumable requests."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import pandas as pd
import requests
from filelock import FileLock

from a3c_trader.data.digests import compute_file_digest
from a3c_trader.data.providers import download
from a3c_trader.data.providers.download import ServiceUnavailableError, TransientServiceError
from a3c_trader.utils import (
    atomic_write,
    resolve_latest_path,
    retry_on_permission_error,
    write_text,
)

REQUEST_TIMEOUT_SECONDS = 30.0  # without a byte
BLOCK_BYTES = 2**16
MAX_FILE_BYTES = 500 * 2**20
CONDITIONS_BY_VALIDATOR = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}

# Takes a downloaded file and the copy that it would replace. Raises ServiceUnavailableError.
type FileValidator = Callable[[Path, Path | None], None]


class FileState(msgspec.Struct):
    """What the server last said about a file.

    Attributes:
        sha256: The digest of the local copy that `conditions` describe.
        conditions: The request headers that get a 304 if the file has not changed.
        checked: When the server last confirmed the copy, or that it has no such file, in UTC.
        max_age: The seconds after `checked` for which the server allows no check.
        is_absent: Whether the server had no such file then.
        partial_etag: The version that the partial file is the beginning of.
    """

    sha256: str = ""
    conditions: dict[str, str] = {}
    checked: str = "1970-01-01"
    max_age: int = 0
    is_absent: bool = False
    partial_etag: str = ""


@dataclass
class RemoteFile:
    """The copy at `path` of the file at `url`. Only a complete and valid download replaces it."""

    url: str
    path: Path
    validate_file: FileValidator

    def __post_init__(self) -> None:
        self.state_path = self.path.with_name(f".{self.path.name}.json")
        self.partial_path = self.path.with_name(f".{self.path.name}.part")
        self.lock_path = self.path.with_name(f".{self.path.name}.lock")
        self.host = urlsplit(self.url).hostname or self.url
        self.state = self.read_state()

    @property
    def local_path(self) -> Path | None:
        path = resolve_latest_path(self.path)
        return path if path.is_file() else None

    @property
    def check_time(self) -> pd.Timestamp:
        return pd.Timestamp(self.state.checked)

    def read_state(self) -> FileState:
        try:
            content = resolve_latest_path(self.state_path).read_bytes()
            state = msgspec.json.decode(content, type=FileState)
            pd.Timestamp(state.checked)
        except OSError, ValueError:
            return FileState()
        return state

    def update_state(self, **changes: object) -> None:
        self.state = msgspec.structs.replace(self.state, **changes)
        write_text(self.state_path, msgspec.json.encode(self.state).decode())

    def refresh_copy(self, session: requests.Session, cancellation: threading.Event) -> bool:
        """Bring the copy up to date, and return whether it was downloaded.

        Setting `cancellation` ends the transfer, which a later call resumes.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.lock_path):
            self.state = self.read_state()  # a concurrent command may have refreshed it
            local_path = self.local_path
            is_intact = bool(local_path and compute_file_digest(local_path) == self.state.sha256)
            age_seconds = (download.get_utc_now() - self.check_time).total_seconds()
            if is_intact and 0 <= age_seconds < self.state.max_age:
                return False
            conditions = self.state.conditions if is_intact else {}
            return download.retry_request(
                lambda: self.request_file(session, conditions, cancellation),
                self.host,
                cancellation.wait,
            )

    def request_file(
        self, session: requests.Session, conditions: dict[str, str], cancellation: threading.Event
    ) -> bool:
        self.raise_if_cancelled(cancellation)
        # A range of a compressed body would not be a range of the file.
        headers = {"Accept-Encoding": "identity", **conditions}
        is_resumable = self.state.partial_etag and self.partial_path.exists()
        if offset := self.partial_path.stat().st_size if is_resumable else 0:
            headers |= {"Range": f"bytes={offset}-", "If-Range": self.state.partial_etag}
        try:
            with session.get(
                self.url, headers=headers, stream=True, timeout=REQUEST_TIMEOUT_SECONDS
            ) as response:
                if offset and self.is_range_mismatched(response, offset):
                    self.partial_path.unlink()
                    return self.request_file(session, conditions, cancellation)
                return self.handle_response(response, cancellation)
        except requests.RequestException as error:
            raise TransientServiceError(
                f"The request for {self.url} failed ({type(error).__name__})."
            ) from None

    def raise_if_cancelled(self, cancellation: threading.Event) -> None:
        if cancellation.is_set():
            raise ServiceUnavailableError(f"The download of {self.url} was cancelled.")

    def is_range_mismatched(self, response: requests.Response, offset: int) -> bool:
        """Return whether `response` has a range that does not continue the partial file."""
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            return response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        is_same_version = response.headers.get("ETag") == self.state.partial_etag
        content_range = response.headers.get("Content-Range", "")
        return not (is_same_version and content_range.startswith(f"bytes {offset}-"))

    def handle_response(self, response: requests.Response, cancellation: threading.Event) -> bool:
        status = response.status_code
        has_file = status in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT)
        if has_file:
            self.receive_body(response, cancellation)
            self.install_partial_file(response)
        elif status in (HTTPStatus.NOT_MODIFIED, HTTPStatus.NOT_FOUND):
            response.content  # noqa: B018, reading it lets the next request reuse the connection
        else:
            is_transient = status == HTTPStatus.TOO_MANY_REQUESTS or status >= 500
            error_type = TransientServiceError if is_transient else ServiceUnavailableError
            raise error_type(f"The request for {self.url} got HTTP {status}.")
        is_absent = status == HTTPStatus.NOT_FOUND
        if is_absent and self.local_path:
            raise ServiceUnavailableError(f"{self.url} no longer exists (HTTP {status}).")
        max_age = re.search(r"\bmax-age=(\d{1,3})\b", response.headers.get("Cache-Control", ""))
        self.update_state(
            checked=download.get_utc_now().isoformat(),
            max_age=int(max_age[1]) if max_age else 0,
            is_absent=is_absent,
        )
        return has_file

    def receive_body(self, response: requests.Response, cancellation: threading.Event) -> None:
        if response.status_code == HTTPStatus.OK:
            self.partial_path.unlink(missing_ok=True)
            etag = response.headers.get("ETag", "")
            # A weak tag does not promise equal bytes.
            self.update_state(partial_etag="" if etag.startswith("W/") else etag)
        with self.partial_path.open("ab") as file:
            for block in response.iter_content(BLOCK_BYTES):
                file.write(block)
                self.raise_if_cancelled(cancellation)
                if file.tell() > MAX_FILE_BYTES:
                    break  # validation rejects the truncated file

    def install_partial_file(self, response: requests.Response) -> None:
        """Replace the copy with the partial file, which holds all of `response`, if it is valid."""
        try:
            self.validate_file(self.partial_path, self.local_path)
        except ServiceUnavailableError:
            self.partial_path.unlink()
            raise
        digest = compute_file_digest(self.partial_path)
        with atomic_write(self.path) as temporary_path:
            retry_on_permission_error(self.partial_path.replace, temporary_path)
        conditions = {
            condition: response.headers[validator]
            for validator, condition in CONDITIONS_BY_VALIDATOR.items()
            if validator in response.headers
        }
        self.update_state(sha256=digest, conditions=conditions, partial_etag="")
