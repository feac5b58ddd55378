"""Runs what other cards would, on whichever NVIDIA card is here.

The driver compiles an older card's PTX for this one. A newer or an AMD card's code cannot run
here, so its tiles and its way of widening codes are compiled for this card instead.
"""

import dataclasses
import functools

import pytest
import torch

import scalemul as sm
from oracle import assert_product, make_microscaled, make_tensor, make_weight, values_of
from portable_cases import Case, every_code_under
from routes import (
    FLOATS,
    HALVES,
    amid_nan,
    assert_every_code_is_exact,
    every_element,
    make_quantized,
)
from scalemul._kernels.cuda import compiler as nvrtc
from scalemul._kernels.triton import compiler
from scalemul._targets import as_target

pytestmark = pytest.mark.gpu

OLDER = ["sm_80", "sm_86", "sm_89"]


@functools.cache
def triton_kernel_here(variant, device):
    if variant.target.name in OLDER:
        kernel = compiler.compile_variant(variant)
        kernel.kernel = kernel.asm["ptx"].encode()
        return kernel
    options = tuple(option for option in variant.options if option[0] != "matrix_instr_nonkdim")
    here = dataclasses.replace(variant, target=as_target("cuda"), options=options)
    return compiler.compile_variant(here)


@pytest.fixture(autouse=True)
def _foreign_code(monkeypatch):
    if torch.version.hip or torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs an NVIDIA card from sm_90 on")
    driver = "scalemul._kernels.cuda.driver"
    monkeypatch.setattr(f"{driver}.cubin_for", lambda source: nvrtc.compile_source(source).ptx)
    monkeypatch.setattr(compiler, "loaded", triton_kernel_here)


def linear_as(target, kernel, x, w, bias=None):
    plan = sm.select_kernel("matmul", target=target, a=x, b=w.T, bias=bias, kernel=kernel)
    y = torch.full(
        (x.shape[0], w.shape[0]), torch.nan, dtype=plan.problem.out_dtype, device=x.device
    )
    plan.spec.build(plan.problem, plan.config, x.device)(x, w, bias, y)
    return y


@every_element
@pytest.mark.parametrize(
    ("target", "kernel", "m", "dtype"),
    [
        *(("sm_80", "cuda_decode", m, dtype) for m in (1, 13) for dtype in HALVES),
        *(("sm_80", "triton", 70, dtype) for dtype in FLOATS),
        *(("gfx942", "triton", 70, dtype) for dtype in HALVES),
    ],
    ids=str,
)
def test_every_finite_code_is_exact(target, kernel, m, dtype, element):
    linear = functools.partial(linear_as, target, kernel)
    assert_every_code_is_exact(linear, m, dtype, element, "cuda")


@pytest.mark.parametrize("m", [1, 16, 40, 300])
@pytest.mark.parametrize("target", [*OLDER, "sm_100", "sm_120", "gfx942", "gfx950", "gfx1201"])
def test_a_shard_on_each_card_s_own_tiles(target, m):
    element = "e4m3fnuz" if target == "gfx942" else "e4m3"
    x, bias = amid_nan(make_tensor((m, 4176), "cuda")), make_tensor(329, "cuda")
    w = make_weight(377, 4208, "cuda", element=element).narrow(0, 48, 329).narrow(1, 32, 4176)
    for kernel in ["triton", *["cuda_decode"] * (target in OLDER and m <= 16)]:
        assert_product(linear_as(target, kernel, x, w, bias), x, w, bias)


@pytest.mark.parametrize(
    ("target", "dtype"), [("sm_80", torch.bfloat16), ("gfx942", torch.float16)]
)
def test_every_int8_code_is_exact(target, dtype):
    linear = functools.partial(linear_as, target, "triton")
    assert_every_code_is_exact(linear, 70, dtype, "int8", "cuda")


@pytest.mark.parametrize(
    ("target", "a", "b"),
    [
        ("sm_80", "e4m3_group", "e5m2_block"),
        ("sm_80", "int8_row", "int8_row"),
        ("sm_89", "e4m3_group", "e4m3_block"),
        ("gfx942", "e5m2_row", "e4m3_group"),
        ("gfx942", "int8_group", "e5m2fnuz_block"),
        ("gfx950", "e5m2_group", "e4m3_block"),
    ],
)
def test_quantized_activations(target, a, b):
    x, w = make_quantized(70, 592, a, "cuda", seed=1), make_quantized(200, 592, b, "cuda")
    assert_product(linear_as(target, "triton", x, w), x, w)


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_the_input_gradient_of_a_grouped_weight(target):
    x, w = make_tensor((70, 336), "cuda"), make_quantized(336, 208, "e4m3_group", "cuda").T
    assert_product(linear_as(target, "triton_dequant", x, w), x, w)


@pytest.mark.parametrize(
    ("target", "case"),
    [
        ("sm_80", Case("bf16", "mxfp4 zeros", m=1400, n=1300, k=224)),  # on its largest tile
        ("sm_80", Case("fp16", "mxfp8 @0,10", m=70)),
        ("sm_80", Case("mxfp8", "nvfp4 .T")),
        ("sm_80", Case("bf16 ^100", "mxfp8 ^-114")),
        ("gfx942", Case("mxfp8_e5m2 zeros", "mxfp4", m=2300, n=2200, k=96)),
        ("gfx942", Case("bf16 ^100", "mxfp4 ^-123")),
        ("sm_100", Case("mxfp8 |", "mxfp8 |", kernel="triton_scaled")),
        ("sm_120", Case("mxfp8", "mxfp4", kernel="triton_scaled")),  # whose codes become e4m3
        ("sm_120", Case("mxfp4", "mxfp8_e5m2", kernel="triton_scaled")),
        ("gfx950", Case("mxfp4", "mxfp4 @3,0", kernel="triton_scaled")),
    ],
    ids=str,
)
def test_byte_scales(target, case):
    x, w, bias = case.operands("cuda")
    assert_product(linear_as(target, case.kernel, x, w, bias), x, w, bias)


@pytest.mark.parametrize("name", ["mxfp8_e5m2", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_every_code_is_exact_under_its_scale(target, name):
    w = every_code_under(name, range(1, 127) if name == "nvfp4" else range(41, 230), "cuda")
    x = torch.eye(w.shape[1], dtype=torch.bfloat16, device="cuda")
    assert torch.equal(linear_as(target, "triton", x, w).double(), values_of(w).T)


@pytest.mark.parametrize(
    ("name", "dtype", "m"),
    [("nvfp4", HALVES[0], 1), ("nvfp4", HALVES[1], 13), ("mxfp4", HALVES[0], 13)],
    ids=str,
)
def test_every_scale_byte_in_ampere_s_decode_kernel(name, dtype, m):
    """It has no conversion from e4m3. Row i has byte i, and the last row's is NaN."""
    w = make_microscaled(128 if name == "nvfp4" else 256, 160, name, "cuda")
    scale = torch.arange(w.shape[0], device="cuda").byte()[:, None].expand(w.scale.shape)
    w = sm.QTensor(w.data, scale.view(w.scale.dtype), name, global_scale=w.global_scale)
    x = make_tensor((m, 160), "cuda", dtype)
    y = linear_as("sm_80", "cuda_decode", x, w)
    assert y[:, -1].isnan().all()
    rows = (0, 127) if name == "nvfp4" else (10, 230)  # whose results BF16 holds
    assert_product(y.narrow(1, *rows), x, w.narrow(0, *rows))
