"""Atomic reads and writes of the files in a model directory.

No operating system renames several files atomically, and Windows cannot rename an open file. So a
checkpoint is first written as one archive, which readers prefer until every file is replaced.
"""

import contextlib
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path

from a3c_trader.utils import (
    atomic_write,
    reserve_temporary_path,
    resolve_latest_path,
    retry_on_permission_error,
    sync_file,
)

METADATA_FILE = "model.json"
NETWORK_FILE = "network.keras"
OPTIMIZER_FILE = "optimizer.npz"
METRICS_FILE = "metrics.csv"
ARCHIVE_PATTERN = "pending-*.zip"
MODEL_FILE_PATTERNS = (METADATA_FILE, NETWORK_FILE, ARCHIVE_PATTERN)


def has_model_files(directory: Path) -> bool:
    return any(path for pattern in MODEL_FILE_PATTERNS for path in directory.glob(pattern))


def write_checkpoint(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` to `directory` in one transaction, from which only metrics.csv is exempt."""
    if not directory.exists():
        with contextlib.suppress(PermissionError):
            return create_directory_atomically(directory, files)
    directory.mkdir(exist_ok=True)
    archived_files = {name: content for name, content in files.items() if name != METRICS_FILE}
    write_archive(directory, archived_files)
    # If a file is locked, readers use the archive until a later write succeeds.
    with contextlib.suppress(PermissionError):
        replace_files(directory, archived_files)
        # Delete the oldest first, so that a stale archive is never the only one left.
        for archive_path in list_archives(directory):
            retry_on_permission_error(archive_path.unlink)
    if METRICS_FILE in files:
        with atomic_write(directory / METRICS_FILE) as temporary_path:
            temporary_path.write_bytes(files[METRICS_FILE])


def create_directory_atomically(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` to a hidden staging directory, and rename it to `directory`."""
    staging_directory = directory.with_name(f".{directory.name}")
    staging_directory.mkdir(parents=True, exist_ok=True)
    try:
        for name, content in files.items():
            (staging_directory / name).write_bytes(content)
            sync_file(staging_directory / name)
        retry_on_permission_error(staging_directory.rename, directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def list_archives(directory: Path) -> list[Path]:
    """Return the paths of the pending archives in `directory`, oldest first."""
    return sorted(path for path in directory.glob(ARCHIVE_PATTERN) if path.stem[-9:].isdecimal())


def write_archive(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` to a new archive in `directory`.

    No rename is needed for atomicity, because a truncated zip file fails to open.
    """
    sequence_number = max((int(path.stem[-9:]) for path in list_archives(directory)), default=0) + 1
    path = directory / ARCHIVE_PATTERN.replace("*", f"{sequence_number:09}")
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    except OSError:
        path.unlink(missing_ok=True)
        raise
    sync_file(path)


def replace_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write all `files` to temporary paths, and then rename them to their paths in `directory`."""
    with contextlib.ExitStack() as stack:
        renames = {
            stack.enter_context(reserve_temporary_path(directory / name)): directory / name
            for name in files
        }
        for temporary_path, path in renames.items():
            temporary_path.write_bytes(files[path.name])
            sync_file(temporary_path)
            if path.exists():
                # Renaming a locked file to itself fails, before any file has been replaced.
                retry_on_permission_error(path.replace, path)
        for temporary_path, path in renames.items():
            retry_on_permission_error(temporary_path.replace, path)


def read_checkpoint(directory: Path, *names: str) -> dict[str, bytes]:
    """Return the contents of the readable files among `names`, preferring the newest archive."""
    files = {}
    for name in names:
        with contextlib.suppress(OSError):
            files[name] = resolve_latest_path(directory / name).read_bytes()
    for path in reversed(list_archives(directory)):
        with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return files | {
                name: archive.read(name) for name in archive.namelist() if name in names
            }
    return files
