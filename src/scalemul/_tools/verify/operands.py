"""A case's operands, laid out in guarded memory as its views ask."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import stored_shape
from scalemul._formats.tiles import TILE_SIDE, as_tiles
from scalemul._ops.matmul_problem import Operand, problem_of
from scalemul._qtensor import PREPARED, STANDARD, SWIZZLED, QTensor, assemble
from scalemul._qtensor.repacked import from_held, prepared
from scalemul._selection.problem import Problem, with_packing
from scalemul._targets import Target
from scalemul._tiled_qtensor import TiledQTensor
from scalemul._tools.verify.cases import Case, View, packed_roles, usual_dtype
from scalemul._tools.verify.codes import worst_byte
from scalemul._tools.verify.guarded import Guarded, guarded
from scalemul._tools.verify.inputs import Inputs, blank_inputs
from scalemul._tools.verify.matrix import Matrix
from scalemul._tools.verify.storage import stored_data, stored_scale, swizzled_scale

# As integers, both are NaN in BF16, FP16 and FP32. They differ so that a NaN which was read from
# around an input does not pass for an element that was never written.
AROUND_INPUTS, UNWRITTEN = -1, -2
AROUND_SCALE_BYTES = 0xFF  # NaN in e8m0 and in e4m3


class _Part(NamedTuple):
    values: Tensor
    view: View | None  # None keeps the strides that it has, as a packed layout needs


@dataclass(frozen=True)
class Operands:
    signature: FormatSignature
    case: Case
    parts: dict[str, _Part]
    inputs: dict[str, Guarded]  # where each part lies
    out: Guarded

    def copied_to(self, device: torch.device | str) -> "Operands":
        inputs = {name: each.copied_to(device) for name, each in self.inputs.items()}
        return replace(self, inputs=inputs, out=self.out.copied_to(device))

    def arguments(self) -> tuple[Operand, Operand, Tensor | None]:
        """`a`, `b` and the bias."""
        case = self.case
        a, b = self._operand("a", case.m, case.a_start), self._operand("b", case.n, case.b_start)
        return a, b, self._placed("bias")[0] if "bias" in self.inputs else None

    def _placed(self, name: str) -> Tensor:
        (values, view), matrix = self.parts[name], self.inputs[name].matrix
        return matrix if view else matrix.as_strided(values.shape, values.stride())

    def _operand(self, role: str, rows: int, start: tuple[int, int]) -> Operand:
        data, format, case = self._placed(role), self.signature[role], self.case
        if format.scale is None:
            return data
        scale, name = self._placed(f"{role}.scale"), f"{role}.global_scale"
        global_scale = self._placed(name) if name in self.inputs else None
        if role in packed_roles(case.packing, self.signature):
            return from_held(case.packing, data, scale, format, global_scale)
        whole: QTensor
        if role == "b" and case.is_tiled:
            whole = TiledQTensor(data.unflatten(1, (-1, TILE_SIDE, TILE_SIDE)), scale, format)
        else:
            whole = assemble(data, scale, format, global_scale=global_scale)
        return whole.narrow(0, start[0], rows).narrow(1, start[1], case.k)


def operands_of(inputs: Inputs, signature: FormatSignature, case: Case) -> Operands:
    """On the CPU, with the output still to be filled."""
    stored = {
        role: _stored(matrix, case.packing, role in packed_roles(case.packing, signature))
        for role, matrix in (("a", inputs.a), ("b", inputs.b))
    }
    operands = _unfilled(inputs, stored, signature, case)
    for name, part in operands.parts.items():
        around = AROUND_INPUTS
        if part.values.itemsize == 1:
            is_codes = name in stored
            around = worst_byte(signature[name].element) if is_codes else AROUND_SCALE_BYTES
        operands.inputs[name].buffer.fill_(around)
        operands.inputs[name].write(_as_matrix(part))
    return operands


def problem_for(
    signature: FormatSignature, case: Case, target: Target, instruction: str | None
) -> Problem:
    """The problem that the call will make of these operands, found without drawing a value."""
    layout = replace(case, name="", free="", values="random", scaled="")  # which many cases share
    return _problem_for(signature, layout, target, instruction)


@functools.lru_cache(maxsize=4096)
def _problem_for(
    signature: FormatSignature, case: Case, target: Target, instruction: str | None
) -> Problem:
    inputs, standard = blank_inputs(signature, case), replace(case, packing=STANDARD)
    stand_ins = {"a": _stand_ins(inputs.a), "b": _stand_ins(inputs.b)}
    operands = _unfilled(inputs, stand_ins, signature, standard)
    out = operands.out.matrix
    problem = problem_of(*operands.arguments(), out, out.dtype, target, instruction)
    return with_packing(problem, case.packing, *packed_roles(case.packing, signature))


def _stored(matrix: Matrix, packing: str, is_packed: bool) -> tuple[Tensor, ...]:
    """The data, and any scales."""
    data = stored_data(matrix).view(matrix.format.dtype)
    if matrix.scale is None:
        return (data,)
    if is_packed and packing == PREPARED:  # which has no definition but the library's own
        return prepared(assemble(data, stored_scale(matrix), matrix.format))._held
    return data, swizzled_scale(matrix) if is_packed else stored_scale(matrix)


def _stand_ins(matrix: Matrix) -> tuple[Tensor, ...]:
    """The shapes and dtypes of `_stored`."""
    format = matrix.format
    data = torch.empty(stored_shape(matrix.data.shape, format), dtype=format.dtype)
    if format.scale is None or matrix.scale is None:
        return (data,)
    return data, torch.empty(matrix.scale.shape, dtype=format.scale.dtype)


def _unfilled(
    inputs: Inputs, stored: dict[str, tuple[Tensor, ...]], signature: FormatSignature, case: Case
) -> Operands:
    parts = {}
    for role, matrix, view in (("a", inputs.a, case.views[0]), ("b", inputs.b, case.views[1])):
        data, *scale = stored[role]
        packing = case.packing if role in packed_roles(case.packing, signature) else STANDARD
        if case.is_tiled and role == "b":  # a row for each 16, with their tiles one after another
            data = as_tiles(data.view(torch.uint8)).flatten(1).view(data.dtype)
        parts[role] = _Part(data, view if packing in (STANDARD, SWIZZLED) else None)
        if scale:
            scale_view = (case.scale_view or view) if packing == STANDARD else None
            parts[f"{role}.scale"] = _Part(scale[0], scale_view)
        if matrix.global_scale is not None:
            parts[f"{role}.global_scale"] = _Part(matrix.global_scale, None)
    if inputs.bias is not None:
        parts["bias"] = _Part(inputs.bias[None], case.bias_view)
    placed = {name: _room_for(part) for name, part in parts.items()}
    out = guarded(case.m, case.n, case.out_dtype or usual_dtype(signature), case.views[2])
    return Operands(signature, case, parts, placed, out)


def _room_for(part: _Part) -> Guarded:
    rows, columns = _as_matrix(part).shape
    return guarded(rows, columns, part.values.dtype, part.view or "whole")


def _as_matrix(part: _Part) -> Tensor:
    """One that keeps its strides is a single row, in the order of its memory."""
    return part.values if part.view else part.values.as_strided((1, part.values.numel()), (1, 1))
