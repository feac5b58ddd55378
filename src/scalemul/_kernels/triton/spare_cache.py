"""Lets Triton work when its cache folder is read-only or full.

Triton reads each kernel and launcher back from the file that it has just written, so it cannot do
without a folder. What its own holds is still used, since a read-only one is often warm.
"""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager


@functools.cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="scalemul-triton-", ignore_cleanup_errors=True)


class _SpareCache(FileCacheManager):
    """One entry. From its first miss on, it lies in a folder that ends with the process."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        with contextlib.suppress(OSError):  # from making the entry's folder, which it does last
            super().__init__(key, override, dump)
        # The folders for debugging are no cache, and stay where they are.
        self._spare = self.cache_dir if override or dump else str(Path(_spare_folder().name, key))

    def has_file(self, filename: str) -> bool:
        if not super().has_file(filename):
            self.cache_dir: str = self._spare
        return super().has_file(filename)

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        self.cache_dir = self._spare
        return super().put(data, filename, binary)


def use_spare_cache() -> None:
    """For the rest of the process. A program's own cache manager stays."""
    _spare_folder()
    if knobs.cache.manager_class is None:
        knobs.cache.manager_class = _SpareCache
