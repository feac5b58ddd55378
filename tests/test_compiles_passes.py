"""The CUDA passes around a product compile, with no GPU, for each target that runs them."""

import itertools
import re
from dataclasses import replace

import pytest
import torch

from scalemul._formats.tensor_format import as_format
from scalemul._kernels.cuda import restore, transpose, widened, widened_passes
from scalemul._kernels.cuda.compiler import compile_source
from scalemul._selection.layout_names import described_problem
from scalemul._targets import as_target
from scalemul._targets.table import GPUS

NVIDIA = [name for name in GPUS if name.startswith("sm_")]


def problem_on(target, a, b, layout, m=256, **types):
    sizes = {"m": m, "n": 4096, "k": 4096}
    return described_problem("matmul", as_target(target), a=a, b=b, layout=layout, **sizes, **types)


def assert_compiles_well(source):
    _, ptx, report = compile_source(source)
    assert " 0 bytes stack frame" in report, report
    assert "warning" not in report, report
    before, wait, _ = ptx.decode().partition("griddepcontrol.wait")
    assert bool(wait) == ("early_start" in as_target(source.architecture).features)
    # Whatever ran or left before the wait could meet, or hand on, an unfinished kernel's data.
    assert not wait or not re.search(r"\.global|\bbra\b|\bret\b", before.partition(".entry")[2])
    assert b".nc" not in ptx


@pytest.mark.parametrize(
    ("target", "a", "b", "layout", "m", "out_dtype"),
    [
        ("sm_80", "mxfp8", "mxfp4", "prepared", 1, torch.float16),
        ("sm_86", "mxfp4", "nvfp4", "weight_gradient", 3, torch.float32),
        ("sm_89", "nvfp4", "nvfp4", "forward", 16, None),
        ("sm_90", "mxfp8", "mxfp8", "forward", 256, None),
        ("sm_90", "mxfp8_e5m2", "mxfp8", "weight_gradient", 256, torch.float32),
    ],
)
def test_the_passes_of_cuda_widened(target, a, b, layout, m, out_dtype):
    problem = problem_on(target, a, b, layout, m, out_dtype=out_dtype, bias_dtype=torch.bfloat16)
    if layout == "prepared":
        problem = replace(problem, a=replace(problem.a, packing="swizzled", alignment=1))
    assert_compiles_well(widened_passes.widen_source(problem))
    if a != "nvfp4":
        inner = widened.inner_problem(problem)
        assert_compiles_well(widened_passes.exact_rows_source(problem, inner))


@pytest.mark.parametrize("target", ["sm_90", "sm_100", "sm_103", "sm_120", "sm_121"])
def test_transpose(target):
    problem = problem_on(target, "mxfp8", "mxfp8", "weight_gradient", 17 if "3" in target else 256)
    assert_compiles_well(transpose.source_for(problem, "a"))


@pytest.mark.parametrize(
    ("target", "name"),
    list(zip(NVIDIA, itertools.cycle(["mxfp4", "mxfp8", "fp8_block", "nvfp4"]))),
)
def test_restore(target, name):
    assert_compiles_well(restore.source_for(as_format(name), as_target(target)))
