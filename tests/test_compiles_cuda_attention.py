"""The tuned attention kernels compile, with no GPU, for each target that they claim."""

import re

import pytest

import scalemul as sm
from assembly import instructions_in
from cuda_assembly import checked_assembly
from scalemul._kernels.attention import decode, prefill
from scalemul._kernels.attention.problem import HEAD_SIZES
from scalemul._targets.table import GPUS

pytest.importorskip("cuda.bindings.nvrtc")

NVIDIA = [name for name in GPUS if name.startswith("sm")]
# As (q, kv, head size, query heads over 8). Those of size 256 or of 128 heads need most registers.
DECODES = {
    "sm_80": ("bf16", "fp8_row", 128, 128),
    "sm_86": ("bf16", "bf16", 256, 32),
    "sm_89": ("fp16", "fp8_tensor", 64, 32),
    "sm_90": ("bf16", "fp8_row", 256, 32),
    "sm_100": ("fp16", "fp16", 128, 128),
}


def decode_plan(target, q="bf16", kv="fp8_row", dim=64, heads=32):
    call = {"q": q, "kv": kv, "m": 4, "head_dim": dim, "heads": heads}
    plan = sm.select_kernel("paged_attention", target=target, **call)
    assert plan.kernel == "cuda_decode"
    return plan


@pytest.mark.parametrize("target", NVIDIA)
def test_decode(target):
    plan = decode_plan(target, *DECODES.get(target, ()))
    problem, rings, mma = plan.problem, plan.config, plan.instruction
    source, shared = decode.source_for(problem, rings), decode.shared_bytes(problem, rings)
    assembly = checked_assembly(source, problem.target, shared)
    assert instructions_in(assembly) == {(mma.family, mma.shape, mma.a, mma.b, None)}
    converts = problem.has_scales and "e4m3" in problem.target.features
    assert ("cvt.rn.f16x2.e4m3x2" in assembly) == converts
    join = checked_assembly(decode.join_source_for(problem), problem.target, 0)
    assert not re.search(r"\batom\.|\bred\.", assembly + join)  # whose order would vary


@pytest.mark.parametrize("target", NVIDIA)
def test_every_ring_fits(target):
    for kv in ("bf16", "fp8_row"):
        for dim in HEAD_SIZES:
            plan = decode_plan(target, kv=kv, dim=dim)
            assert plan.config.stages >= 2
            assert decode.shared_bytes(plan.problem, plan.config) <= GPUS[target].shared_memory


@pytest.mark.parametrize(
    ("op", "q", "kv", "dim", "options"),
    [
        ("attention", "fp16", "fp16", 64, {}),
        ("attention", "bf16", "bf16", 128, {}),
        ("attention", "bf16", "bf16", 256, {"logit_cap": 50.0}),
        ("paged_attention", "bf16", "bf16", 256, {"page_size": 5, "heads": 56}),
        ("paged_attention", "bf16", "fp8_row", 128, {}),
        ("paged_attention", "fp16", "fp8_tensor", 256, {}),
    ],
)
def test_prefill(op, q, kv, dim, options):
    plan = sm.select_kernel(
        op, target="sm_90", q=q, kv=kv, m=4096, sequences=2, head_dim=dim, **options
    )
    problem, tile, scores = plan.problem, plan.config, plan.instruction
    assert plan.kernel == "cuda_tiled"
    source, shared = prefill.source_for(problem, tile), prefill.shared_bytes(problem, tile)
    # Over FP8 at this size, what only a tile's end needs waits in memory.
    most_spilled = 64 * (problem.has_scales and dim == 128)
    found = instructions_in(checked_assembly(source, problem.target, shared, most_spilled))
    shapes = scores.shape, (64, dim, 16)
    assert found == {("wgmma", shape, scores.a, scores.b, None) for shape in shapes}
