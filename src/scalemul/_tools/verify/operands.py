"""A case's operands, laid out in guarded memory as its views ask."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import TensorFormat
from scalemul._ops.matmul_problem import Operand, problem_of
from scalemul._qtensor import assemble
from scalemul._selection.problem import Problem
from scalemul._targets import Target
from scalemul._tools.verify.cases import Case, View
from scalemul._tools.verify.codes import nan_code
from scalemul._tools.verify.guarded import Guarded, guarded
from scalemul._tools.verify.inputs import Inputs, blank_inputs

# As integers, both are NaN in BF16, FP16 and FP32. They differ so that a NaN which was read from
# around an input does not pass for an element that was never written.
AROUND_INPUTS, UNWRITTEN = -1, -2


@dataclass(frozen=True)
class Operands:
    format: TensorFormat  # of `b`
    case: Case
    inputs: dict[str, Guarded]
    out: Guarded

    def copied_to(self, device: torch.device | str) -> "Operands":
        inputs = {name: each.copied_to(device) for name, each in self.inputs.items()}
        return replace(self, inputs=inputs, out=self.out.copied_to(device))

    def arguments(self) -> tuple[Tensor, Operand, Tensor | None]:
        """`a`, `b` and the bias."""
        matrices = {name: each.matrix for name, each in self.inputs.items()}
        b: Operand = matrices["b"]
        if "scale" in matrices:
            whole = assemble(matrices["b"], matrices["scale"], self.format)
            row, column = self.case.shard_start
            b = whole.narrow(0, row, self.case.n).narrow(1, column, self.case.k)
        return matrices["a"], b, matrices["bias"][0] if "bias" in matrices else None


def operands_of(inputs: Inputs, format: TensorFormat, case: Case) -> Operands:
    """On the CPU, with the output still to be filled."""
    operands = _unfilled(inputs, format, case)
    for name, (values, _) in _parts(inputs, case).items():
        is_codes = values.dtype == torch.uint8
        operands.inputs[name].buffer.fill_(nan_code(format.element) if is_codes else AROUND_INPUTS)
        operands.inputs[name].write(values)
    return operands


def problem_for(
    signature: FormatSignature, case: Case, target: Target, instruction: str | None
) -> Problem:
    """The problem that the call will make of these operands, found without drawing a value."""
    operands = _unfilled(blank_inputs(signature, case), signature["b"], case)
    out = operands.out.matrix
    return problem_of(*operands.arguments(), out, out.dtype, target, instruction)


def _unfilled(inputs: Inputs, format: TensorFormat, case: Case) -> Operands:
    placed = {
        name: guarded(len(t), t.shape[1], format.dtype if name == "b" else t.dtype, view)
        for name, (t, view) in _parts(inputs, case).items()
    }
    out = guarded(case.m, case.n, case.out_dtype or inputs.a.dtype, case.views[2])
    return Operands(format, case, placed, out)


def _parts(inputs: Inputs, case: Case) -> dict[str, tuple[Tensor, View]]:
    parts = {"a": (inputs.a, case.views[0]), "b": (inputs.b, case.views[1])}
    if inputs.scale is not None:
        parts["scale"] = inputs.scale, case.views[1]
    if inputs.bias is not None:
        parts["bias"] = inputs.bias[None], case.bias_view
    return parts
