"""Compiled kernels on disk. The cache is disposable: whatever cannot be read is compiled again."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

DIGEST_BYTES = hashlib.sha256().digest_size


def _path(key: str) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("SCALEMUL_CACHE_DIR") or f"{caches}/scalemul"
    return Path(folder, "cubins-v1", key).expanduser()  # a RuntimeError for a user with no home


def load(key: str) -> bytes | None:
    """A file is a cubin and then its digest, so one that was cut off or damaged is a miss."""
    try:
        stored = _path(key).read_bytes()
    except (OSError, RuntimeError):
        return None
    cubin, digest = stored[:-DIGEST_BYTES], stored[-DIGEST_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == digest else None


def store(key: str, cubin: bytes) -> None:
    """Renames a finished file into place, so that no other process sees a part of it."""
    # No folder, or a full or read-only one, costs the next process a compile and no more.
    with contextlib.suppress(OSError, RuntimeError):
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            unfinished.write_bytes(cubin + hashlib.sha256(cubin).digest())
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
