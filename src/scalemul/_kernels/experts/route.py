"""Builds and launches the portable `route`."""

import torch
from torch import Tensor

from scalemul._kernels.experts import route_reference
from scalemul._kernels.triton import compiler
from scalemul._kernels.triton.compiler import FLOAT, INT64
from scalemul._kernels.triton.demands import MOST_PROGRAMS, TRAITS, padded
from scalemul._kernels.triton.passes import launcher, variant_of
from scalemul._selection.route_problem import ROUTE, TINY_SUM, RouteProblem
from scalemul._selection.spec import PORTABLE, KernelSpec, Launch

MOST_EXPERTS = 8192  # a program holds a token's scores in registers
SCORES_PER_THREAD = 16  # more warps than one must meet at a barrier for each choice
MOST_WARPS = 16


def _rejects(problem: RouteProblem) -> str | None:
    if problem.n > MOST_EXPERTS:
        return f"there are {problem.n} experts, and it takes at most {MOST_EXPERTS}"
    return None


def variant_for(problem: RouteProblem) -> compiler.Variant:
    size = problem.n // problem.groups
    sides = padded(problem.groups), padded(size)
    warps = sides[0] * sides[1] // (SCORES_PER_THREAD * problem.target.lanes)
    return variant_of(
        "experts.route",
        problem.target,
        min(max(warps, 1), MOST_WARPS),
        compiler.pointer(problem.signature["a"].dtype),
        INT64,
        1 if problem.a.strides[1] == 1 else INT64,
        problem.bias_dtype and compiler.pointer(problem.bias_dtype),
        problem.bias_dtype and INT64,
        compiler.pointer(torch.float32),
        compiler.pointer(torch.int32),
        FLOAT,
        problem.scoring == "softmax",
        TINY_SUM if problem.renormalize else None,
        problem.groups,
        size,
        *sides,
        problem.top_groups,
        problem.k,
        padded(problem.k),
    )


def _build(problem: RouteProblem, config: None, device: torch.device) -> Launch:
    launch = launcher(variant_for(problem), (problem.m, 1, 1), device)
    strides, scale = problem.a.strides, problem.scale

    def route(logits: Tensor, bias: Tensor | None, weights: Tensor, ids: Tensor) -> None:
        steering = (None, None) if bias is None else (bias.data_ptr(), bias.stride(0))
        launch(logits.data_ptr(), *strides, *steering, weights.data_ptr(), ids.data_ptr(), scale)

    return route


SPEC = KernelSpec(
    name="triton",
    op=ROUTE,
    signatures=route_reference.SPEC.signatures,
    traits=TRAITS | {"max_m": MOST_PROGRAMS},
    rejects=_rejects,
    build=_build,
    priority=PORTABLE,
)
