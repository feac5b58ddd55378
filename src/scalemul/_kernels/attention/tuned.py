"""What the tuned attention kernels share on the host: their demands and their arguments."""

import ctypes
import struct
from typing import Any

from torch import Tensor

from scalemul._formats.signature import FormatSignature
from scalemul._kernels.attention.problem import AttentionProblem, signatures_for, why_too_long
from scalemul._kernels.cuda import product
from scalemul._kernels.cuda.compiler import Source
from scalemul._qtensor import QTensor

TRAITS = {"backends": "cuda", "contiguous_rows": True, "alignment": 16}

_ADDRESSES, _SIZES = struct.Struct("12Q"), struct.Struct("17q11i2f4x")


def signatures(op: str) -> list[FormatSignature]:
    return [each for each in signatures_for(op) if each["kv"].element != "e4m3fnuz"]


def rejects(problem: AttentionProblem) -> str | None:
    return product.why_not_built_for(problem.target) or why_too_long(problem)


def source_for(
    name: str, problem: AttentionProblem, constants: dict[str, int], *lines: str
) -> Source:
    target, kv = problem.target, problem.signature["kv"].element
    config = [
        f"using Float = {product.C_TYPES[problem.out_dtype]};",
        *(f"constexpr int {each} = {int(value)};" for each, value in constants.items()),
        f"constexpr int DIM = {problem.k};",
        *lines,
    ]
    architecture = product.architecture_of(target)
    return Source(name, "\n".join(config) + "\n", f"scalemul_{name}_{kv}_{problem.k}", architecture)


def sizes_of(problem: AttentionProblem, workers: int = 0) -> ctypes.Array[Any]:
    """The Sizes of attention.cuh."""
    strides = [
        stride * problem.format_of(operand).dtype.itemsize
        for operand in problem.OPERANDS
        for stride in getattr(problem, operand).outer_strides
    ]
    behind, (scale, cap) = problem.window or max(problem.m, problem.n), problem.score_factors
    packed = _SIZES.pack(
        *strides,
        *problem.keys.scale_strides,
        *problem.values.scale_strides,
        *problem.table_strides,
        problem.m,
        problem.n,
        problem.sequences,
        problem.heads,
        problem.kv_heads,
        min(problem.pages, 2**31 - 1),
        problem.page_size,
        behind,
        1 if problem.causal else behind,
        product.BIAS_TYPES[problem.bias_dtype],
        workers,
        ctypes.c_float(scale).value,  # which, unlike struct, lets it overflow
        cap or 0,
    )
    return ctypes.create_string_buffer(packed, len(packed))


class Addresses:
    """That of attention.cuh, in host memory."""

    def __init__(self) -> None:
        self.bytes = ctypes.create_string_buffer(_ADDRESSES.size)

    def fill(self, q: Tensor, k: Any, v: Any, *rest: Tensor | None) -> None:
        """It takes a launch's arguments, and then the kernel's scratch memory."""
        if isinstance(k, QTensor):
            parts = q, k.data, v.data, k.scale, v.scale, *rest
        else:
            parts = q, k, v, None, None, *rest
        _ADDRESSES.pack_into(self.bytes, 0, *[0 if t is None else t.data_ptr() for t in parts])
