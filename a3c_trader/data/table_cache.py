"""The cache of parsed long tables, so that a run parses only the files that have changed.

An entry is a pure function of a file's bytes, the `ParseOptions` and the program. All later steps
run on every call, so a warm run cannot differ from a cold one. An entry holds its key, a checksum,
a JSON header and raw arrays, which are read in place from a memory map. Any failure to read or
write one only costs time.
"""

import contextlib
import hashlib
import logging
import mmap
import os
import time
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pandas as pd

from a3c_trader import __version__
from a3c_trader.data.digests import compute_file_digest
from a3c_trader.data.readers.long_tables import LongTable, LongTableSummary, ParseOptions
from a3c_trader.data.readers.table import Table

log = logging.getLogger("a3c_trader")

MIN_SOURCE_BYTES = 2**18  # a smaller file is parsed about as fast as its entry is read
MAX_CACHE_BYTES = 4 * 2**30
MAX_WRITE_SECONDS = 3600  # an older temporary file was left by a killed process
PREFETCH_THREAD_COUNT = 2
INTEGER_BYTES = 8
NUMERIC_KINDS = "biufM"


class EntryHeader(msgspec.Struct):
    """A `LongTable` without its arrays, which follow in the order of the two `*_dtypes`.

    The fields from `custom_dtypes` on describe its `custom_table`.
    """

    summary: LongTableSummary
    column_dtypes: dict[str, str]
    custom_dtypes: dict[str, str]
    line_range: tuple[int, int]
    is_text_file: bool
    has_comma_grouping: bool


def encode_table(table: LongTable) -> list[memoryview]:
    """Return the parts of the content of `table`, without copying its arrays."""
    custom_table = table.custom_table
    fields = custom_table.extra_fields
    header = EntryHeader(
        table.summary,
        {name: values.dtype.str for name, values in table.columns.items()},
        {name: dtype.str for name, dtype in fields.dtypes.items()},
        (fields.index.start, fields.index.stop),
        custom_table.is_text_file,
        custom_table.has_comma_grouping,
    )
    header_bytes = msgspec.json.encode(header)
    arrays = [*table.columns.values(), *(column.to_numpy() for _, column in fields.items())]
    return [
        memoryview(len(header_bytes).to_bytes(INTEGER_BYTES) + header_bytes),
        *(np.ascontiguousarray(values).view(np.uint8).data for values in arrays),
    ]


def decode_table(content: memoryview, source_name: str) -> LongTable:
    """Return the table that `encode_table` gave `content` for. Its columns are views of that."""
    offset = INTEGER_BYTES + int.from_bytes(content[:INTEGER_BYTES])
    header = msgspec.json.decode(content[INTEGER_BYTES:offset], type=EntryHeader)

    def read_arrays(dtypes: dict[str, str], row_count: int) -> dict[str, np.ndarray]:
        nonlocal offset
        arrays = {}
        for name, dtype in dtypes.items():
            arrays[name] = np.frombuffer(content, dtype, row_count, offset)  # refuses objects
            offset += arrays[name].nbytes
        return arrays

    columns = read_arrays(header.column_dtypes, sum(header.summary.row_counts))
    line_numbers = pd.RangeIndex(*header.line_range)
    custom_columns = read_arrays(header.custom_dtypes, len(line_numbers))
    custom_table = Table(
        source_name,
        pd.DataFrame(index=line_numbers),
        pd.DataFrame(custom_columns, line_numbers, copy=True),  # these outlive the map
        code=None,
        has_header=True,
        is_text_file=header.is_text_file,
        has_comma_grouping=header.has_comma_grouping,
    )
    return LongTable(header.summary, columns, custom_table)


class FileVersion(NamedTuple):
    inode: int
    size: int
    modified_time: int

    @classmethod
    def from_path(cls, path: Path) -> FileVersion:
        status = path.stat()
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


