"""A problem's operands, on which every candidate is checked and timed."""

import copy
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from scalemul._errors import ScalemulError
from scalemul._formats.tensor_format import TensorFormat, stored_shape, transposed
from scalemul._formats.tiles import as_tiles
from scalemul._ops.operands import Operand
from scalemul._ops.quantize import quantize
from scalemul._qtensor import PREPARED, SWIZZLED, QTensor
from scalemul._qtensor.repacked import prepared
from scalemul._selection.problem import Layout, Problem
from scalemul._selection.spec import Launch
from scalemul._tiled_qtensor import TiledQTensor
from scalemul._tools.bench import timing
from scalemul._tools.bench.accuracy import CONTRACT, SAMPLED_ROWS, Oracle
from scalemul._tools.bench.timing import Call
from scalemul._tools.device import free_bytes

CONTRACT_WITHOUT_BF16 = 1e-3


class Workload:
    """Every candidate writes the same output, so that a graph holds no memory for one."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        m, n, k = problem.m, problem.n, problem.k
        generator = torch.Generator(device).manual_seed(0)
        x = _operand((m, k), problem.signature["a"], problem.a, 1, generator)
        # Products of about 1 suit every output dtype, and are not lost beside the bias.
        w = _operand((n, k), problem.signature["b"], problem.b, k**-0.5, generator)
        self._x, self._bias = _packed(x, problem.a), None
        if problem.bias_dtype:
            self._bias = torch.randn(n, generator=generator, device=device).to(problem.bias_dtype)
        self._oracle = Oracle(x if isinstance(x, Tensor) else x.dequantize(), w, self._bias)
        w = _packed(w, problem.b)
        copies = timing.copy_count(w.nbytes, device)
        self._weights = [w, *(copy.deepcopy(w) for _ in range(copies - 1))]
        self._out = torch.empty(m, n, dtype=problem.out_dtype, device=device)
        has_bf16 = torch.bfloat16 in (
            *(each.dtype for _, each in problem.signature.roles),
            problem.out_dtype,
        )
        self._tolerance = CONTRACT if has_bf16 else CONTRACT_WITHOUT_BF16

    def check_call(self, launch: Launch) -> None:
        self._out.fill_(torch.nan)
        self._oracle.check(self._call(launch)(self._weights[0]), self._tolerance)

    def checked_sample(self, timer: timing.WallTimer) -> list[float]:
        """A race between one launch and the next shows only in the graph's own output."""
        self._out.fill_(torch.nan)
        times = timer.sample()
        self._oracle.check(self._out, self._tolerance)
        return times

    def timer(self, launch: Launch, is_quick: bool) -> timing.WallTimer:
        call = self._call(launch)
        if is_quick and self._out.is_cuda:  # once round the copies: a small weight has thousands
            return timing.GraphTimer(call, self._weights)
        return timing.timer_for(call, self._weights, self._out)

    def _call(self, launch: Launch) -> Call:
        def call(weight: Operand) -> Tensor:
            launch(self._x, weight, self._bias, self._out)
            return self._out

        return call


def _operand(
    shape: tuple[int, int],
    format: TensorFormat,
    layout: Layout,
    deviation: float,
    generator: torch.Generator,
) -> Operand:
    is_transposed = layout.strides[1] != 1
    values = torch.empty(
        shape[::-1] if is_transposed else shape,
        dtype=torch.bfloat16 if format.scale else format.dtype,
        device=generator.device,
    ).normal_(std=deviation, generator=generator)
    if not format.scale:
        return values.T if is_transposed else values
    return quantize(values, transposed(format)).T if is_transposed else quantize(values, format)


def _packed(operand: Operand, layout: Layout) -> Operand:
    if not isinstance(operand, QTensor):
        return operand
    if layout.is_tiled:
        return TiledQTensor(as_tiles(operand.data).contiguous(), operand.scale, operand.format)
    if layout.packing == SWIZZLED:
        return operand.with_scale_layout(SWIZZLED)
    return prepared(operand) if layout.packing == PREPARED else operand


def check_memory(problems: Iterable[Problem], device: torch.device) -> None:
    largest = max(problems, key=lambda problem: _bytes_needed(problem, device))
    needed, free = _bytes_needed(largest, device), free_bytes(device)
    if free is not None and needed > free:
        raise ScalemulError(
            f"{largest} needs about {needed / 1e9:,.1f} GB; expected at most the "
            f"{free / 1e9:,.1f} GB that {device} has to give"
        )


def _bytes_needed(problem: Problem, device: torch.device) -> int:
    m, n, k = problem.m, problem.n, problem.k
    x, format = problem.signature["a"].dtype.itemsize, problem.signature["b"]
    w = math.prod(stored_shape((n, k), format)) * format.dtype.itemsize
    weights = w * timing.copy_count(w, device) + 2 * n * k  # and the BF16 original
    out = m * n * (2 * problem.out_dtype.itemsize + 3)  # and what looking for NaN in it takes
    oracle = 8 * min(m, SAMPLED_ROWS) * (k + 4 * n)
    activations = m * k * (x + 4 * (x == 1))  # and their values, if they are quantized
    return weights + activations + out + oracle
