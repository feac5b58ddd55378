"""One safetensors file: what its header lists, and the bytes of each tensor.

safetensors parses and checks the header. The bytes are then read by offset, because in 0.8 its
`pread` backend reads a whole stack to return one matrix and fails on F4, and its `mmap` backend
keeps all that was read resident. No descriptor stays open between reads.
"""

import ctypes
import math
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from scalemul._errors import CheckpointError

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_LFS_POINTER = b"version https://git-lfs"
MAX_NAME, MAX_DIMENSIONS, MAX_ELEMENTS = 1024, 16, 2**40


@dataclass(frozen=True, eq=False)
class TensorFile:
    path: Path
    metadata: dict[str, str] = field(repr=False)
    stamp: tuple[int, int]  # shows whether the header's offsets still hold


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor as it lies in a file."""

    name: str
    file: TensorFile
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, index: int | None = None) -> Tensor:
        """Into memory of its own on the CPU: all of it, or one item of dim 0."""
        shape = self.shape if index is None else self.shape[1:]
        size = math.prod(shape) * self.dtype.itemsize
        raw = torch.empty(size, dtype=torch.uint8, device="cpu")
        try:
            with self.file.path.open("rb") as stream:
                stream.seek(self.start + size * (index or 0))
                # `.numpy()` would bar resizing the storage for good, which FSDP does.
                count = stream.readinto((ctypes.c_char * size).from_address(raw.data_ptr()))
                is_intact = count == size and _stamp(os.fstat(stream.fileno())) == self.file.stamp
        except OSError as error:
            raise self.error(f"cannot be read ({error.strerror})", "its file to stay") from None
        if not is_intact:
            raise self.error("is in a file that changed after it was opened", "it to stay as it is")
        return raw.view(self.dtype).view(shape) if size else raw.new_empty(shape, dtype=self.dtype)

    def error(self, fault: str, expected: str) -> CheckpointError:
        return CheckpointError(f"{self.file.path}: {self.name} {fault}; expected {expected}")


def read_header(path: Path) -> dict[str, Stored]:
    from safetensors import SafetensorError, safe_open

    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe would block
            raise OSError("it is not a file")
        with path.open("rb") as stream:
            head = stream.read(len(_LFS_POINTER))
        if head == _LFS_POINTER:
            raise CheckpointError(
                f"{path} is a Git LFS pointer; expected the file itself: run `git lfs pull`"
            )
        with safe_open(path, "pt", backend="pread") as opened:
            file = TensorFile(path, opened.metadata() or {}, _stamp(status))
            views = ((name, opened.get_slice(name)) for name in opened.offset_keys())
            listed = [(name, view.get_dtype(), view.get_shape()) for name, view in views]
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"{path} is cut off, damaged or unreadable ({error!s:.300}); expected a whole "
            "safetensors file"
        ) from None
    # The format allows no gaps, so each tensor starts where the one before it ends.
    tensors, start = {}, 8 + int.from_bytes(head[:8], "little")
    for name, dtype, shape in listed:
        if fault := _fault_of(name, dtype, shape):
            raise CheckpointError(f"{path}: {name:.200} {fault}")
        if dtype == "F4":  # the header counts nibbles, and torch pairs of them
            shape[-1] //= 2
        tensors[name] = Stored(name, file, _DTYPES[dtype], tuple(shape), start)
        start += tensors[name].nbytes
    return tensors


def _fault_of(name: str, dtype: str, shape: list[int]) -> str | None:
    """What safetensors allows, and torch or the readers cannot take."""
    if len(name) > MAX_NAME:
        return f"has a name of {len(name)} characters; expected at most {MAX_NAME}"
    if dtype not in _DTYPES:
        return f"has dtype {dtype}; expected one that torch has"
    if len(shape) > MAX_DIMENSIONS:
        return f"has {len(shape)} dimensions; expected at most {MAX_DIMENSIONS}"
    # The size of the file puts no bound on the other sides of an empty tensor.
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        return f"has shape {shape}; expected sides that multiply to at most 2^40"
    if dtype == "F4" and shape[-1] % 2:
        return f"has shape {shape}; expected whole bytes a row"
    return None


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
