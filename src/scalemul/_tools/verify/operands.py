"""A product's operands, laid out in guarded memory as its case asks."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from scalemul._formats.signature import FormatSignature
from scalemul._formats.tiles import TILE_SIDE, as_tiles
from scalemul._ops.act import ActChoice
from scalemul._ops.matmul import linear, matmul
from scalemul._ops.matmul_problem import problem_of
from scalemul._ops.operands import Operand
from scalemul._qtensor import STANDARD, QTensor
from scalemul._selection.problem import Problem, with_packing
from scalemul._targets import Target
from scalemul._tiled_qtensor import TiledQTensor
from scalemul._tools.verify.cases import Case, packed_roles, packing_of, usual_dtype
from scalemul._tools.verify.guarded import guarded
from scalemul._tools.verify.inputs import Inputs, blank_inputs, inputs_for
from scalemul._tools.verify.oracle import Oracle
from scalemul._tools.verify.placed import Part, Placed, parts_of
from scalemul._tools.verify.trial import Trial


class Operands(Placed):
    """A grouped product also has `offsets`, and may have a stack for its output."""

    def __init__(
        self,
        inputs: Inputs,
        signature: FormatSignature,
        case: Case,
        is_blank: bool = False,
        offsets: Tensor | None = None,
        out_stack: tuple[int, ...] = (),
    ) -> None:
        self.signature, self.case = signature, case
        parts: dict[str, Part] = {}
        for role, matrix, view in (("a", inputs.a, case.views[0]), ("b", inputs.b, case.views[1])):
            packing = packing_of(role, case, signature)
            parts |= parts_of(role, matrix, view, case.scale_view, packing, is_blank)
        if case.is_tiled:  # a row for each 16, with their tiles one after another
            data = parts["b"].values
            tiles = as_tiles(data.view(torch.uint8)).flatten(1).view(data.dtype)
            parts["b"] = parts["b"]._replace(values=tiles)
        if inputs.bias is not None:
            parts["bias"] = Part(inputs.bias, case.bias_view)
        if offsets is not None:
            parts["offsets"] = Part(offsets, "whole")
        dtype = case.out_dtype or usual_dtype(signature)
        super().__init__(parts, [guarded((*out_stack, case.m, case.n), dtype, case.views[2])])

    def arguments(self) -> tuple[Operand, Operand, Tensor | None]:
        """`a`, `b` and the bias."""
        case = self.case
        a, b = self._shard("a", case.m, case.a_start), self._shard("b", case.n, case.b_start)
        return a, b, self.optional("bias")

    def call(self, kernel: str | None, instruction: str | None) -> None:
        (a, b, bias), out = self.arguments(), self.outs[0].matrix
        choice: dict[str, Any] = {"kernel": kernel, "instruction": instruction}
        if self.case.is_matmul:
            matmul(a, b.T, bias=bias, out=out, **choice)
        else:
            linear(a, b, bias, act=self.case.act, out=out, **choice)

    def _shard(self, role: str, rows: int, start: tuple[int, int]) -> Operand:
        case, packing = self.case, packing_of(role, self.case, self.signature)
        whole = self.operand(role, self.signature[role], packing)
        if not isinstance(whole, QTensor) or packing != STANDARD:
            return whole
        if role == "b" and case.is_tiled:
            tiles = whole.data.unflatten(1, (-1, TILE_SIDE, TILE_SIDE))
            whole = TiledQTensor(tiles, whole.scale, whole.format)
        return whole.narrow(-2, start[0], rows).narrow(-1, start[1], case.k)


def operands_of(inputs: Inputs, signature: FormatSignature, case: Case) -> Operands:
    """On the CPU, with the output still to be filled."""
    return Operands(inputs, signature, case).filled()


def trial(signature: FormatSignature, case: Case, on_gpu: bool) -> Trial:
    inputs = inputs_for(signature, case)
    oracle = Oracle(inputs.after(case.act), case, on_gpu)
    return Trial(operands_of(inputs, signature, case), oracle, [oracle.finite])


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
    standard = replace(case, packing=STANDARD)
    operands = Operands(blank_inputs(signature, case), signature, standard, is_blank=True)
    out = operands.outs[0].matrix
    asked = problem_of(*operands.arguments(), out, out.dtype, target, instruction)
    return as_the_kernel_gets(asked, signature, case)


def as_the_kernel_gets(standard: Problem, signature: FormatSignature, case: Case) -> Problem:
    problem = ActChoice(standard, case.act).problem
    return with_packing(problem, case.packing, *packed_roles(case.packing, signature))
