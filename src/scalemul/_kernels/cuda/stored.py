"""What the passes around a product share on the host: the Matrix of stored.cuh, and the launch."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from scalemul._formats import fragments
from scalemul._formats.tensor_format import TensorFormat, has_global_scale
from scalemul._kernels.cuda import product
from scalemul._kernels.cuda.compiler import Source
from scalemul._qtensor import PREPARED, STANDARD, QTensor
from scalemul._selection.problem import Layout
from scalemul._targets import Target

WARPS, THREADS, SPAN = 8, 256, 256  # as in stored.cuh

_PER_CALL, _PER_PLAN = struct.Struct("2Q2q"), struct.Struct("32x 2q2i")


def matrix_type(format: TensorFormat, packing: str = STANDARD) -> str:
    """In C++. A pass that only moves bytes may be given any 8-bit format."""
    codes = {"e2m1": "E2m1", "e5m2": "E5m2"}.get(format.element, "E4m3")
    parts = [codes, "NvScales" if has_global_scale(format) else "MxScales", packing.upper()]
    if packing == PREPARED and format.element == "e2m1":
        moves = fragments.bit_moves().items()
        listed = ", ".join(f"stored::Move<{turn}, {mask % 2**32:#x}u>" for turn, mask in moves)
        parts.append(f"Fragments<{listed}>")
    return "stored::Matrix<{}>".format(", ".join(f"stored::{part}" for part in parts))


def source_for(name: str, target: Target, types: dict[str, str], **constants: int) -> Source:
    lines = [f"using {alias} = {each};\n" for alias, each in types.items()]
    lines += [f"constexpr int {constant} = {int(v)};\n" for constant, v in constants.items()]
    return Source(name, "".join(lines), f"scalemul_{name}", target.name)


class MatrixArgument:
    """A Matrix in host memory. What a plan fixes is written once, and the rest for each call."""

    def __init__(self, layout: Layout, rows: int, k: int) -> None:
        self.bytes = ctypes.create_string_buffer(_PER_PLAN.size)
        _PER_PLAN.pack_into(self.bytes, 0, *layout.strides, rows, k)

    def fill(self, q: QTensor) -> None:
        codes, scales = q._held
        strides = scales.stride()  # packed scales have more, and the kernel reads none of them
        _PER_CALL.pack_into(
            self.bytes, 0, codes.data_ptr(), scales.data_ptr(), strides[0], strides[1]
        )


def launcher(
    source: Source,
    target: Target,
    device: torch.device,
    grid: tuple[int, int],
    matrices: Sequence[MatrixArgument],
    fields: str,
) -> Callable[..., None]:
    """Call it with a QTensor for each matrix, and then the `fields` of the kernel's last struct."""
    last, count = struct.Struct(fields), len(matrices)
    last_bytes = ctypes.create_string_buffer(last.size)

    def fill(*operands: Any) -> None:
        for matrix, q in zip(matrices, operands, strict=False):
            matrix.fill(q)
        last.pack_into(last_bytes, 0, *operands[count:])

    return product.load_driver().Launcher(
        source,
        device.index,
        [*(matrix.bytes for matrix in matrices), last_bytes],
        fill,
        grid=grid,
        threads=THREADS,
        early_start="early_start" in target.features,
    )
