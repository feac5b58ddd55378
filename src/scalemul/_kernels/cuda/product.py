"""What the tuned kernels share: their demands on a problem, and the Product of product.cuh."""

import ctypes
import importlib
import struct
from typing import Any

import torch
from torch import Tensor

from scalemul._errors import KernelLoadError
from scalemul._formats.blocks import block_count
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._kernels.cuda.compiler import Source
from scalemul._qtensor import QTensor
from scalemul._selection.problem import Problem
from scalemul._targets.table import GPUS
from scalemul._targets.target import why_too_old

SCALE_BLOCK = 128
MAX_EXTENT = 2**31 - 2**16  # rows and columns are 32-bit, with room for a tile past the end
# Asked of L2 while the previous kernel ends. Much more slows that kernel by what it gains here.
PREFETCH_BYTES = 5 << 20

C_TYPES = {torch.bfloat16: "Bf16", torch.float16: "Fp16", torch.float32: "Fp32"}
BIAS_TYPES = {None: 0, torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}

_PER_CALL = struct.Struct("5Q3q")
_PER_PLAN = struct.Struct("3q9i4x")

TRAITS = {
    "backends": "cuda",
    "k_multiple": 16,
    "contiguous_rows": True,
    "alignment": 16,
    "block_offset_multiple": 16,
}


def rejects(problem: Problem) -> str | None:
    target = problem.target
    if target.name not in GPUS:
        return f"is not built for {target}, which is not in the table of targets"
    if reason := why_too_old(target, "cuda", GPUS[target.name].first_cuda):
        return reason
    if max(problem.m, problem.n, problem.k) > MAX_EXTENT:
        return f"M, N and K must be at most {MAX_EXTENT}"
    return None


def k_blocks(problem: Problem) -> int:
    return block_count(problem.k, SCALE_BLOCK, problem.b.block_offset[1])


def load_driver() -> Any:
    try:
        return importlib.import_module("scalemul._kernels.cuda.driver")
    except ImportError as error:
        raise KernelLoadError(f"cuda-bindings is missing ({error})") from error


def source_for(name: str, problem: Problem, constants: dict[str, int], macros: str = "") -> Source:
    x, w, target = problem.signature["a"], problem.signature["b"], problem.target
    codes = FP8_ELEMENTS[w.element]
    lines = [
        f"using Activation = {C_TYPES[x.dtype]};",
        f"using Codes = Fp8<Activation, {codes.mantissa_bits}, {codes.bias}>;",
        f"using Output = {C_TYPES[problem.out_dtype]};",
        *(f"constexpr int {constant} = {int(value)};" for constant, value in constants.items()),
        macros,
    ]
    tile = f"{constants['TOKENS']}x{constants['ROWS']}"
    return Source(
        name,
        "\n".join(lines),
        entry_point=f"scalemul_{name}_{x.element}_{w.element}_{tile}",
        architecture=target.name + "a" * ("wgmma" in target.features),
    )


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
