"""Makes a folder appear whole or not at all.

.NAME.scalemul-partial/   beside NAME, so on the same file system
    lock                  held while a process writes
    new/                  becomes NAME
    old/                  what NAME was, from just before that until it is deleted
"""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from scalemul._checkpoints.writing.destination import check_destination, check_room, resolved
from scalemul._checkpoints.writing.signals import unwinding_on_signals
from scalemul._errors import CheckpointError, FormatError


@contextlib.contextmanager
def staged(
    destination: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    sources: Iterable[Path] = (),
    nbytes: int = 0,
) -> Iterator[Path]:
    """Yields an empty folder for about `nbytes`, which takes `destination`'s place on success."""
    if not isinstance(overwrite, bool):
        raise FormatError(f"overwrite is {overwrite!r}; expected True or False")
    folder, sources = resolved(destination), list(sources)
    with reporting_failures(folder), unwinding_on_signals():
        check_destination(folder, overwrite, sources)
        with _workplace(folder) as (new, old):
            check_destination(folder, overwrite, sources)  # a killed run's may just have come back
            check_room(folder, nbytes)
            new.mkdir()
            yield new
            for path in (*new.rglob("*"), new):
                flush(path)
            check_destination(folder, overwrite, sources)  # minutes have passed
            if folder.exists():
                shutil.copymode(folder, new)
                folder.rename(old)
            new.rename(folder)
            flush(folder.parent)


@contextlib.contextmanager
def reporting_failures(folder: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot write {folder} ({error})") from error


def flush(path: Path) -> None:
    """To the disk. Otherwise a rename could outlive a power cut that the contents do not."""
    if os.name == "posix":  # Windows opens no folder, and flushes only what is open for writing
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _workplace(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Its name is fixed, so that a run finds what a killed one left."""
    from filelock import FileLock, Timeout

    place = folder.with_name(f".{folder.name}.scalemul-partial")
    if place.is_symlink():
        raise CheckpointError(f"{place} is a link; expected that name to be free")
    place.mkdir(parents=True, exist_ok=True)
    new, old, lock = place / "new", place / "old", FileLock(place / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise CheckpointError(f"{folder} is being written by another run; expected one") from None
    try:
        _tidy(folder, new, old)
        yield new, old
    finally:
        try:
            _tidy(folder, new, old)
        finally:
            lock.release()
        with contextlib.suppress(OSError):  # the next run may have moved in
            (place / "lock").unlink(missing_ok=True)
            place.rmdir()


def _tidy(folder: Path, new: Path, old: Path) -> None:
    if old.exists() and new.exists() and not folder.exists():  # stopped between the two renames
        old.rename(folder)
    for leftover in (old, new):
        if leftover.exists():
            (leftover / "config.json").unlink(missing_ok=True)  # first, so that nothing loads it
            shutil.rmtree(leftover)
