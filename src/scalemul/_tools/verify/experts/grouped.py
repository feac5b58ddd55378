"""A grouped product's inputs, call and oracle, all made of the plain product's."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Generator, Tensor

from scalemul._formats.signature import FormatSignature
from scalemul._ops.grouped import grouped_linear
from scalemul._ops.grouped_problem import grouped_problem_of
from scalemul._qtensor import STANDARD
from scalemul._selection.problem import Problem
from scalemul._targets import Target
from scalemul._tools.verify.experts.grouped_cases import GroupedCase
from scalemul._tools.verify.faults import KernelFaultError
from scalemul._tools.verify.inputs import (
    ACTIVATION_GAIN,
    BIAS_SIZE,
    HARD_VALUES,
    Inputs,
    blank,
    blank_inputs,
    draw,
    draw_stack,
    inputs_for,
    round_scales,
)
from scalemul._tools.verify.operands import Operands, as_the_kernel_gets
from scalemul._tools.verify.oracle import Oracle, first_of
from scalemul._tools.verify.trial import Trial


def trial(signature: FormatSignature, case: GroupedCase, on_gpu: bool) -> Trial:
    inputs = _column_inputs(signature, case) if case.cuts_k else _row_inputs(signature, case)
    operands = _GroupedOperands(inputs, signature, case).filled()
    oracle = _GroupedOracle(inputs.after(case.act), case, on_gpu)
    return Trial(operands, oracle, [oracle.finite])


def problem_for(
    signature: FormatSignature, case: GroupedCase, target: Target, instruction: str | None
) -> Problem:
    layout = replace(case, name="", free="", values="random", ends=(0,) * len(case.ends))
    return _problem_for(signature, layout, target, instruction)


@functools.lru_cache(maxsize=4096)
def _problem_for(
    signature: FormatSignature, case: GroupedCase, target: Target, instruction: str | None
) -> Problem:
    standard = replace(case, packing=STANDARD)
    operands = _GroupedOperands(_blank_inputs(signature, case), signature, standard, is_blank=True)
    (a, b, bias), out = operands.arguments(), operands.outs[0].matrix
    offsets = operands.tensor("offsets")
    asked = grouped_problem_of(a, b, offsets, bias, out, out.dtype, target, instruction)
    return as_the_kernel_gets(asked, signature, case)


class _GroupedOperands(Operands):
    def __init__(
        self, inputs: Inputs, signature: FormatSignature, case: GroupedCase, is_blank: bool = False
    ) -> None:
        offsets = torch.tensor(case.offsets, dtype=torch.int32)
        self._ragged: Any = "k" if case.cuts_k else "rows"
        super().__init__(inputs, signature, case, is_blank, offsets, (len(offsets),) * case.cuts_k)

    def call(self, kernel: str | None, instruction: str | None) -> None:
        (a, b, bias), out = self.arguments(), self.outs[0].matrix
        choice: dict[str, Any] = {
            "kernel": kernel,
            "instruction": instruction,
            "act": self.case.act,
        }
        grouped_linear(a, b, self.tensor("offsets"), bias, ragged=self._ragged, out=out, **choice)


def _blank_inputs(signature: FormatSignature, case: GroupedCase) -> Inputs:
    inputs, groups = blank_inputs(signature, case), len(case.ends)
    if case.cuts_k:
        return inputs
    bias = None if inputs.bias is None else inputs.bias.new_empty(groups, case.n)
    return Inputs(inputs.a, blank(signature["b"], (groups, case.n, case.k), case.b_start), bias)


def _row_inputs(signature: FormatSignature, case: GroupedCase) -> Inputs:
    """With NaN in the rows past the last group, and in the weight and bias of each empty one."""
    inputs, generator = _blank_inputs(signature, case), Generator().manual_seed(case.seed)
    a, b, bias = inputs.a, inputs.b, inputs.bias
    draw(a, ACTIVATION_GAIN, case, generator)
    draw_stack(b, 1, case, generator)
    if bias is not None:
        bias.normal_(std=BIAS_SIZE, generator=generator)
    for group, (weight, rows) in enumerate(zip(b.matrices, case.spans, strict=True)):
        HARD_VALUES[case.values](a, weight)
        if weight.scale is not None and case.values != "random":  # which are alike for all
            weight.scale.copy_(weight.scale.roll(group, 0))
            weight.data.copy_(weight.data.roll(group, 0))
        if not rows:
            weight.spoil(torch.tensor(True))
            if bias is not None:
                bias[group] = torch.nan
    a.spoil(torch.arange(len(a.data))[:, None] >= case.a_start[0] + case.spans[-1].stop)
    round_scales(a, b)
    return inputs


def _column_inputs(signature: FormatSignature, case: GroupedCase) -> Inputs:
    """With NaN in the columns past the last group."""
    inputs = inputs_for(signature, case)
    for matrix, start in ((inputs.a, case.a_start), (inputs.b, case.b_start)):
        matrix.spoil(torch.arange(matrix.data.shape[1]) >= start[1] + case.spans[-1].stop)
    return inputs


class _GroupedOracle:
    """Each group is held to the contract by itself, so a small one cannot hide."""

    def __init__(self, inputs: Inputs, case: GroupedCase, on_gpu: bool) -> None:
        shape = (len(case.ends),) * case.cuts_k + (case.m, case.n)
        self.finite = torch.ones(shape, dtype=torch.bool)
        self._is_unused = torch.ones(shape, dtype=torch.bool)
        self._groups: list[tuple[str, int | slice, Oracle]] = []
        for group, span in enumerate(case.spans):
            if span:
                place = group if case.cuts_k else slice(span.start, span.stop)
                oracle = Oracle(*_product_of(group, inputs, case), on_gpu)
                self.finite[place], self._is_unused[place] = oracle.finite, False
                side = "columns" if case.cuts_k else "rows"
                name = f"group {group}, of {side} {span.start} to {span.stop - 1}"
                self._groups.append((name, place, oracle))

    def check(self, result: Tensor) -> float:
        shares = [0.0]
        for name, place, oracle in self._groups:
            try:
                shares.append(oracle.check(result[place]))
            except KernelFaultError as fault:
                raise KernelFaultError(f"in {name}, {fault}") from None
        if count := int((is_wrong := self._is_unused & (result != 0)).sum()):
            at = first_of(is_wrong)
            raise KernelFaultError(
                f"{count} values that no group gives are wrong; out{list(at)} is "
                f"{float(result[at]):.6g}; expected 0"
            )
        return max(shares)


def _product_of(group: int, inputs: Inputs, case: GroupedCase) -> tuple[Inputs, GroupedCase]:
    """One group's, as shards of the whole operands."""
    span, (a_row, a_column), (b_row, b_column) = case.spans[group], case.a_start, case.b_start
    if case.cuts_k:
        a_start, b_start = (a_row, a_column + span.start), (b_row, b_column + span.start)
        return inputs, replace(case, k=len(span), a_start=a_start, b_start=b_start)
    bias = None if inputs.bias is None else inputs.bias[group]
    own = Inputs(inputs.a, inputs.b.matrices[group], bias)
    return own, replace(case, m=len(span), a_start=(a_row + span.start, a_column))
