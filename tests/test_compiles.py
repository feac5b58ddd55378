"""Every kernel compiles, with no GPU, for each target that it claims."""

import re

import pytest
import torch

import scalemul as sm
from oracle import make_tensor, make_weight
from scalemul._kernels.cuda import decode, tiled
from scalemul._kernels.cuda.compiler import compile_source
from scalemul._kernels.cuda.tile_choice import TiledConfig
from scalemul._kernels.cuda.tiles import tiles_for
from scalemul._targets import as_target
from triton_offline import compile_plan

H100 = as_target("sm_90")
TILES = sorted({*tiles_for(1, H100), *tiles_for(2**20, H100)}, key=repr)
TYPES = [("bf16", torch.bfloat16), ("fp16", torch.float16), ("bf16", torch.float32)]
every_type = pytest.mark.parametrize(("a", "out_dtype"), TYPES, ids=str)


def plan_on_h100(a, out_dtype, m, n):
    sizes = {"m": m, "n": n, "k": 4096}
    return sm.select_kernel("matmul", target=H100, a=a, b="fp8_block", out_dtype=out_dtype, **sizes)


def assert_compiles_well(source):
    cubin, report = compile_source(source)
    assert cubin.startswith(b"\x7fELF")
    assert re.findall(r"(\d+) bytes spill stores", report) == ["0"], report
    # ptxas says so when it has to serialize wgmma or ignores setmaxnreg.
    assert not re.search("warning|Performance Loss", report), report


@every_type
@pytest.mark.parametrize("n", [4096, 8192, 28672])
@pytest.mark.parametrize("m", [1, 16])
def test_decode_kernel(m, n, a, out_dtype):
    plan = plan_on_h100(a, out_dtype, m, n)
    assert_compiles_well(decode.source_for(plan.problem, plan.config))


@every_type
@pytest.mark.parametrize("tile", TILES, ids=repr)
def test_tiled_kernel(tile, a, out_dtype):
    problem = plan_on_h100(a, out_dtype, 256, 4096).problem
    assert_compiles_well(tiled.source_for(problem, TiledConfig(tile, 1, 1, 1, streamed=False)))


def ragged_operands():
    x, w = make_tensor((70, 600), dtype=torch.float16), make_weight(200, 600)
    return x[:, 5::2], w.narrow(0, 3, 150).narrow(1, 7, 298)


PORTABLE_CASES = {
    "split": lambda: (make_tensor((1, 2048)), make_weight(256, 2048)),
    "batch": lambda: (make_tensor((64, 256)), make_weight(256, 256)),
    "prompt": lambda: (make_tensor((512, 256)), make_weight(256, 256)),
    "ragged": ragged_operands,
    "small blocks": lambda: (make_tensor((20, 64)), make_weight(48, 64, block=(16, 16))),
    "fp32": lambda: (make_tensor((200, 256), dtype=torch.float32), make_weight(64, 256)),
    "dense": lambda: (make_tensor((200, 256)), make_tensor((64, 256))),
}


@pytest.mark.parametrize(("target", "matrix_unit"), [("sm_90", "mma"), ("gfx950", "v_mfma")])
@pytest.mark.parametrize("case", PORTABLE_CASES)
def test_portable_kernel(case, target, matrix_unit):
    x, w = PORTABLE_CASES[case]()
    plan = sm.select_kernel("matmul", target=target, a=x, b=w.T, kernel="triton")
    product, *adder = compile_plan(plan, x, w, make_tensor((w.shape[0],)))
    assert len(adder) == (case == "split")
    assert product.metadata.shared <= as_target(target).shared_memory
    if case != "fp32":  # NVIDIA's tensor cores would round FP32
        assert matrix_unit in product.asm["ptx" if target == "sm_90" else "amdgcn"]
