"""Whether a checkpoint may be written at a path, and what that would replace."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from scalemul._errors import CheckpointError, FormatError

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
# Any other folder inside a checkpoint is somebody's work, such as .git or a training run's steps.
_OWN_FOLDERS = (".cache", "additional_chat_templates")


def resolved(folder: str | os.PathLike[str]) -> Path:
    """A link stays a link, and the folder that it points to is written."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise FormatError(f"folder is {folder!r}; expected a path")
    return Path(os.path.realpath(os.path.expanduser(folder)))  # noqa: PTH111 - Path's can raise


def check_destination(folder: Path, overwrite: bool, sources: Iterable[Path] = ()) -> None:
    """`sources` are paths that must survive."""
    if not os.path.lexists(folder):
        return
    if not folder.is_dir():
        raise CheckpointError(f"{folder} is not a folder; expected a folder or a new name")
    for source in sources:
        if source.resolve().is_relative_to(folder):
            raise CheckpointError(f"{folder} holds the source, {source}; expected another folder")
    # A rename cannot replace the one, and would leave the user's shell in a deleted folder.
    if os.path.ismount(folder) or Path.cwd().is_relative_to(folder):
        what = "is a mount point" if os.path.ismount(folder) else "holds the working directory"
        raise CheckpointError(
            f"{folder} {what}, so it cannot be replaced; expected a folder inside it or beside it"
        )
    if not (names := sorted(path.name for path in folder.iterdir())):
        return
    has_weights = any(any(folder.glob(pattern)) for pattern in _WEIGHTS)
    if "config.json" not in names or not has_weights:
        raise CheckpointError(
            f"{folder} holds {names[0]} and no checkpoint; expected a new or empty folder. Only a "
            "checkpoint is ever overwritten"
        )
    if not overwrite:
        raise CheckpointError(
            f"{folder} already holds a checkpoint; expected a new or empty folder. To replace it, "
            "pass overwrite=True or --overwrite"
        )
    for name in names:
        if name not in _OWN_FOLDERS and (folder / name).is_dir():
            raise CheckpointError(
                f"{folder} holds the folder {name}, which overwriting would delete; expected only "
                "a checkpoint's files"
            )


def check_room(folder: Path, nbytes: int) -> None:
    disk = shutil.disk_usage(folder.parent)
    if disk.total and disk.free < nbytes:  # some network file systems report no size
        raise CheckpointError(
            f"the disk of {folder} has {disk.free:,} bytes free; expected at least {nbytes:,}"
        )