@cache
def compute_program_digest() -> str:
    """Return a digest of the code that parses tables, which changes more often than the version."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    parts = [__version__, np.__version__, pd.__version__, *map(compute_file_digest, paths)]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def compute_checksum(*parts: memoryview) -> bytes:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum.to_bytes(INTEGER_BYTES)


def is_cacheable(table: LongTable) -> bool:
    """Return whether `table` has only numbers in its rows, and no warning to repeat."""
    custom_table = table.custom_table
    dtypes = [values.dtype for values in table.columns.values()]
    dtypes += custom_table.extra_fields.dtypes.tolist()
    if not all(isinstance(dtype, np.dtype) and dtype.kind in NUMERIC_KINDS for dtype in dtypes):
        return False
    # Custom columns are parsed with the decimal mark of the prices' text, which is not stored.
    needs_price_text = len(custom_table.fields.columns) and len(custom_table.extra_fields.columns)
    return not needs_price_text and not table.summary.has_invalid_rows


@dataclass(frozen=True)
class TableCache:
    """One entry in `directory` for each source file, as parsed with `options`."""

    directory: Path
    options: ParseOptions
    prefetched_tables: dict[Path, LongTable | None] = field(default_factory=dict)

    def prefetch_entries(
        self, sources: Iterable[Path], run_meanwhile: Callable[[], object]
    ) -> None:
        """Verify any entries of `sources` in threads, which release the GIL to do so."""
        if cached_sources := [source for source in sources if self.get_entry_path(source).exists()]:
            with ThreadPoolExecutor(PREFETCH_THREAD_COUNT) as pool:
                tables = pool.map(self.read_entry, cached_sources)
                run_meanwhile()
                self.prefetched_tables.update(zip(cached_sources, tables, strict=True))

    def load_table(self, source: Path, parse: Callable[[], LongTable | None]) -> LongTable | None:
        """Return the entry of `source`, or else `parse()`, which is stored if it is a table."""
        try:
            version = FileVersion.from_path(source)
        except OSError:
            return parse()  # which reports the error
        if version.size < MIN_SOURCE_BYTES:
            return parse()
        if table := self.prefetched_tables.pop(source, None) or self.read_entry(source):
            return table
        if (table := parse()) and is_cacheable(table):
            try:
                key = self.compute_key(source)
                if FileVersion.from_path(source) == version:  # or the key is not that of `table`
                    self.write_entry(self.get_entry_path(source), key, table)
            except (OSError, UnicodeError) as error:
                log.debug(f"{source.name} is not cached: {error}")
        return table

    def get_entry_path(self, source: Path) -> Path:
        identity = os.fsencode(source.absolute()) + repr(self.options).encode()
        return self.directory / f"{hashlib.sha256(identity).hexdigest()[:32]}.table"

    def compute_key(self, source: Path) -> bytes:
        return f"{compute_program_digest()} {compute_file_digest(source)} {self.options}\n".encode()

    def read_entry(self, source: Path) -> LongTable | None:
        """Return the entry of `source`, unless it is absent, outdated or damaged."""
        entry_path = self.get_entry_path(source)
        try:
            with entry_path.open("rb") as file:
                key = self.compute_key(source)
                if file.read(len(key)) != key:
                    return None
                checksum = file.read(INTEGER_BYTES)
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            content = memoryview(mapping)[len(key) + INTEGER_BYTES :]
            if compute_checksum(content) != checksum:
                return None
            table = decode_table(content, source.name)
        except OSError, TypeError, ValueError:
            return None
        with contextlib.suppress(OSError):
            os.utime(entry_path)  # which marks it as recently used
        return table

    def write_entry(self, entry_path: Path, key: bytes, table: LongTable) -> None:
        parts = encode_table(table)
        free_bytes = MAX_CACHE_BYTES - len(key) - INTEGER_BYTES - sum(map(len, parts))
        if free_bytes < 0:
            return
        self.directory.mkdir(parents=True, exist_ok=True)
        self.evict_entries(free_bytes)
        # The checksum makes a flush to disk needless, which would slow a cold run.
        temporary_path = entry_path.with_suffix(f".{os.urandom(8).hex()}.tmp")
        try:
            with temporary_path.open("wb") as file:
                file.writelines([key, compute_checksum(*parts), *parts])
            temporary_path.replace(entry_path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def evict_entries(self, max_bytes: int) -> None:
        """Delete abandoned temporary files, and the least recent entries beyond `max_bytes`."""
        statuses = {}
        for path in [*self.directory.glob("*.table"), *self.directory.glob("*.tmp")]:
            with contextlib.suppress(OSError):
                statuses[path] = path.stat()
        byte_count = 0
        for path, status in sorted(statuses.items(), key=lambda item: -item[1].st_mtime):
            byte_count += status.st_size
            is_old = time.time() - status.st_mtime > MAX_WRITE_SECONDS
            if byte_count > max_bytes or (path.suffix == ".tmp" and is_old):
                with contextlib.suppress(OSError):
                    path.unlink()
