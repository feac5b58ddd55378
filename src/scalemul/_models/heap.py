"""Keeps a load's resident memory near what the model holds."""

import ctypes
import platform

_BYTES_BETWEEN_TRIMS = 16 << 20


class HeapTrimmer:
    """glibc keeps the freed temporaries that lie between weights: nearly half their size again."""

    def __init__(self) -> None:
        self._trim = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None
        self._bytes = 0

    def after_reading(self, count: int) -> None:
        self._bytes += count
        if self._trim is not None and self._bytes >= _BYTES_BETWEEN_TRIMS:
            self._trim(0)
            self._bytes = 0
