"""What the tuned grouped products share: their demands, and the Stack of product.cuh."""

import struct
from dataclasses import replace
from typing import Any

from torch import Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.cuda import product
from scalemul._kernels.cuda.product_argument import STACK_AT, ProductArgument
from scalemul._selection.expert_problems import ACTIVATIONS, GroupedProblem

GATE_SIDE = 16  # gates that lie together, as the kernels with the weight on the left see them

_PER_CALL, _PER_PLAN = struct.Struct("3Q3qQq"), struct.Struct("64x q4i2f8x")


def rejects(problem: GroupedProblem) -> str | None:
    if problem.activation and (width := problem.n // 2) % GATE_SIDE:
        return f"the intermediate size is {width}, and it needs a multiple of {GATE_SIDE}"
    return product.rejects(problem)


def most_token_tiles(problem: GroupedProblem, tokens: int) -> int:
    """Whatever the offsets. It also leaves enough to cover the rows past the last group."""
    return min(problem.m, ceil_div(problem.m, tokens) + problem.groups)


def rows_per_group(problem: GroupedProblem) -> float:
    return problem.m / problem.groups


def constants(problem: GroupedProblem, gate_side: int = GATE_SIDE) -> dict[str, int]:
    """For config.cuh."""
    activation = problem.activation
    return {
        "IS_GROUPED": True,
        "IS_GATHERED": problem.source_rows > 0,
        "GATE_SIDE": gate_side if activation else 0,
        "ACTIVATION": ACTIVATIONS.index(activation.name) if activation else 0,
    }


def y_width(problem: GroupedProblem) -> int:
    """In elements of out_dtype, each of which holds two codes if y is requantized."""
    return problem.n // (2 if problem.activation else 1) // (2 if problem.requantized else 1)


class StackArgument:
    """A Product in host memory, with its Stack."""

    def __init__(self, problem: GroupedProblem, prefetch_k: int = 0) -> None:
        self._requantizes = problem.requantized is not None
        if self._requantizes:
            problem = replace(problem, out=replace(problem.out, strides=(y_width(problem), 1)))
        is_read_once = rows_per_group(problem) <= 2
        self._product = ProductArgument(
            problem, prefetch_k, is_read_once, x_rows=problem.source_rows
        )
        self.bytes, gate = self._product.bytes, problem.activation
        _PER_PLAN.pack_into(
            self.bytes,
            STACK_AT,
            problem.b.stack_stride,
            problem.groups,
            y_width(problem),
            problem.zeroes_rest,
            problem.follows_first,
            *((gate.alpha, gate.limit) if gate else (0, 0)),
        )

    def fill(
        self,
        x: Any,
        w: Any,
        offsets: Tensor | None,
        bias: Tensor | None,
        y: Any,
        sources: Tensor | None = None,
        counters: Tensor | None = None,
    ) -> tuple[int, int, int]:
        """Returns the addresses of x, w and y."""
        scale, whole, y_scales = w._held[1], w.global_scale, (0, 0)
        if self._requantizes:
            y, y_scales = y.data, (y.scale.data_ptr(), y.scale.stride(1))
        _PER_CALL.pack_into(
            self.bytes,
            STACK_AT,
            0 if offsets is None else offsets.data_ptr(),
            0 if sources is None else sources.data_ptr(),
            0 if counters is None else counters.data_ptr(),
            _step(scale),
            0 if bias is None else _step(bias),
            0 if whole is None or whole.numel() == 1 else _step(whole),
            *y_scales,
        )
        return self._product.fill(x, w, bias, y)


def _step(stack: Tensor) -> int:
    return stack.stride(0) * stack.itemsize
