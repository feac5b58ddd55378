"""What the tuned kernels share: their demands on a problem, and the Product of product.cuh."""

import ctypes
import importlib
import struct
from typing import Any

import torch
from torch import Tensor

from scalemul._errors import KernelLoadError
from scalemul._formats.blocks import block_count
from scalemul._qtensor import QTensor
from scalemul._selection.problem import Problem

SCALE_BLOCK = 128
MAX_EXTENT = 2**31 - 2**16  # rows and columns are 32-bit, with room for a tile past the end
# Asked of L2 while the previous kernel ends. Much more slows that kernel by what it gains here.
PREFETCH_BYTES = 5 << 20

C_TYPES = {torch.bfloat16: "Bf16", torch.float16: "Fp16", torch.float32: "Fp32"}
BIAS_TYPES = {None: 0, torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}

_PER_CALL = struct.Struct("5Q3q")
_PER_PLAN = struct.Struct("3q9i4x")


def rejects(problem: Problem) -> str | None:
    if problem.target.name != "sm_90":
        return f"needs sm_90, not {problem.target}"
    if problem.k % 16:
        return f"K is {problem.k}, and it needs a multiple of 16"
    if max(problem.m, problem.n, problem.k) > MAX_EXTENT:
        return f"M, N and K must be at most {MAX_EXTENT}"
    for name, layout in (("a", problem.a), ("b", problem.b), ("out", problem.out)):
        if layout.strides[1] != 1:
            return f"{name} has a stride of {layout.strides[1]} along its rows, and it needs 1"
    for name, layout, itemsize in (("a", problem.a, 2), ("b", problem.b, 1)):
        if layout.row_alignment(itemsize) < 16:
            return f"{name}'s rows are {layout.row_alignment(itemsize)}-byte aligned; it needs 16"
    if any(offset % 16 for offset in problem.b.block_offset):
        return f"b starts at {problem.b.block_offset} in a scale block; it needs multiples of 16"
    return None


def k_blocks(problem: Problem) -> int:
    return block_count(problem.k, SCALE_BLOCK, problem.b.block_offset[1])


def load_driver() -> Any:
    try:
        return importlib.import_module("scalemul._kernels.cuda.driver")
    except ImportError as error:
        raise KernelLoadError(f"cuda-bindings is missing ({error})") from error


def config_header(problem: Problem, **constants: int) -> str:
    lines = [
        f"using Activation = {C_TYPES[problem.signature['a'].dtype]};",
        f"using Output = {C_TYPES[problem.out_dtype]};",
        *(f"constexpr int {name} = {int(value)};" for name, value in constants.items()),
    ]
    return "\n".join(lines) + "\n"


class ProductArgument:
    """A Product in host memory. What a plan fixes is written once, and the rest for each call."""

    def __init__(self, problem: Problem, prefetch_k: int, w_read_once: bool) -> None:
        self.bytes = ctypes.create_string_buffer(_PER_CALL.size + _PER_PLAN.size)
        itemsize = problem.out_dtype.itemsize
        _PER_PLAN.pack_into(
            self.bytes,
            _PER_CALL.size,
            *(layout.strides[0] for layout in (problem.a, problem.b, problem.out)),
            problem.m,
            problem.n,
            problem.k,
            *problem.b.block_offset,
            BIAS_TYPES[problem.bias_dtype],
            problem.out.row_alignment(itemsize) >= 2 * itemsize,
            prefetch_k,
            w_read_once,
        )

    def fill(self, x: Tensor, w: QTensor, bias: Tensor | None, y: Tensor) -> None:
        _PER_CALL.pack_into(
            self.bytes,
            0,
            x.data_ptr(),
            w.data.data_ptr(),
            w.scale.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            y.data_ptr(),
            0 if bias is None else bias.stride(0),
            *w.scale.stride(),
        )
