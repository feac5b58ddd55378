"""Compiles what the portable kernel would launch, for a target that this machine need not have."""

import contextlib
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from scalemul._kernels.triton import body

GPU_TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx950": GPUTarget("hip", "gfx950", 64)}


@contextlib.contextmanager
def compiling_for(target):
    """Turns launches into compiles, specialized as a real launch is. Yields the kernels."""
    compiled = []
    driver = mock.Mock()
    driver.get_current_target.return_value = GPU_TARGETS[target]
    driver.get_current_device.return_value = target  # Triton keeps its caches by device

    def compile_only(kernel):
        def run(*args, warmup, **options):
            compiled.append(type(kernel).run(kernel, *args, warmup=True, **options))

        return mock.patch.object(kernel, "run", run)

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        compile_only(body.scalemul_portable),
        compile_only(body.scalemul_sum_splits),
    ):
        yield compiled


def compile_plan(plan, a, b, bias=None):
    out = torch.empty(plan.problem.m, plan.problem.n, dtype=plan.problem.out_dtype)
    with compiling_for(plan.problem.target.name) as compiled:
        plan.spec.build(plan.problem, plan.config, a.device)(a, b, bias, out)
    return compiled
