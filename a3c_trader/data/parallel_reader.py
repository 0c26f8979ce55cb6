"""Multiprocess reading of a directory that has one price file per ticker.

`ProcessPoolExecutor` is not used because it cannot recover from every worker crash. Its workers
share one result pipe, whose write end the parent also keeps open. If a worker is killed while it
sends a result larger than the pipe's buffer, as these results are, the executor waits forever for
the remainder. Here each worker has a separate pipe, so a crash raises `EOFError` or `OSError`,
and the worker's files are read again sequentially.
"""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from ctypes import Array, c_byte
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection
from pathlib import Path

from a3c_trader.data.universe_loader import DuplicateCodeError, UniverseLoader
from a3c_trader.processes import SPAWN_CONTEXT, exit_with_parent, start_child_process
from a3c_trader.utils import UserError, get_cpu_count

log = logging.getLogger("a3c_trader")

MIN_PARALLEL_FILE_COUNT = (
    120  # with fewer files, starting a process takes about as long as it saves
)
FILES_PER_CHUNK = 10
MAX_WORKER_COUNT = 7

type FileSources = Sequence[tuple[str, Path]]  # (ticker, path) pairs
type ChunkResult = tuple[int, UniverseLoader | None, list[logging.LogRecord]]


def read_chunk(empty_loader: UniverseLoader, sources: FileSources) -> UniverseLoader | None:
    """Return a copy of `empty_loader` with `sources` loaded.

    Return None unless every file is a readable table of one distinct ticker. Other files must be
    read by a single loader.
    """
    loader = deepcopy(empty_loader)
    with contextlib.suppress(DuplicateCodeError, UserError):
        for source in sources:
            loader.add_table(*source)
        return None if loader.long_table_suffixes or loader.file_errors_by_suffix else loader
    return None


def claim_chunks(is_claimed: Array[c_byte]) -> Iterator[int]:
    """Yield the index of each unclaimed chunk, after setting its flag in the shared `is_claimed`.

    There is no lock: if two processes claim the same chunk, it is merely read twice.
    """
    for chunk_index in range(len(is_claimed)):
        if not is_claimed[chunk_index]:
            is_claimed[chunk_index] = True
            yield chunk_index


def run_worker(
    connection: Connection, empty_loader: UniverseLoader, is_claimed: Array[c_byte]
) -> None:
    """Receive the chunks on `connection`, read the unclaimed ones, and send back the results.

    Results are sent only at the end, because a busy parent drains the pipe more slowly than a
    worker fills it. None marks the end of the results.
    """
    exit_with_parent()
    log.setLevel(logging.DEBUG)
    with contextlib.suppress(EOFError, OSError):
        chunks = connection.recv()
        results = deque[ChunkResult]()
        for chunk_index in claim_chunks(is_claimed):
            log_handler = BufferingHandler(10**6)
            log.handlers = [log_handler]
            chunk_loader = read_chunk(empty_loader, chunks[chunk_index])
            results.append((chunk_index, chunk_loader, log_handler.buffer))
        while results:
            connection.send(results.popleft())
        connection.send(None)


def read_files_in_parallel(
    loader: UniverseLoader,
    sources: FileSources,
    report_progress: Callable[[float], None],
    on_workers_started: Callable[[], object],
) -> FileSources:
    """Add `sources` to `loader` in parallel, and return those that must be read sequentially.

    `on_workers_started` runs in this process while the workers initialize. This process then reads
    chunks too.
    """
    empty_loader = deepcopy(loader)
    chunks = [
        sources[start_index : start_index + FILES_PER_CHUNK]
        for start_index in range(1, len(sources), FILES_PER_CHUNK)
    ]
    if get_cpu_count() < 2 or not (first_loader := read_chunk(empty_loader, sources[:1])):
        return sources
    is_claimed = SPAWN_CONTEXT.RawArray(c_byte, len(chunks))
    chunk_loaders: dict[int, UniverseLoader | None] = {}
    worker_count = min(get_cpu_count() - 1, MAX_WORKER_COUNT)
    workers = [
        start_child_process(run_worker, empty_loader, is_claimed, daemon=True)
        for _ in range(worker_count)
    ]

    def send_chunks() -> None:
        for _, connection in workers:
            with contextlib.suppress(OSError):
                connection.send(chunks)

    try:
        # Sending can block until a worker has initialized, so it runs in a thread.
        threading.Thread(target=send_chunks, daemon=True).start()
        on_workers_started()
        for chunk_index in claim_chunks(is_claimed):
            chunk_loaders[chunk_index] = read_chunk(empty_loader, chunks[chunk_index])
            report_progress(sum(is_claimed) / len(chunks))
        for _, connection in workers:
            with contextlib.suppress(EOFError, OSError):  # a crashed worker's chunks stay unread
                for chunk_index, chunk_loader, log_records in iter(connection.recv, None):
                    chunk_loaders[chunk_index] = chunk_loader
                    for record in log_records:
                        if log.isEnabledFor(record.levelno):
                            log.handle(record)
    finally:
        for process, _ in workers:
            process.kill()
            process.join()
    for chunk_loader in filter(None, [first_loader, *map(chunk_loaders.get, range(len(chunks)))]):
        loader.merge_results(chunk_loader)
    return [
        source
        for chunk_index, chunk in enumerate(chunks)
        if not chunk_loaders.get(chunk_index)
        for source in chunk
    ]
