"""What is particular to the Triton kernels on grouped products.

test_portable_microscaled.py runs the same cases in the interpreter.
"""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import scalemul as sm
from portable_expert_cases import CASES, Columns, Gated, Rows
from scalemul._kernels.triton import grouped, ragged
from scalemul._selection.described_experts import described_grouped, described_moe
from scalemul._selection.plan import consider, plan_for
from scalemul._targets import as_target
from scalemul._targets.table import GPUS

H100 = sm.Target("sm_90")


def layer(a, b, m=16, target=H100, **options):
    return described_moe(target, a=a, b=b, m=m, n=768, k=2048, groups=128, top_k=8, **options)


@given(st.lists(st.integers(0, 40), min_size=2, max_size=9).filter(any))
def test_the_grid_has_a_tile_for_any_routing(counts):
    """The last count is of the rows past the last group."""
    sizes = {"m": sum(counts), "n": 64, "k": 64, "groups": len(counts) - 1}
    problem = described_grouped("grouped_linear", H100, a="bf16", b="bf16", **sizes)
    tiles = [len(range(0, count, 16)) for count in counts]
    assert ragged.most_tiles(problem, 16, 32) >= 2 * sum(tiles)
    assert ragged.most_tiles(replace(problem, zeroes_rest=False), 16, 32) >= 2 * sum(tiles[:-1])


@pytest.mark.parametrize(("m", "tokens"), [(1, 16), (128, 16), (256, 32), (700, 64), (4096, 128)])
def test_the_tile_follows_the_rows_of_an_expert(m, tokens):
    config = plan_for(layer("bf16", "bf16", m), "triton").config
    assert config.first.config.tokens == config.second.config.tokens == tokens


@pytest.mark.parametrize("target", GPUS)
def test_every_candidate_holds_whole_blocks_of_results_and_splits_nothing(target):
    for a, m in itertools.product(("int8_group", "mxfp8"), (1, 256)):
        first = plan_for(layer(a, "mxfp4", m, sm.Target(target)), "triton").config.first
        configs = [first.config, *grouped.SPEC.candidates(first.problem)]
        side = first.problem.requantized.scale.block[1]
        assert len(configs) > 2
        assert all(each.rows % (2 * side) == 0 and each.splits == 1 for each in configs)


@pytest.mark.parametrize(
    ("a", "options"),
    [
        ("fp8_row", {}),
        ("fp8_block", {}),
        ("nvfp4", {}),
        ("e4m3[1x256]", {}),
        ("fp8_group", {"instruction": "mma"}),
    ],
)
def test_blocks_that_no_tile_holds_are_quantized_by_a_pass(a, options):
    problem = layer(a, "fp8_block", **options)
    first = plan_for(problem, "triton").config.first.problem
    assert first.requantized is None
    refusal = consider(grouped.SPEC, replace(first, requantized=problem.act))
    assert refusal == f"cannot quantize its results to {problem.act}"


def test_a_product_that_zeroes_rows_does_not_quantize_them():
    """Triton 3.6 would miscompile the constant tile."""
    first = plan_for(layer("fp8_group", "fp8_block"), "triton").config.first.problem
    refusal = consider(grouped.SPEC, replace(first, zeroes_rest=True))
    assert refusal == f"cannot quantize its results to {first.requantized}"


def test_a_layer_of_which_one_product_scales_by_element():
    problem = layer("fp8_group", "fp8_block")
    with pytest.raises(sm.NoKernelFoundError, match="is not needed"):
        plan_for(problem, "triton_dequant")
    shifted = replace(problem, a=replace(problem.a, block_offset=(0, 7)))
    assert plan_for(shifted, None).kernel == "triton_dequant"


_MANY = (*[0] * 100, *[2] * 155, 1, 3, *[3] * 42, 20)  # more than are scanned at a time
_LARGE = {"offsets": (700, 701, 1500), "m": 1536, "n": 1600, "k": 96}  # for the largest tiles


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        *CASES,
        Rows("fp32", "fp32", _MANY, n=10, k=12),
        Columns("fp32", "fp32", _MANY, m=2, n=3, k=24),
        Rows("bf16", "bf16", **_LARGE),
        Gated("bf16", "mxfp4", **_LARGE),
        Gated("e4m3_group", "e4m3_block", **_LARGE | {"n": 256, "k": 256}, act="fp8_group"),
        Columns("bf16", "bf16", m=1024, n=1024),
        Columns("e4m3_group", "e4m3_group", m=128, n=128, k=512),
    ],
    ids=str,
)
def test_on_the_gpu(case):
    try:
        case.check(as_target("cuda"), "cuda")
    except sm.NoKernelFoundError as error:
        if "instructions, which" not in str(error) and "needs Triton" not in str(error):
            raise
        pytest.skip(str(error))
