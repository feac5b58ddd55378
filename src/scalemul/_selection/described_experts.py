"""The problems of the expert ops for whole, aligned operands of given formats and sizes."""

import math
from dataclasses import replace
from typing import Any

import torch

from scalemul._errors import FormatError
from scalemul._formats.tensor_format import (
    FormatLike,
    TensorFormat,
    check_even,
    is_microscaled,
    long_axis,
    stored_shape,
    transposed,
)
from scalemul._qtensor.grid import with_fixed_sides
from scalemul._selection.expert_problems import (
    GROUPED,
    GROUPED_K,
    MOE,
    Activation,
    GroupedProblem,
    MoeProblem,
    check_activation_name,
)
from scalemul._selection.layout_names import PRESHUFFLED, described_problem, parts_of_layout
from scalemul._selection.problem import Layout, Problem, checked_size
from scalemul._targets import Target

MAX_ROWS = 2**31 - 1  # offsets are int32


def described_grouped(
    op: str,
    target: Target,
    *,
    a: FormatLike,
    b: FormatLike,
    m: object,
    n: object,
    k: object,
    groups: object,
    layout: str | None = None,
    out_dtype: torch.dtype | None = None,
    bias_dtype: torch.dtype | None = None,
    instruction: str | None = None,
) -> GroupedProblem:
    """The layout is forward by default, or weight_gradient where the groups cut K."""
    if op not in (GROUPED, GROUPED_K):
        raise FormatError(f"op is {op!r}; expected {GROUPED} or {GROUPED_K}")
    count = checked_size("experts", groups)
    if layout is None:
        layout = "forward" if op == GROUPED else "weight_gradient"
    call = {"out_dtype": out_dtype, "bias_dtype": bias_dtype, "instruction": instruction}
    one = _one_product(op, target, layout, a=a, b=b, m=m, n=n, k=k, **call)
    name, length = ("m", one.m) if op == GROUPED else ("k", one.k)
    if length > MAX_ROWS:
        raise FormatError(f"{name} is {length}; expected at most {MAX_ROWS}, as offsets are int32")
    if op == GROUPED:
        one = replace(one, b=_stack_of_b(one, count))
    else:
        one = replace(one, out=_stacked(one.out, (one.m, one.n), count))
    return GroupedProblem(**vars(one), groups=count)


def described_moe(
    target: Target,
    *,
    a: FormatLike,
    b: FormatLike,
    m: object,
    n: object,
    k: object,
    groups: object,
    top_k: object,
    activation: str = "swiglu",
    layout: str = "forward",
    out_dtype: torch.dtype | None = None,
    instruction: str | None = None,
) -> MoeProblem:
    """For m tokens of k values, and experts that are n wide inside. Both weights lie alike."""
    tokens, inner, hidden = map(checked_size, "mnk", (m, n, k))
    count, chosen = checked_size("experts", groups), checked_size("top_k", top_k)
    if tokens * chosen > MAX_ROWS:
        raise FormatError(f"m * top_k is {tokens * chosen}; expected at most {MAX_ROWS}")
    check_activation_name(activation)
    call = {"a": a, "b": b, "m": tokens, "out_dtype": out_dtype, "instruction": instruction}
    first = _one_product(MOE, target, layout, n=2 * inner, k=hidden, **call)
    x = first.signature["a"]
    check_even((hidden, inner), first.signature["b"], "w_down")
    second = _one_product(MOE, target, layout, n=hidden, k=inner, **call)
    return MoeProblem(
        **vars(replace(first, n=inner, b=_stack_of_b(first, count), out=second.out)),
        groups=count,
        top_k=chosen,
        down=_stack_of_b(second, count),
        inner_dtype=x.dtype if x.scale is None else first.out_dtype,
        activation=Activation(activation),
        act=None if x.scale is None else inner_format(x),
    )


def inner_format(x: TensorFormat) -> TensorFormat:
    """What the input of `w_down` is quantized to: x's own format, with byte scales along K."""
    format = with_fixed_sides(x)
    return transposed(format) if is_microscaled(format) and long_axis(format) == -2 else format


def _one_product(op: str, target: Target, layout: str, **call: Any) -> Problem:
    if parts_of_layout(layout)[0] == PRESHUFFLED:
        raise FormatError(
            f"layout is {layout!r}; expected another, since {op} reads no such weight"
        )
    return described_problem(op, target, layout=layout, **call)


def _stack_of_b(product: Problem, count: int) -> Layout:
    return _stacked(product.b, stored_shape((product.n, product.k), product.signature["b"]), count)


def _stacked(layout: Layout, stored: tuple[int, ...], count: int) -> Layout:
    return replace(layout, stack_stride=math.prod(stored) if count > 1 else 0)
