"""Single-threaded BLAS for library calls, to match the command line.

A multithreaded sum rounds differently, and training amplifies that into a different ledger.
"""

import contextlib
import threading
from collections.abc import Iterator

from threadpoolctl import threadpool_limits

_lock = threading.Lock()
# One entry per active call. All refer to the first limiter, which stores the host's setting.
_active_limiters: list[threadpool_limits] = []


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. Restore the host's setting when the last concurrent call exits."""
    with _lock:
        limiter = _active_limiters[0] if _active_limiters else threadpool_limits(1, "blas")
        _active_limiters.append(limiter)
    try:
        yield
    finally:
        with _lock:
            _active_limiters.pop()
            if not _active_limiters:
                limiter.restore_original_limits()
