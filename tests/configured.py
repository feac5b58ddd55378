"""Runs a kernel with a configuration of the test's choosing, on awkward operands."""

import dataclasses

import pytest
import torch

import scalemul as sm
from oracle import GRANULARITIES, make_weight
from routes import amid_nan, with_parts
from scalemul._ops.matmul_problem import problem_of
from scalemul._selection.plan import Plan, consider
from scalemul._targets import as_target

H100 = as_target("sm_90")
# An H100 SXM, a PCIe one, an H20, and two slices of a partitioned card.
CARDS = [dataclasses.replace(H100, processors=count) for count in (132, 114, 78, 32, 14)]


def multiply_with(spec, configure, x, w, bias, y, processors=None):
    target = as_target(x.device)
    formats = {"a": getattr(x, "format", "bf16"), "b": w.format}
    if not (support := sm.supports("matmul", target=target, kernel=spec.name, **formats)):
        pytest.skip(support.reason)
    target = dataclasses.replace(target, processors=processors or target.processors)
    problem = problem_of(x, w, bias, y, y.dtype, target)
    assert isinstance(consider(spec, problem), Plan)
    launch = spec.build(problem, configure(problem), x.device)
    launch(x, w, bias, y)
    return launch


def ragged_weight(n, k, far_scales, granularity="block", element="e4m3"):
    """It starts and ends inside a scale block, along both axes."""
    w = make_weight(n + 48, k + 32, "cuda", block=GRANULARITIES[granularity], element=element)
    if far_scales and w.scale.shape[1] > 1:  # these end a run of the scale chain, in some rows only
        scale = w.scale.clone()
        scale[::2, 2], scale[::3, 4:6] = 0, scale[::3, 4:6] * 2.0**-60
        w = with_parts(w, scale=scale)
    return w.narrow(0, 48, n).narrow(1, 32, k)


def poisoned_output(m, n, dtype=torch.bfloat16):
    return amid_nan(torch.full((m, n), torch.nan, dtype=dtype, device="cuda"))
