"""The tuned kernel for groups of K, under each of its tiles."""

import dataclasses

import pytest
import torch

import scalemul as sm
from configured import ragged_weight
from expert_oracle import assert_grouped_k, make_offsets
from oracle import assert_same_bits
from scalemul._kernels.cuda import ragged_k
from scalemul._kernels.cuda.tile_config import TiledConfig, can_stream
from scalemul._kernels.cuda.tiles8 import EVERY_TILE, Tile8
from scalemul._ops.grouped_problem import grouped_problem_of
from scalemul._selection.plan import Plan, consider
from scalemul._targets import as_target

# They begin and end on, beside and between words, 16-byte loads and scale blocks.
COUNTS = [0, 1, 2, 13, 80, 0, 128, 129, 1, 126, 1300, 0, 47, 0]
K = 1856


def check(tile, sharers, granularity, m, n, dtype=torch.bfloat16):
    """On six SMs, so that each block goes through many groups."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it is for sm_90")
    x = ragged_weight(m, K, False, "row" if granularity == "row" else "group", "e5m2")
    w, offsets = ragged_weight(n, K, False, granularity), make_offsets(COUNTS, "cuda")
    whole = torch.full((len(COUNTS) + 2, m, n), torch.nan, dtype=dtype, device="cuda")
    y, target = whole[1:-1], dataclasses.replace(as_target(x.device), processors=6)
    problem = grouped_problem_of(x, w, offsets, None, y, dtype, target)
    plan = consider(ragged_k.SPEC, problem)
    assert isinstance(plan, Plan)
    config = TiledConfig(tile, 1, sharers, 1, can_stream(problem)) if tile else plan.config
    launch = ragged_k.SPEC.build(problem, config, x.device)
    launch(x, w, offsets, None, y)
    assert_grouped_k(y, x, w, offsets)
    assert whole[[0, -1]].isnan().all()
    first = y.clone()
    for _ in range(20):
        launch(x, w, offsets, None, y)
        assert_same_bits(y, first)


@pytest.mark.gpu
@pytest.mark.parametrize("granularity", ["group", "row"])
@pytest.mark.parametrize("tile", EVERY_TILE, ids=str)
def test_each_tile(tile, granularity):
    check(tile, 2 if tile.groups > 1 and tile.rows != 96 else 1, granularity, 300, 328)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_outputs(dtype):
    check(Tile8(256, 128), 2, "block", 300, 328, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n"), [(1, 8), (40, 136), (64, 33), (130, 131)])
def test_results_that_are_smaller_than_a_tile_or_unaligned(m, n):
    check(None, 1, "group", m, n)


@pytest.mark.parametrize("m", [1, 63, 64, 100, 191, 4096])
def test_no_streamed_tile_reaches_the_next_group(m):
    call = {"a": "fp8_group", "b": "fp8_group", "m": m, "n": 2048, "k": 65536, "experts": 32}
    plan = sm.select_kernel("grouped_linear_k", target="sm_90", layout="forward", **call)
    assert plan.kernel == "cuda_tiled8"
    for config in ragged_k.SPEC.candidates(plan.problem):
        assert config.splits == 1
        assert config.streamed == (config.tile.tokens <= m)
