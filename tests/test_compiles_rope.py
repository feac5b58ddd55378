"""`rope` and `merge_attention` compile, with no GPU, for each target, and move whole vectors."""

import re
import subprocess

import pytest

import scalemul as sm
from scalemul._kernels.attention import merge, rope
from scalemul._kernels.triton import compiler
from scalemul._targets.table import GPUS

triton = pytest.importorskip("triton")

INTERLEAVED = {"style": "interleaved"}
# Between them the targets take every branch of the kernel, and each encoder.
CALLS = {
    "sm_80": {"kv": "fp8_tensor", **INTERLEAVED},
    "sm_86": {"q": "fp32", "kv": "fp32", "page_size": 16, "width": 0, "inplace": True},
    "sm_89": {"width": 64, **INTERLEAVED},
    "sm_90": {"kv": "fp8_row", "inplace": True},
    "sm_100": {"q": "fp16", "kv": "fp16", "width": 64},
    "gfx942": {"kv": "fp8_row", **INTERLEAVED},
}


def plan_of(op, target, **call):
    plan = sm.select_kernel(op, target=target, **{"m": 100} | call)
    return plan.problem, plan.config


def accesses_of(variant, folder):
    """PTX's loads and stores, as "ld.v4.b32". None spills, or comes before the wait."""
    kernel = compiler.compile_variant(variant)
    if variant.target.backend == "hip":
        assert re.search(r"\.vgpr_spill_count: +0\b", kernel.asm["amdgcn"])
        assert "_load_dwordx4" in kernel.asm["amdgcn"]
        return None
    (folder / "cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "cubin"]
    assert " STACK:0 " in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    steps = re.findall(r"griddepcontrol\.\w+|(?:ld|st)\.global\S*", kernel.asm["ptx"])
    starts_early = steps[:2] == ["griddepcontrol.launch_dependents", "griddepcontrol.wait"]
    assert starts_early == kernel.metadata.launch_pdl == ("early_start" in variant.target.features)
    steps = [step.replace(".global", "") for step in steps[2 * starts_early :]]
    # From sm_100 on, Triton's vectors may have words of 64 bits.
    return {step.replace("v2.b64", "v4.b32") for step in steps}


@pytest.mark.parametrize("target", GPUS)
def test_rope(target, tmp_path):
    call = {"q": "bf16", "kv": "bf16"} | CALLS.get(target, {"inplace": True})
    found = accesses_of(rope.variant_for(*plan_of("rope", target, **call)), tmp_path)
    # Beside vectors of 16 bytes there are indices, vectors of 8 codes, and scales.
    others = {"fp8_row": {"st.v2.b32", "st.b32"}, "fp8_tensor": {"st.v2.b32", "ld.b32"}}
    assert found in (None, {"ld.v4.b32", "st.v4.b32", "ld.b64", *others.get(call["kv"], ())})


@pytest.mark.parametrize("target", GPUS)
def test_merge_attention(target, tmp_path):
    call = {"sm_80": {"a": "fp32", "head_dim": 1040}}.get(target, {"a": "bf16"})
    found = accesses_of(merge.variant_for(*plan_of("merge_attention", target, **call)), tmp_path)
    assert found in (None, {"ld.v4.b32", "st.v4.b32", "ld.b32", "st.b32"})


def test_one_kernel_serves_every_count_of_tokens_and_heads():
    calls = [{"m": m, "heads": heads} for m in (1, 2, 17, 8192) for heads in (1, 7, 32)]
    ropes = [plan_of("rope", "sm_90", q="bf16", kv="fp8_row", **call) for call in calls]
    merges = [plan_of("merge_attention", "sm_90", a="bf16", **call) for call in calls]
    assert len({rope.variant_for(*plan) for plan in ropes}) == 1
    assert len({merge.variant_for(*plan) for plan in merges}) == 1
