"""With SCALEMUL_CAPTURE=FILE, each distinct problem that a process runs joins that shapes file."""

import os
import threading
import warnings
from pathlib import Path
from typing import BinaryIO

from scalemul._selection import shapes_file
from scalemul._selection.layout_names import UNNAMED, layout_name
from scalemul._selection.problem import Problem

VARIABLE = "SCALEMUL_CAPTURE"
HEADER = ",".join(shapes_file.COLUMNS).encode()
MAX_LINES = shapes_file.MAX_LINES * 9 // 10  # with room for other processes' last rows


class _CaptureFile:
    """It follows what other processes append, so that they seldom repeat each other's rows."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.is_stopped = False
        self._forget()

    def _forget(self) -> None:
        self._rows: set[bytes] = set()
        self._bytes_read = self._lines_read = 0

    def add(self, name: str, row: bytes) -> None:
        if row in self._rows:
            return
        self.path = self.path or Path(name).absolute()  # the process may change folder later
        with self.path.open("a+b", buffering=0) as file:
            lead = self._catch_up(file)
            if row not in self._rows:
                _append_whole(file, lead + row + b"\n")
        self._rows.add(row)

    def _catch_up(self, file: BinaryIO) -> bytes:
        """Reads the lines that are new, and returns what must come before another."""
        size = file.seek(0, os.SEEK_END)
        if size < self._bytes_read:  # it was emptied or deleted
            self._forget()
        if size == 0:
            return HEADER + b"\n"
        file.seek(0)
        if file.readline(len(HEADER) + 2).rstrip(b"\r\n") != HEADER:
            raise ValueError("it holds something else; expected a new file or an earlier capture")
        file.seek(self._bytes_read)
        news = file.read(min(size, shapes_file.MAX_BYTES) - self._bytes_read)
        self._bytes_read += len(news)
        self._lines_read += news.count(b"\n")
        if self._lines_read >= MAX_LINES or size > shapes_file.MAX_BYTES * 9 // 10:
            raise ValueError("it is as long as a shapes file may be")
        self._rows.update(news.splitlines())
        file.seek(size - 1)
        return b"" if file.read(1) == b"\n" else b"\n"


def _append_whole(file: BinaryIO, data: bytes) -> None:
    """In one write, which no other process's can split. Half a row would spoil the file."""
    if (count := file.write(data)) < len(data):
        file.truncate(file.tell() - count)
        raise OSError("there is no room for another row")


_files: dict[str, _CaptureFile] = {}
_lock = threading.Lock()


def capture(problem: Problem) -> None:
    """A file that cannot take the row gives one warning, and the call goes on."""
    if not (name := os.environ.get(VARIABLE)):
        return
    # No row can describe any other layout, so that one is left as a comment.
    row = "# " * (layout_name(problem) == UNNAMED) + shapes_file.row_of(problem)
    with _lock:
        file = _files.setdefault(name, _CaptureFile())
        if file.is_stopped:
            return
        try:
            file.add(name, row.encode())
            return
        except (OSError, ValueError) as error:
            file.is_stopped = True
            message = f"scalemul captures no more shapes in {name} ({VARIABLE}): {error}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
