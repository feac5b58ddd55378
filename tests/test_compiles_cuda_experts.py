"""The CUDA kernels of the expert ops compile, with no GPU, for each target that they claim."""

import pytest

import scalemul as sm
from cuda_assembly import STRAYS_SPILL, assert_cuda_compiles
from scalemul._kernels.cuda import (
    ragged_choice,
    ragged_decode,
    ragged_tiled,
    tile_launch,
    tiled8,
    unsorted,
)
from scalemul._kernels.cuda.decode_choice import pipeline_of
from scalemul._kernels.experts import layer
from scalemul._targets.table import GPUS

NVIDIA = [name for name in GPUS if name.startswith("sm_")]
KINDS = [
    ("bf16", "fp8_block", "prepared", "swiglu"),
    ("bf16", "mxfp4", "prepared", "clamped_swiglu"),
    ("fp8_group", "fp8_block", "forward", "geglu"),
    ("fp16", "nvfp4", "forward", "geglu_tanh"),
    ("int8_row", "int8_row", "forward", "swiglu"),
]


def planned(target, kernel, kind, m, experts=32):
    a, b, layout, activation = kind
    call = {"a": a, "b": b, "m": m, "n": 2048, "k": 2048, "experts": experts, "top_k": 4}
    return sm.select_kernel(
        "moe", target=target, kernel=kernel, layout=layout, activation=activation, **call
    )


@pytest.mark.parametrize(
    ("kernel", "a", "targets"),
    [
        ("cuda_unsorted", "bf16", NVIDIA),
        ("cuda_decode", "bf16", NVIDIA),
        ("cuda_tiled", "bf16", ["sm_90"]),
        ("cuda_tiled8", "fp8_group", ["sm_90"]),
    ],
)
def test_the_targets_that_they_claim(kernel, a, targets):
    call = {"a": a, "b": "fp8_block", "kernel": kernel}
    assert [name for name in GPUS if sm.supports("moe", target=name, **call)] == targets


def assert_decode_compiles(source, problem, config, most_spilled):
    shared = min(problem.m, config.tokens) * pipeline_of(problem, config).token_bytes
    instruction = ragged_decode.SPEC.instruction(problem, config)
    assert_cuda_compiles(source, problem, instruction, shared, most_spilled)


@pytest.mark.parametrize(("nth", "target"), list(enumerate(NVIDIA)))
def test_the_sorted_decode_kernel(nth, target):
    """The cards take turns at the kinds, and at tiles of 8 and of 16 tokens."""
    config = planned(target, "cuda_decode", KINDS[nth % 5], 64 if nth % 2 else 2).config
    for each in (config.first, config.second):
        source = ragged_decode.source_for(each.problem, each.config)
        assert_decode_compiles(source, each.problem, each.config, STRAYS_SPILL)


@pytest.mark.parametrize(("nth", "target"), list(enumerate(NVIDIA)))
def test_the_unsorted_kernels(nth, target):
    plan = planned(target, "cuda_unsorted", KINDS[(nth + 3) % 5], 1)
    products = layer.first_product(plan.problem), layer.second_product(plan.problem)
    configs = plan.config.gate_up, plan.config.down
    for each in zip(
        unsorted.sources_for(plan.problem, plan.config), products, configs, strict=True
    ):
        # Hopper runs 24 warps of the first, which is faster although 4-bit codes then spill.
        assert_decode_compiles(*each, 64 if target == "sm_90" else STRAYS_SPILL)


@pytest.mark.parametrize(
    ("kind", "m", "which", "tile"),
    [
        (KINDS[1], 16, "first", ragged_choice.SHORT),
        (KINDS[3], 16, "second", ragged_choice.SHORT),
        (KINDS[1], 256, "second", ragged_choice.MIDDLING),
        (KINDS[0], 4096, "first", ragged_choice.LONG),
        (KINDS[0], 8192, "second", ragged_choice.PAIRED),
        (KINDS[2], 16, "first", ragged_choice.GATED8),
        (KINDS[4], 16, "first", ragged_choice.GATED8),
        (KINDS[2], 16, "second", ragged_choice.SHORT8),
        (KINDS[4], 4096, "second", ragged_choice.LONG8),
        (KINDS[2], 8192, "second", ragged_choice.PAIRED8),
    ],
    ids=str,
)
def test_the_tiled_kernels(kind, m, which, tile):
    kernel = "cuda_tiled" if kind[0] in ("bf16", "fp16") else "cuda_tiled8"
    product = getattr(planned("sm_90", kernel, kind, m).config, which)
    problem = product.problem
    assert product.config == tile
    shared = tile.memory(problem).total(ragged_tiled.tiling_for(problem, tile).stages, True)
    source, most_spilled = ragged_tiled.source_for(problem, tile), STRAYS_SPILL * ("mx" in kind[1])
    assert_cuda_compiles(source, problem, product.instruction, shared, most_spilled)


@pytest.mark.parametrize(("format", "m"), [("fp8_group", 4096), ("fp8_row", 128), ("fp8_row", 8)])
def test_the_kernel_for_groups_of_k(format, m):
    call = {"a": format, "b": format, "m": m, "n": 2048, "k": 65536, "experts": 32}
    plan = sm.select_kernel("grouped_linear_k", target="sm_90", layout="forward", **call)
    problem, config = plan.problem, plan.config
    stages = tile_launch.tiling_for(problem, config).stages
    shared = config.tile.memory(problem).total(stages, config.streamed)
    assert_cuda_compiles(tiled8.source_for(problem, config), problem, plan.instruction, shared)
