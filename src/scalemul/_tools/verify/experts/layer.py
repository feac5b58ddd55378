"""A call of `moe` in guarded memory."""

import functools
from dataclasses import replace
from typing import Any

import torch

from scalemul._formats.signature import FormatSignature
from scalemul._ops.act import ActChoice
from scalemul._ops.moe import moe
from scalemul._ops.moe_problem import MoeOperands, moe_problem_of
from scalemul._qtensor import STANDARD
from scalemul._selection.problem import Problem, with_packing
from scalemul._targets import Target
from scalemul._tools.verify.cases import packing_of
from scalemul._tools.verify.experts.layer_cases import LayerCase
from scalemul._tools.verify.experts.layer_inputs import (
    LayerInputs,
    blank_inputs,
    inner_dtype,
    inputs_for,
)
from scalemul._tools.verify.experts.layer_oracle import LayerOracle
from scalemul._tools.verify.guarded import guarded
from scalemul._tools.verify.placed import Part, Placed, parts_of
from scalemul._tools.verify.trial import Trial


def trial(signature: FormatSignature, case: LayerCase, on_gpu: bool) -> Trial:
    inputs = inputs_for(signature, case)
    operands = _LayerOperands(inputs, signature, case).filled()
    oracle = LayerOracle(inputs, signature, case, on_gpu)
    return Trial(operands, oracle, [oracle.finite])


def problem_for(
    signature: FormatSignature, case: LayerCase, target: Target, instruction: str | None
) -> Problem:
    return _problem_for(signature, replace(case, name="", free=""), target, instruction)


@functools.lru_cache(maxsize=4096)
def _problem_for(
    signature: FormatSignature, case: LayerCase, target: Target, instruction: str | None
) -> Problem:
    standard = replace(case, packing=STANDARD)
    placed = _LayerOperands(blank_inputs(signature, case), signature, standard, is_blank=True)
    out, first = placed.outs[0].matrix, case.local_experts.start if case.local_experts else 0
    asked = moe_problem_of(
        placed.operands(), out, out.dtype, target, instruction, case.activation, first
    )
    x_packing, packing = _packings(signature, case)
    problem = with_packing(ActChoice(asked, case.act).problem, x_packing, "a")
    return with_packing(problem, packing, "b", "down")


class _LayerOperands(Placed):
    def __init__(
        self,
        inputs: LayerInputs,
        signature: FormatSignature,
        case: LayerCase,
        is_blank: bool = False,
    ) -> None:
        self._case, self._inner_dtype = case, inner_dtype(signature, case)
        x_packing, packing = _packings(signature, case)
        self._held: dict[str, Any] = {}
        parts: dict[str, Part] = {}
        for name, matrix, view, own in (
            ("x", inputs.x, case.views[0], x_packing),
            ("w_gate_up", inputs.gate_up, case.views[1], packing),
            ("w_down", inputs.down, case.views[1], packing),
        ):
            parts |= parts_of(name, matrix, view, case.scale_view, own, is_blank)
            self._held[name] = matrix.format, own
        for name in ("weights", "ids"):
            parts[name] = Part(getattr(inputs, name), case.routing_view)
        for name in ("gate_up_bias", "down_bias"):
            if (bias := getattr(inputs, name)) is not None:
                parts[name] = Part(bias, case.bias_view)
        assert case.out_dtype is not None
        super().__init__(parts, [guarded((case.m, case.k), case.out_dtype, case.views[2])])

    def operands(self) -> MoeOperands:
        parts: dict[str, Any] = {name: self.optional(name) for name in MoeOperands._fields}
        parts |= {name: self.operand(name, *held) for name, held in self._held.items()}
        return MoeOperands(**parts)

    def call(self, kernel: str | None, instruction: str | None) -> None:
        case, activation = self._case, self._case.activation
        options: dict[str, Any] = {"activation": activation.name}
        if activation.name == "clamped_swiglu":
            options |= {"alpha": activation.alpha, "limit": activation.limit}
        options |= {
            "local_experts": case.local_experts,
            "act": case.act,
            "out": self.outs[0].matrix,
        }
        self._free_nans()
        moe(**self.operands()._asdict(), **options, kernel=kernel, instruction=instruction)

    def _free_nans(self) -> None:
        """The allocator hands this memory out again, as the workspace for h and y."""
        case, like = self._case, self.outs[0].buffer
        shapes = [(case.m * case.top_k, width) for width in (case.n, case.k)]
        held = [like.new_full(shape, torch.nan, dtype=self._inner_dtype) for shape in shapes]
        held.clear()


def _packings(signature: FormatSignature, case: LayerCase) -> tuple[str, str]:
    """Of x, and of both weights."""
    x = packing_of("a", case, signature) if case.act is None else STANDARD
    return x, packing_of("b", case, signature)
