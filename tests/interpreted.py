"""Runs the portable cases in Triton's interpreter, which a process must choose before it starts.

It plans for gfx950, whose code has no inline assembly, and stops at the first wrong case.
"""

import dataclasses
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

import scalemul as sm
from oracle import E2M1, E4M3, E8M0, VALUES, assert_product
from portable_cases import CASES
from portable_expert_cases import CASES as EXPERT_CASES
from scalemul._kernels.triton import body, compiler, exact, grouped_body, schedules
from scalemul._ops.matmul_problem import problem_of
from scalemul._selection.plan import plan_for

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
_dot, _splat, _call = (
    Builder.create_dot,
    Builder.create_splat,
    interpreter.InterpretedFunction.__call__,
)


def dot_that_knows_bf16(builder, a, b, *rest):
    if a.dtype == tl.bfloat16:
        wide = ((each.data.astype(np.uint32) << 16).view(np.float32) for each in (a, b))
        a, b = (Handle(data, tl.float32) for data in wide)
    return _dot(builder, a, b, *rest)


def block_values(codes, scales, element):
    """Of bytes that are [rows, K]."""
    codes = torch.from_numpy(codes.astype(np.int64))
    if element.name == "E2M1":
        values = E2M1[torch.stack((codes % 16, codes // 16), -1).flatten(1)]
    else:
        values = VALUES[element.name.lower()][codes]
    scale = (E8M0 if scales.dtype == tl.uint8 else E4M3)[scales.data.astype(np.int64)]
    return values * scale.repeat_interleave(values.shape[1] // scale.shape[1], 1)


def dot_scaled(builder, a, a_scales, a_element, b, b_scales, b_element, *rest):
    """As the hardware has it. The interpreter's own reads every scale as e8m0."""
    product = (
        block_values(a.data, a_scales, a_element) @ block_values(b.data.T, b_scales, b_element).T
    )
    return Handle(product.float().numpy() + rest[-1].data, tl.float32)


def integers_to_floats(builder, integers, kind):
    wide = Handle(integers.data.astype(np.float32), tl.float32)
    return builder.cast_impl(wide, kind)


def splat_that_keeps_booleans(builder, kind, value):
    return _splat(builder, kind, Handle(value.data, tl.int1) if value.data.dtype == bool else value)


def quick_call(function, *arguments, **options):
    """The interpreter would set the language up again for every call, which takes most of a run."""
    if function.fn.__module__.startswith("scalemul"):
        return function.rewrite()(*arguments, **options)
    return _call(function, *arguments, **options)


def bound(described, given):
    """A launch's argument, with the type that the kernel would have been compiled for."""
    if isinstance(described, tuple):
        return described._make(bound(*pair) for pair in zip(described, given, strict=True))
    if not isinstance(described, compiler.Value):
        return described
    assert given % 16 == 0 or not described.is_multiple_of_16
    kind = tl.str_to_ty(described.type, None)
    numbers = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}
    data = np.array([given], numbers.get(described.type, np.uint64))
    return tl.tensor(Handle(data, kind), kind)


class Interpreted:
    def __init__(self, variant, device):
        self.variant = variant

    def __getitem__(self, grid):
        def launch(*given, stream):
            pairs = zip(self.variant.arguments, given, strict=True)
            self.variant.kernel[grid](*(bound(*pair) for pair in pairs))

        return launch


def check(case):
    x, w, bias = case.operands("cpu")
    held = case.as_held(w)
    target = "sm_100" if case.kernel == "triton_scaled" and "nvfp4" in case.w else "gfx950"
    y = torch.full((case.m, case.n), torch.nan)
    plan = plan_for(problem_of(x, held, bias, y, y.dtype, sm.Target(target)), case.kernel)
    with mock.patch.object(body, "exact_sums", wraps=body.exact_sums) as redone:
        plan.spec.build(plan.problem, plan.config, y.device)(x, held, bias, y)
    assert_product(y, x, w, bias)
    assert redone.called == case.is_redone


def check_grouped(case):
    with mock.patch.object(exact, "exact_sums", wraps=exact.exact_sums) as redone:
        case.check(sm.Target("gfx950"), "cpu")
    assert redone.called == case.is_redone


def set_up():
    Builder.create_dot, Builder.create_dot_scaled = dot_that_knows_bf16, dot_scaled
    Builder.create_splat, Builder.create_si_to_fp = splat_that_keeps_booleans, integers_to_floats
    interpreter.InterpretedFunction.__call__ = quick_call
    compiler.loaded = Interpreted
    body.overlap_with_neighbours = grouped_body.overlap_with_neighbours = lambda early_start: None
    schedules.SCANNED = tl.constexpr(4)  # it scans slowly, and so a few groups fill a scan
    torch._C._cuda_getDevice = torch._C._cuda_getCurrentRawStream = lambda *index: None
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # for speed
    np.seterr(all="ignore")


if __name__ == "__main__":
    set_up()
    for cases, checker in ((CASES, check), (EXPERT_CASES, check_grouped)):
        for case in cases:
            checker(case)
            print(f"right: {case}")
