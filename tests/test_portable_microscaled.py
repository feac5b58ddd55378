"""What is particular to `triton` and `triton_scaled` on MX and NVFP4 operands."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import scalemul as sm
from oracle import MICROSCALED, assert_product, values_of
from portable_cases import CASES, Case, every_code_under, operand
from portable_expert_cases import CASES as EXPERT_CASES
from scalemul._formats.tensor_format import (
    DENSE_FORMATS,
    FP32_SCALED_FORMATS,
    MICROSCALED_FORMATS,
    block_of,
)
from scalemul._kernels.triton import arithmetic, matmul
from scalemul._selection.layout_names import described_problem
from scalemul._selection.plan import consider
from scalemul._targets.table import GPUS

gpu = pytest.mark.gpu
SIZES = {"m": 512, "n": 512, "k": 512}
NO_CUBLAS = {"cublaslt": "0"}


def explain(target, a, b, **options):
    return sm.explain("matmul", target=target, a=a, b=b, **SIZES | options)


def test_in_the_interpreter():
    triton = pytest.importorskip("triton")
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9):
        pytest.skip("needs the interpreter of Triton 3.9 or later")
    paths = [str(Path(sm.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, Path(__file__).with_name("interpreted.py")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.stdout.splitlines() == [f"right: {c}" for c in CASES + EXPERT_CASES], done.stderr


@st.composite
def formats_and_offsets(draw, formats):
    format = draw(st.sampled_from(formats))
    if format.scale is None:
        return format, (0, 0)
    step = 2 if format.element == "e2m1" else 1
    return format, tuple(
        step * draw(st.integers(0, 127)) % (side or 1) for side in format.scale.block
    )


MICRO = formats_and_offsets(MICROSCALED_FORMATS)
OTHER = formats_and_offsets(tuple(DENSE_FORMATS.values())) | formats_and_offsets(
    FP32_SCALED_FORMATS
)


@settings(max_examples=100)
@given(
    MICRO, MICRO | OTHER, st.booleans(), st.sampled_from(list(GPUS)), st.sampled_from([2, 70, 4096])
)
def test_triton_takes_any_pair_and_no_tile_cuts_a_byte_or_mixes_scales(a, b, swap, target, m):
    operands = dict(zip("ba" if swap else "ab", (a, b), strict=True))
    formats = {role: format for role, (format, _) in operands.items()}
    problem = described_problem("matmul", sm.Target(target), m=m, n=4096, k=592, **formats)
    layouts = {
        role: replace(getattr(problem, role), block_offset=at) for role, (_, at) in operands.items()
    }
    config = consider(matmul.SPEC, problem := replace(problem, **layouts)).config
    assert isinstance(consider(matmul.DEQUANT_SPEC, problem), str)
    lead_in, columns = arithmetic.lead_in(problem, config.tile_k), torch.arange(592)
    for role, (format, (_, offset)) in operands.items():
        assert lead_in % arithmetic.per_byte(problem, role)[1] == 0
        if (moment := arithmetic.scaled_at(problem, role)) in ("fold", "tile", "block"):
            run = config.tile_k
            if moment == "fold":
                run = arithmetic.per_scale(problem, role, 16, config.tile_k)[1]
            firsts, side = (
                ((columns + lead_in) // run * run - lead_in).clamp_min(0),
                block_of(format)[1],
            )
            assert torch.equal((firsts + offset) // side, (columns + offset) // side)


@pytest.mark.parametrize(
    ("target", "a", "b", "expected"),
    [
        ("sm_100", "mxfp8", "mxfp4", "tcgen05 128x128x32 e2m1 x e4m3 with e8m0 block scales"),
        ("sm_103", "mxfp4", "mxfp4", "tcgen05 128x128x64 e2m1 x e2m1 with e8m0 block scales"),
        ("sm_120", "mxfp4", "mxfp8_e5m2", "mma 16x8x32 e5m2 x e4m3 with e8m0 block scales"),
        ("sm_121", "nvfp4", "nvfp4", "mma 16x8x64 e2m1 x e2m1 with e4m3 block scales"),
        ("gfx950", "mxfp8", "mxfp8_e5m2", "mfma 32x32x64 bf8 x fp8 with e8m0 block scales"),
    ],
)
@pytest.mark.parametrize("layout", ["forward", "input_gradient", "weight_gradient"])
def test_a_pair_is_native_wherever_it_can_be(target, a, b, expected, layout):
    choice = explain(sm.Target(target, **NO_CUBLAS), a, b, layout=layout)
    assert (choice.kernel, str(choice.instruction)) == ("triton_scaled", expected)


@pytest.mark.parametrize(
    ("target", "name", "reason"),
    [
        ("sm_80", "mxfp8", "needs MX instructions, which sm_80 lacks"),
        ("gfx942", "mxfp4", "needs MX instructions, which gfx942 lacks"),
        ("gfx950", "nvfp4", "needs NVFP4 instructions, which gfx950 lacks"),
        ("sm_90", "nvfp4", "needs NVFP4 instructions, which sm_90 lacks"),
        (sm.Target("sm_121", triton="3.7.1"), "mxfp4", "needs Triton 3.8 or later, not 3.7.1"),
        ("sm_120", "e4m3[32x1:e8m0]", "does not take a=e4m3[32x1:e8m0], b=e4m3[32x1:e8m0]"),
    ],
    ids=str,
)
def test_elsewhere_it_is_multiplied_in_bf16(target, name, reason):
    choice = explain(target, name, name, kernel="triton")
    assert choice.rejected["triton_scaled"] == reason
    assert str(choice.instruction).endswith("bf16 x bf16")


def test_triton_s_emulation_runs_only_if_asked_for():
    target = "sm_90"
    assert explain(sm.Target(target, cuda="0"), "mxfp8", "mxfp4").kernel == "triton"
    assert explain(target, "mxfp8", "mxfp4", kernel="triton_scaled").instruction.scale is None


def test_blocks_that_do_not_line_up_are_not_block_scaled():
    x, w = operand("mxfp8 @0,3", 8, 64, "cpu", 1), operand("mxfp8", 8, 64, "cpu", 0)
    choice = sm.explain("matmul", target="gfx950", a=x, b=w.T)
    assert choice.kernel == "triton"
    assert choice.rejected["triton_scaled"].startswith("a and b start 3 and 0 columns into their")


def linear_or_skip(case, x, w, bias=None):
    if not (support := sm.supports("matmul", a=x, b=w.T, kernel=case.kernel)):
        assert "instructions, which" in support.reason or "needs Triton" in support.reason
        pytest.skip(support.reason)
    return sm.linear(x, case.as_held(w), bias, kernel=case.kernel, out_dtype=torch.float32)


@gpu
@pytest.mark.parametrize(
    "case",
    [
        *CASES,
        Case("bf16", "nvfp4", m=1500, n=1600, k=96),  # the largest tile
        Case("bf16 ^100", "mxfp8 ^-114", m=130, n=70, k=1100, is_redone=True),  # in every split
        Case("mxfp8 ^137", "mxfp4 ^-123", kernel="triton_scaled", is_redone=True),
    ],
    ids=str,
)
def test_on_the_gpu(case):
    x, w, bias = case.operands("cuda")
    assert_product(linear_or_skip(case, x, w, bias), x, w, bias)


@gpu
@pytest.mark.parametrize("name", MICROSCALED)
def test_every_code_under_every_scale(name):
    """Rounding FP64 gives each the one right FP32 result, be that subnormal or Inf."""
    w = every_code_under(name, range(127 if name == "nvfp4" else 255), "cuda")
    x = torch.eye(w.shape[1], dtype=torch.bfloat16, device="cuda")
    assert torch.equal(linear_or_skip(Case("bf16", name), x, w), values_of(w).T.float())


@gpu
@pytest.mark.parametrize(
    "case",
    [Case("bf16", "mxfp8 zeros"), Case("mxfp8 zeros", "mxfp8_e5m2 @3,0", kernel="triton_scaled")],
    ids=str,
)
def test_blocks_of_zeros_are_not_done_again_in_fp64(case):
    """FP64 would round every result correctly, which FP32 sums do not."""
    x, w, _ = case.operands("cuda")
    y = linear_or_skip(case, x, w)
    assert_product(y, x, w)
    assert not torch.equal(y, (values_of(x) @ values_of(w).T).float())
