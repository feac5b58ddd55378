"""The portable attention compiles, with no GPU, for each target."""

import pytest

import scalemul as sm
from assembly import instructions_in
from scalemul._kernels.attention import portable
from scalemul._kernels.triton import compiler
from scalemul._targets.table import GPUS

pytest.importorskip("triton")

OPTIONS = {"window": 100, "logit_cap": 30.0, "sinks": True, "return_lse": True}
DECODE, EXTEND = {"m": 2}, {"m": 512, "sequences": 2}
# Each target has its own way with FP8. Between them they take every branch, and the largest tile
# of each size of shared memory.
CALLS = {
    "sm_80": ("paged_attention", DECODE | {"kv": "fp8_row", "head_dim": 256, "page_size": 5}),
    "sm_86": ("attention", {"kv": "bf16", "m": 4096, "head_dim": 256}),
    "sm_89": ("paged_attention", DECODE | {"kv": "fp8_tensor", "q": "fp16", "heads": 56}),
    "sm_90": ("paged_attention", EXTEND | OPTIONS | {"kv": "fp8_row", "head_dim": 64}),
    "sm_100": ("attention", {"kv": "bf16", "m": 4096, "head_dim": 64, "causal": False}),
    "sm_103": ("paged_attention", DECODE | {"kv": "fp8_row", "head_dim": 64}),
    "sm_120": ("paged_attention", DECODE | OPTIONS | {"kv": "bf16", "head_dim": 64}),
    "sm_121": ("paged_attention", DECODE | {"kv": "fp16", "q": "fp16", "head_dim": 256}),
    "gfx942": ("paged_attention", DECODE | OPTIONS | {"kv": "fp8_row", "head_dim": 256}),
    "gfx950": ("attention", {"kv": "fp16", "q": "fp16", "m": 4096, "head_dim": 64, "window": 9}),
}


@pytest.mark.parametrize("target", GPUS)
def test_attention(target):
    op, call = CALLS[target]
    plan = sm.select_kernel(op, target=target, kernel="triton", **{"q": "bf16"} | call)
    kernel = compiler.compile_variant(portable.variant_for(plan.problem, plan.config))
    assert kernel.metadata.shared <= plan.problem.target.shared_memory
    assembly = kernel.asm["ptx" if target.startswith("sm") else "amdgcn"]
    # The two products have different shapes, and a plan names the first.
    found = {(family, a, b) for family, _, a, b, _ in instructions_in(assembly)}
    assert found == {(plan.instruction.family, plan.instruction.a, plan.instruction.b)}
    if plan.config.parts > 1:
        join = compiler.compile_variant(portable.join_variant_for(plan.problem, plan.config))
        assert join.metadata.shared <= plan.problem.target.shared_memory
