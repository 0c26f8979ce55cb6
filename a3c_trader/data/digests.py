"""Digests that identify the content of files."""

import hashlib
from pathlib import Path

BLOCK_BYTES = 2**22  # large, because a thread waits for the GIL twice in each block


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        digest = hashlib.sha256()
        block = memoryview(bytearray(min(BLOCK_BYTES, path.stat().st_size + 1)))
        while byte_count := file.readinto(block):
            digest.update(block[:byte_count])
    return digest.hexdigest()
