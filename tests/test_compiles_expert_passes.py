"""The sort, the weighted sum and `route` compile, with no GPU, for each target."""

import re

import pytest
import torch

import scalemul as sm
from expert_passes import layer_problem
from routing import V2, V3
from scalemul._kernels.experts import combine, route, sort
from scalemul._kernels.triton import compiler
from scalemul._ops.route_problem import described
from scalemul._targets.table import GPUS

pytest.importorskip("triton")

# Between them the targets take every size of the sort, and every branch of each kernel.
TOKENS = {"sm_80": 1, "sm_86": 256, "sm_89": 1024, "sm_90": 4096, "gfx950": 4096}
ROUTERS = {
    "sm_80": {"a": "bf16", "experts": 8, "top_k": 1},
    "sm_89": {"a": "fp16", "experts": 160, "top_k": 6, **V2},
    "sm_90": {"a": "fp32", "experts": 256, "top_k": 8, "bias_dtype": torch.float32, **V3},
    "sm_100": {"a": "fp32", "experts": 2100, "top_k": 10, "bias_dtype": torch.bfloat16},
    "gfx942": {"a": "bf16", "experts": 160, "top_k": 8, "bias_dtype": torch.float32, **V3},
}


def assembly_of(variant):
    """It also checks that no load or store comes before the wait for the kernel ahead."""
    kernel = compiler.compile_variant(variant)
    assert kernel.metadata.shared <= variant.target.shared_memory
    if variant.target.backend == "hip":
        return kernel.asm["amdgcn"]
    steps = re.findall(r"griddepcontrol\.\w+|(?:ld|st)\.global", kernel.asm["ptx"])
    starts_early = steps[:2] == ["griddepcontrol.launch_dependents", "griddepcontrol.wait"]
    assert starts_early == kernel.metadata.launch_pdl == ("early_start" in variant.target.features)
    return kernel.asm["ptx"]


def wide_loads(assembly):
    return re.findall(
        r"ld\.global\S*\.v(?:4\.b32|[24]\.b64|8\.b32)|(?:global|buffer)_load_dwordx4", assembly
    )


@pytest.mark.parametrize("target", GPUS)
def test_the_sort(target):
    dtype = torch.int64 if target in ("sm_86", "sm_121") else torch.int32
    problem = layer_problem(sm.Target(target), TOKENS.get(target, 16), 8, ids_dtype=dtype)
    is_flat = target != "sm_121"
    assembly = assembly_of(sort.variant_for(problem, is_flat))
    assert bool(wide_loads(assembly)) == is_flat
    assert not re.search(r"\batom\.|_atomic_", assembly)


@pytest.mark.parametrize("target", GPUS)
def test_the_weighted_sum(target):
    top_k = 8 if target == "sm_90" else 2
    assembly = assembly_of(combine.variant_for(layer_problem(sm.Target(target), 16, top_k)))
    assert len(wide_loads(assembly)) == top_k
    if target.startswith("sm"):
        assert all("evict_first" in load for load in wide_loads(assembly))


@pytest.mark.parametrize("target", GPUS)
def test_route(target):
    router = ROUTERS.get(target, {"a": "bf16", "experts": 60, "top_k": 4, "renormalize": True})
    assembly = assembly_of(route.variant_for(described(sm.Target(target), m=16, **router)))
    assert re.search(r"ex2\.approx|v_exp_f32", assembly)


def test_a_few_kernels_serve_every_token_count():
    target, counts = sm.Target("sm_90"), [*range(1, 70), 255, 257, 1000, 4096, 100_001]
    layers = [layer_problem(target, tokens, 8) for tokens in counts]
    routers = [described(target, a="fp32", m=tokens, experts=60, top_k=4) for tokens in counts]
    assert len({sort.variant_for(layer, True) for layer in layers}) <= 4
    assert len({combine.variant_for(layer) for layer in layers}) == 1
    assert len({route.variant_for(router) for router in routers}) == 1
