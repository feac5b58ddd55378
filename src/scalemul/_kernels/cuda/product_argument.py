"""Packs the Product of product.cuh."""

import ctypes
import struct
from typing import Any

from torch import Tensor

from scalemul._formats.blocks import WHOLE
from scalemul._formats.tensor_format import TensorFormat, block_of, is_microscaled
from scalemul._kernels.cuda.product import BIAS_TYPES, is_prepared, is_scaled_along_k, k_offsets
from scalemul._qtensor import QTensor
from scalemul._selection.problem import Layout, Problem

_SCALES, _OPERANDS = struct.Struct("Q2q"), struct.Struct("4Qq2Qf")
_PER_PLAN = struct.Struct("24x3i4x 24x3i4x 64x 3q8i")  # the whole, with gaps for those
_W_SCALES_AT = 40
STACK_AT, _STACK_BYTES = _PER_PLAN.size, 104  # see ragged_product.py


def _scale_rows(format: TensorFormat, layout: Layout, rows: int) -> tuple[int, int, int]:
    """The fields of Scales that a plan fixes."""
    side = block_of(format)[0] if format.scale else WHOLE
    return rows, layout.block_offset[0], min(side.bit_length() - 1, 31)


class ProductArgument:
    """A Product in host memory. What a plan fixes is written once, and the rest for each call."""

    def __init__(
        self, problem: Problem, prefetch_k: int, w_read_once: bool, x_rows: int = 0
    ) -> None:
        self.bytes = ctypes.create_string_buffer(STACK_AT + _STACK_BYTES)
        x, w, itemsize = problem.signature["a"], problem.signature["b"], problem.out_dtype.itemsize
        self._x_is_scaled = x.scale is not None
        self._x_steps, self._w_steps = is_scaled_along_k(x), is_scaled_along_k(w)
        self._w_scale_strides = None
        if is_prepared(problem) and is_microscaled(w):
            self._w_scale_strides = problem.k // block_of(w)[1], 1
        _PER_PLAN.pack_into(
            self.bytes,
            0,
            *_scale_rows(x, problem.a, x_rows or problem.m),
            *_scale_rows(w, problem.b, problem.n),
            *(layout.strides[0] for layout in (problem.a, problem.b, problem.out)),
            problem.m,
            problem.n,
            problem.k,
            *k_offsets(problem),
            BIAS_TYPES[problem.bias_dtype],
            problem.out.row_alignment(itemsize) >= 2 * itemsize,
            prefetch_k,
            w_read_once,
        )

    def fill(
        self,
        x: Any,
        w: QTensor,
        bias: Tensor | None,
        y: Tensor,
        x_global: Tensor | None = None,
        x_unit: float = 1.0,
    ) -> tuple[int, int, int]:
        """Returns the addresses of x, w and y. The last two serve an x that was widened."""
        if self._x_is_scaled:
            row_stride, k_stride = x.scale.stride()
            _SCALES.pack_into(
                self.bytes, 0, x.scale.data_ptr(), row_stride, k_stride * self._x_steps
            )
            x = x.data
        (codes, scale), w_global = w._held, w.global_scale
        row_stride, k_stride = self._w_scale_strides or scale.stride()[-2:]
        _SCALES.pack_into(
            self.bytes, _W_SCALES_AT, scale.data_ptr(), row_stride, k_stride * self._w_steps
        )
        addresses = x.data_ptr(), codes.data_ptr(), y.data_ptr()
        addend = (0, 0) if bias is None else (bias.data_ptr(), bias.stride(-1))
        _OPERANDS.pack_into(
            self.bytes,
            2 * _W_SCALES_AT,
            *addresses,
            *addend,
            0 if x_global is None else x_global.data_ptr(),
            0 if w_global is None else w_global.data_ptr(),
            x_unit,
        )
        return addresses
