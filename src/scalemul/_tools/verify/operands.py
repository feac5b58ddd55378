"""A case's operands, laid out in guarded memory as its views ask."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from scalemul._formats.signature import FormatSignature
from scalemul._formats.tiles import TILE_SIDE, as_tiles
from scalemul._ops.matmul_problem import Operand, problem_of
from scalemul._qtensor import QTensor, assemble
from scalemul._selection.problem import Problem
from scalemul._targets import Target
from scalemul._tiled_qtensor import TiledQTensor
from scalemul._tools.verify.cases import Case, View, usual_dtype
from scalemul._tools.verify.codes import worst_code
from scalemul._tools.verify.guarded import Guarded, guarded
from scalemul._tools.verify.inputs import Inputs, blank_inputs

# As integers, both are NaN in BF16, FP16 and FP32. They differ so that a NaN which was read from
# around an input does not pass for an element that was never written.
AROUND_INPUTS, UNWRITTEN = -1, -2


@dataclass(frozen=True)
class Operands:
    signature: FormatSignature
    case: Case
    inputs: dict[str, Guarded]
    out: Guarded

    def copied_to(self, device: torch.device | str) -> "Operands":
        inputs = {name: each.copied_to(device) for name, each in self.inputs.items()}
        return replace(self, inputs=inputs, out=self.out.copied_to(device))

    def arguments(self) -> tuple[Operand, Operand, Tensor | None]:
        """`a`, `b` and the bias."""
        case = self.case
        a, b = self._operand("a", case.m, case.a_start), self._operand("b", case.n, case.b_start)
        return a, b, self.inputs["bias"].matrix[0] if "bias" in self.inputs else None

    def _operand(self, role: str, rows: int, start: tuple[int, int]) -> Operand:
        data, k = self.inputs[role].matrix, self.case.k
        if f"{role}.scale" not in self.inputs:
            return data
        parts = self.inputs[f"{role}.scale"].matrix, self.signature[role]
        whole: QTensor
        if role == "b" and self.case.is_tiled:
            whole = TiledQTensor(data.unflatten(1, (-1, TILE_SIDE, TILE_SIDE)), *parts)
        else:
            whole = assemble(data, *parts)
        return whole.narrow(0, start[0], rows).narrow(1, start[1], k)


def operands_of(inputs: Inputs, signature: FormatSignature, case: Case) -> Operands:
    """On the CPU, with the output still to be filled."""
    operands = _unfilled(inputs, signature, case)
    for name, (values, _) in _parts(inputs, case).items():
        is_codes = values.dtype == torch.uint8
        around = worst_code(signature[name].element) if is_codes else AROUND_INPUTS
        operands.inputs[name].buffer.fill_(around)
        operands.inputs[name].write(values)
    return operands


def problem_for(
    signature: FormatSignature, case: Case, target: Target, instruction: str | None
) -> Problem:
    """The problem that the call will make of these operands, found without drawing a value."""
    operands = _unfilled(blank_inputs(signature, case), signature, case)
    out = operands.out.matrix
    return problem_of(*operands.arguments(), out, out.dtype, target, instruction)


def _unfilled(inputs: Inputs, signature: FormatSignature, case: Case) -> Operands:
    dtypes = {role: format.dtype for role, format in signature.roles}
    placed = {
        name: guarded(len(t), t.shape[1], dtypes.get(name, t.dtype), view)
        for name, (t, view) in _parts(inputs, case).items()
    }
    out = guarded(case.m, case.n, case.out_dtype or usual_dtype(signature), case.views[2])
    return Operands(signature, case, placed, out)


def _parts(inputs: Inputs, case: Case) -> dict[str, tuple[Tensor, View]]:
    parts = {}
    for role, matrix, view in (("a", inputs.a, case.views[0]), ("b", inputs.b, case.views[1])):
        parts[role] = _bands(matrix.data) if case.is_tiled and role == "b" else matrix.data, view
        if matrix.scale is not None:
            parts[f"{role}.scale"] = matrix.scale, case.scale_view or view
    if inputs.bias is not None:
        parts["bias"] = inputs.bias[None], case.bias_view
    return parts


def _bands(codes: Tensor) -> Tensor:
    """Preshuffled: a row for each 16 of the weight's, which holds their tiles one after another."""
    return as_tiles(codes).flatten(1)
