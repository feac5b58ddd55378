"""infer_instruction, and `instruction=` on a call."""

import pytest
import torch

import scalemul as sm
from oracle import assert_product, make_tensor, make_weight
from routes import K, N, every_element

CALL = {"a": "bf16", "b": "fp8_block", "n": 4096, "k": 4096}
BY_E8M0, BY_E4M3 = "with e8m0 block scales", "with e4m3 block scales"


@pytest.mark.parametrize(
    ("target", "a", "b", "options", "expected"),
    [
        ("sm_90", "bf16", "fp8_block", {}, "wgmma 64x128x16 bf16 x bf16"),
        ("sm_90", "fp16", "fp16", {"tile": (64, 128, 64), "warps": 8}, "wgmma 64x64x16 f16 x f16"),
        ("sm_90", "bf16", "bf16", {"tile": (32, 128, 64)}, "mma 16x8x16 bf16 x bf16"),
        ("sm_90", "bf16", "bf16", {"warps": 2}, "mma 16x8x16 bf16 x bf16"),
        ("sm_90", "bf16", "bf16", {"instruction": "mma"}, "mma 16x8x16 bf16 x bf16"),
        ("sm_90", "bf16", "bf16", {"k_major": False}, "wgmma 64x128x16 bf16 x bf16"),
        ("sm_90", "e4m3", "e5m2", {}, "wgmma 64x128x32 e4m3 x e5m2"),
        ("sm_90", "e4m3", "e5m2", {"k_major": False}, "mma 16x8x32 e4m3 x e5m2"),
        ("sm_90", "e4m3", "e4m3", {"tile": (64, 64, 16)}, "mma 16x8x32 e4m3 x e4m3"),
        ("sm_90", "e4m3fnuz", "e4m3", {}, "wgmma 64x128x16 f16 x f16"),
        ("sm_90", "fp32", "fp8_block", {}, "None"),
        ("sm_80", "fp8_block", "fp8_block", {}, "mma 16x8x16 f16 x f16"),
        ("sm_89", torch.float8_e4m3fn, torch.float8_e5m2, {}, "mma 16x8x32 e4m3 x e5m2"),
        ("sm_100", "e4m3", "e4m3", {"tile": (128, 512, 64)}, "tcgen05 128x256x32 e4m3 x e4m3"),
        ("sm_110", "bf16", "bf16", {"tile": (64, 32, 64)}, "tcgen05 64x32x16 bf16 x bf16"),
        ("sm_103", "bf16", "bf16", {"tile": (96, 64, 64)}, "mma 16x8x16 bf16 x bf16"),
        ("sm_120", "bf16", "bf16", {}, "mma 16x8x16 bf16 x bf16"),
        ("gfx942", "fp8_block", "e5m2fnuz", {"tile": (16, 16, 64)}, "mfma 16x16x32 fp8 x bf8"),
        ("gfx942", "e4m3", "e4m3", {}, "mfma 32x32x8 f16 x f16"),
        ("gfx950", "e5m2", "e4m3", {}, "mfma 32x32x64 bf8 x fp8"),
        ("gfx950", "fp32", "fp32", {}, "mfma 32x32x2 f32 x f32"),
        ("gfx1100", "e4m3", "e4m3", {}, "wmma 16x16x16 f16 x f16"),
        ("gfx1201", "e4m3", "e5m2", {}, "wmma 16x16x16 fp8 x bf8"),
        ("sm_90", "int8", "int8_row", {}, "wgmma 64x128x32 s8 x s8"),
        ("sm_90", "int8", "e4m3", {}, "wgmma 64x128x16 f16 x f16"),
        ("sm_100", "int8", "int8", {}, "tcgen05 128x128x32 s8 x s8"),
        ("sm_103", "int8", "int8", {}, "mma 16x8x32 s8 x s8"),
        ("gfx950", "int8", "int8", {}, "mfma 32x32x32 i8 x i8"),
        ("gfx1100", "int8", "int8", {}, "wmma 16x16x16 iu8 x iu8"),
        ("sm_90", "mxfp4", "bf16", {}, "wgmma 64x128x16 bf16 x bf16"),
        ("sm_80", "fp16", "nvfp4", {}, "mma 16x8x16 f16 x f16"),
        ("sm_120", torch.float4_e2m1fn_x2, "bf16", {}, "mma 16x8x16 bf16 x bf16"),
        ("sm_90", "mxfp8", "mxfp8", {}, "wgmma 64x128x16 bf16 x bf16"),
        ("sm_89", "mxfp8", "fp8_block", {}, "mma 16x8x16 bf16 x bf16"),
        ("sm_100", "mxfp8", "mxfp4", {}, f"tcgen05 128x128x32 e4m3 x e2m1 {BY_E8M0}"),
        ("sm_103", "nvfp4", "nvfp4", {}, f"tcgen05 128x128x64 e2m1 x e2m1 {BY_E4M3}"),
        ("sm_100", "mxfp4", "mxfp4", {"tile": (64, 64, 64)}, "tcgen05 64x64x16 bf16 x bf16"),
        ("sm_100", "mxfp4", "mxfp4", {"instruction": "mma"}, "mma 16x8x16 bf16 x bf16"),
        ("sm_120", "mxfp8_e5m2", "mxfp8", {}, f"mma 16x8x32 e5m2 x e4m3 {BY_E8M0}"),
        ("sm_121", "mxfp4", "mxfp4", {}, f"mma 16x8x64 e2m1 x e2m1 {BY_E8M0}"),
        ("sm_120", "mxfp4", "nvfp4", {}, "mma 16x8x16 bf16 x bf16"),
        ("sm_120", "e4m3[32x1:e8m0]", "e4m3[32x1:e8m0]", {}, "mma 16x8x16 bf16 x bf16"),
        ("gfx950", "mxfp8", "mxfp4", {}, f"mfma 32x32x64 fp8 x fp4 {BY_E8M0}"),
        ("gfx950", "nvfp4", "nvfp4", {}, "mfma 32x32x16 bf16 x bf16"),
        ("gfx942", "mxfp8", "mxfp8", {}, "mfma 32x32x8 bf16 x bf16"),
        ("cpu", "bf16", "bf16", {}, "None"),
    ],
    ids=str,
)
def test_the_rules(target, a, b, options, expected):
    assert str(sm.infer_instruction(target, a, b, **options)) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"instruction": "wgmma", "target": "sm_120"}, "needs sm_90, not sm_120"),
        ({"instruction": "wgmma", "tile": (32, 8, 16)}, "M to be a multiple of 64, not 32"),
        ({"instruction": "wgmma", "tile": (64, 8, 16)}, "K to be a multiple of 32, not 16"),
        ({"instruction": "wgmma", "warps": 6}, "a multiple of 4 warps, not 6"),
        ({"instruction": "wgmma", "k_major": False}, "contiguous along K"),
        ({"instruction": "mma", "a": "fp32"}, "cannot multiply FP32 without rounding"),
        (
            {"instruction": "tcgen05", "target": "sm_103", "a": "int8", "b": "int8"},
            "INT8 on sm_103",
        ),
        ({"instruction": "umma"}, "expected one of tcgen05, wgmma, mma, mfma, wmma"),
        ({"tile": (64, 64)}, r"tile is \(64, 64\)"),
        ({"warps": 0}, "warps is 0"),
        ({"b": torch.int32}, r"b is torch\.int32; expected a format"),
        ({"b": "fp9"}, "b is 'fp9'; expected .* fp8_block"),
    ],
    ids=str,
)
def test_refusals(changes, message):
    with pytest.raises(sm.FormatError, match=message):
        sm.infer_instruction(**{"target": "sm_90", "a": "e4m3", "b": "e4m3"} | changes)


