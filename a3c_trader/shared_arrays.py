"""Large read-only arrays that worker processes share through a memory-mapped file."""

import mmap
import os
import sys
import tempfile
from multiprocessing import reduction
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike


class SharedArray:
    """An array backed by a temporary file, which the OS deletes even if the processes crash.

    Pickling it for another process sends the file descriptor, not the data.
    """

    def __init__(self, dtype: DTypeLike, *row_shape: int, file: IO[bytes] | None = None) -> None:
        self.dtype = np.dtype(dtype)
        self.row_shape = row_shape
        self.file = file or tempfile.TemporaryFile()  # noqa: SIM115
        self._array: np.ndarray | None = None

    @classmethod
    def from_array(cls, values: np.ndarray) -> SharedArray:
        shared_array = cls(values.dtype, *values.shape[1:])
        shared_array.append(values)
        return shared_array

    def append(self, rows: np.ndarray) -> None:
        self.file.write(np.ascontiguousarray(rows, self.dtype).data)

    @property
    def array(self) -> np.ndarray:
        """A read-only view of the rows appended before the first access."""
        if self._array is None:
            self.file.flush()
            memory_map = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ)
            self._array = np.frombuffer(memory_map, self.dtype).reshape(-1, *self.row_shape)
        return self._array

    def release_pages(self) -> None:
        """Unmap the file, so that its pages stop counting toward this process's memory."""
        self._array = None

    def __del__(self) -> None:
        self.file.close()

    def __reduce__(self) -> tuple[Any, ...]:
        self.file.flush()
        if sys.platform == "win32":
            import _winapi
            import msvcrt

            handle = msvcrt.get_osfhandle(self.file.fileno())
            duplicate_handle = reduction.DupHandle(handle, _winapi.FILE_GENERIC_READ)
        else:
            duplicate_handle = reduction.DupFd(self.file.fileno())
        return rebuild_shared_array, (duplicate_handle, self.dtype, self.row_shape)


def rebuild_shared_array(
    duplicate_handle: Any, dtype: np.dtype, row_shape: tuple[int, ...]
) -> SharedArray:
    """Unpickle a `SharedArray` from `duplicate_handle`, a `DupFd` or a Windows `DupHandle`."""
    descriptor = duplicate_handle.detach()
    if sys.platform == "win32":
        import msvcrt

        descriptor = msvcrt.open_osfhandle(descriptor, os.O_RDONLY)
    return SharedArray(dtype, *row_shape, file=os.fdopen(descriptor, "rb"))
