"""The cache of Binance's bars and funding rates: one SQLite file, so a kill corrupts nothing.

A row is [time, open, high, low, close, volume] or [time, rate], with the time in Unix milliseconds.
"""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from filelock import FileLock

from a3c_trader.utils import UserError

FILE_NAME = "perpetuals.sqlite"
FUNDING = "fundingRate"  # the archive's name of the dataset; the others are named by bar interval
API_PERIOD = ""  # of the rows from the API. It sorts first, so the archive's rows take precedence
ROW_DTYPE = "<f8"
SCHEMA = """
CREATE TABLE IF NOT EXISTS blocks (
    dataset TEXT, symbol TEXT, period TEXT, etag TEXT, content BLOB,
    PRIMARY KEY (dataset, symbol, period)
);
CREATE TABLE IF NOT EXISTS states (name TEXT PRIMARY KEY, content BLOB);
"""


def create_empty_rows(dataset: str) -> np.ndarray:
    return np.empty((0, 2 if dataset == FUNDING else 6))


def merge_rows(dataset: str, blocks: Sequence[bytes]) -> np.ndarray:
    """Return the rows of `blocks` in order of time. Of those with one time, keep the last."""
    column_count = create_empty_rows(dataset).shape[1]
    rows = np.frombuffer(b"".join(blocks), ROW_DTYPE).reshape(-1, column_count)[::-1]
    return rows[np.unique(rows[:, 0], return_index=True)[1]]


class Store:
    """Blocks of rows by dataset, symbol and period, and named states. Threads may share it."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        self.lock = threading.Lock()

    def execute_query(self, query: str, *parameters: object) -> list[Any]:
        with self.lock:
            return self.connection.execute(query, parameters).fetchall()

    def commit_changes(self) -> None:
        with self.lock:
            self.connection.commit()

    def list_symbols(self, dataset: str) -> list[str]:
        query = "SELECT DISTINCT symbol FROM blocks WHERE dataset = ? ORDER BY symbol"
        return [symbol for (symbol,) in self.execute_query(query, dataset)]

    def count_files(self, dataset: str) -> dict[str, int]:
        """Return the number of the archive's files that are stored for each period, in order."""
        query = (
            "SELECT period, COUNT(*) FROM blocks WHERE dataset = ? AND period != ? "
            "GROUP BY period ORDER BY period"
        )
        return dict(self.execute_query(query, dataset, API_PERIOD))

    def read_etag(self, dataset: str, symbol: str, period: str) -> str | None:
        """Return the version of the archive's file that is stored for `period`, if any."""
        query = "SELECT etag FROM blocks WHERE dataset = ? AND symbol = ? AND period = ?"
        return next((row[0] for row in self.execute_query(query, dataset, symbol, period)), None)

    def read_rows(self, dataset: str, symbol: str) -> np.ndarray:
        query = "SELECT content FROM blocks WHERE dataset = ? AND symbol = ? ORDER BY period"
        return merge_rows(dataset, [row[0] for row in self.execute_query(query, dataset, symbol)])

    def add_rows(
        self, dataset: str, symbol: str, rows: np.ndarray, period: str = API_PERIOD, etag: str = ""
    ) -> None:
        """Merge `rows` into the block of `period`, so that a shorter revision removes no row."""
        key = dataset, symbol, period
        query = "SELECT content FROM blocks WHERE dataset = ? AND symbol = ? AND period = ?"
        blocks = [row[0] for row in self.execute_query(query, *key)]
        content = merge_rows(dataset, [*blocks, rows.astype(ROW_DTYPE).tobytes()]).tobytes()
        self.execute_query("REPLACE INTO blocks VALUES (?, ?, ?, ?, ?)", *key, etag, content)

    def read_state[T: msgspec.Struct](self, name: str, state_type: type[T]) -> T:
        """Return the state `name`, or the defaults of `state_type` if it was never written."""
        rows = self.execute_query("SELECT content FROM states WHERE name = ?", name)
        try:
            return msgspec.json.decode(rows[0][0], type=state_type)
        except IndexError, msgspec.DecodeError:
            return state_type()

    def write_state(self, name: str, state: msgspec.Struct) -> None:
        self.execute_query("REPLACE INTO states VALUES (?, ?)", name, msgspec.json.encode(state))


@contextmanager
def open_store(directory: Path) -> Iterator[Store]:
    """Yield the store in `directory`, exclusively. Its changes are kept even after an exception."""
    path = directory / FILE_NAME
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with (
            FileLock(directory / f".{FILE_NAME}.lock"),
            closing(sqlite3.connect(path, check_same_thread=False)) as connection,
        ):
            connection.executescript(SCHEMA)
            store = Store(connection)
            try:
                yield store
            finally:
                store.commit_changes()
    except sqlite3.OperationalError as error:
        raise UserError(f"Cannot use {path}: {error}. Check the disk, and run again.") from None
    except sqlite3.DatabaseError as error:
        raise UserError(f"{path} is damaged: {error}. Delete it to download again.") from None