@pytest.mark.parametrize(
    ("target", "m", "forced", "kernel", "family"),
    [
        ("sm_90", 1, None, "cuda_decode", "mma"),
        ("sm_90", 1, "wgmma", "cuda_tiled", "wgmma"),
        ("sm_90", 256, None, "cuda_tiled", "wgmma"),
        ("sm_90", 256, "mma", "triton", "mma"),
        ("sm_100", 1, "tcgen05", "triton", "tcgen05"),
        ("sm_100", 256, "mma", "triton", "mma"),
        ("gfx942", 1, "mfma", "triton", "mfma"),
    ],
)
def test_the_plan_records_it(target, m, forced, kernel, family):
    choice = sm.explain("matmul", target=target, m=m, instruction=forced, **CALL)
    assert (choice.kernel, choice.instruction.family) == (kernel, family)
    assert str(choice.instruction) in str(choice)


def test_kernels_that_cannot_promise_a_family_are_passed_over():
    rejected = sm.explain("matmul", target="sm_90", m=256, instruction="mma", **CALL).rejected
    assert rejected["cuda_tiled"] == "runs wgmma, and mma was asked for"
    assert rejected["reference"].startswith("does not say which instruction")
    dense = CALL | {"b": "bf16", "target": "sm_90", "m": 256}
    assert sm.explain("matmul", **dense).instruction is None
    assert sm.explain("matmul", instruction="mma", **dense).kernel == "triton"


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_an_illegal_choice_is_refused_on_a_call(needs_gradient):
    x, w = make_tensor((3, K)).requires_grad_(needs_gradient), make_weight(N, K)
    with pytest.raises(sm.NoKernelFoundError, match="wgmma needs sm_90, not cpu"):
        sm.linear(x, w, instruction="wgmma")
    for wrong in ("fast", [], 1):
        with pytest.raises(sm.FormatError, match=r"instruction is .*; expected one of tcgen05"):
            sm.matmul(x, w.T, instruction=wrong)


def kernels_launched(call):
    call()
    with torch.profiler.profile() as profile:
        result = call()
        torch.cuda.synchronize()
    return result, [event.name for event in profile.events() if event.device_type.name == "CUDA"]


@pytest.mark.gpu
@every_element
@pytest.mark.parametrize("m", [1, 40, 300])
@pytest.mark.parametrize("family", ["mma", "wgmma"])
def test_a_forced_family_gives_the_product(family, m, element):
    x, w = make_tensor((m, K), "cuda"), make_weight(N, K, "cuda", element=element)
    if not (support := sm.supports("matmul", a=x, b=w.T, instruction=family)):
        pytest.skip(support.reason)
    for kernel in (None, "triton"):
        assert_product(sm.linear(x, w, kernel=kernel, instruction=family), x, w)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "family", "name"),
    [
        (1, None, "scalemul_decode_bf16_e4m3_8x16"),
        (1, "wgmma", "scalemul_tiled_bf16_e4m3_32x64"),
        (64, "mma", "scalemul_triton_bf16_e4m3_64x32"),
    ],
)
def test_the_profiler_shows_what_really_runs(m, family, name):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    x, w = make_tensor((m, K), "cuda"), make_weight(N, K, "cuda")
    y, names = kernels_launched(lambda: sm.linear(x, w, instruction=family))
    assert [found for found in names if "::" not in found] == [name]
    assert_product(y, x, w)


def test_the_profiler_names_the_kernel_and_the_problem():
    x, w = make_tensor((3, K)), make_weight(N, K)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        sm.linear(x, w)
    label = "scalemul::reference matmul(a=bf16, b=fp8_block), M=3 N=192 K=576, on cpu"
    assert label in [event.name for event in profile.events()]
