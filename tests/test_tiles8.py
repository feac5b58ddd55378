"""The tuned kernels' configurations for 8-bit activations."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import scalemul as sm
from configured import CARDS, H100, multiply_with, poisoned_output, ragged_weight
from oracle import (
    GRANULARITIES,
    assert_product,
    assert_same_bits,
    make_tensor,
    make_weight,
    values_of,
)
from preshuffling import preshuffled
from routes import assert_only_nan_around
from scalemul._formats.blocks import ceil_div
from scalemul._kernels.cuda import decode, tile_choice, tiled8
from scalemul._kernels.cuda.tile_config import TiledConfig, starts_early
from scalemul._kernels.cuda.tile_launch import tiling_for
from scalemul._kernels.cuda.tile_memory import RESERVED_SHARED_BYTES
from scalemul._kernels.cuda.tiles8 import EVERY_TILE, MAX_EXACT_K, Tile8
from scalemul._qtensor import assemble

K = 1616  # 13 scale blocks, with the offset: whole stretches and a rest


def plan(m, n, k, target=H100, a="fp8_group", b="fp8_block", **options):
    return sm.select_kernel("matmul", target=target, a=a, b=b, m=m, n=n, k=k, **options)


@settings(max_examples=150)
@given(
    m=st.integers(1, 300) | st.integers(1, 100_000),
    n=st.integers(1, 5000) | st.integers(1, 200_000),
    k=st.integers(1, 2000).map(lambda sixteens: 16 * sixteens),
    card=st.sampled_from(CARDS),
    b=st.sampled_from(["fp8_block", "fp8_group", "fp8_row"]),
    out_dtype=st.sampled_from([torch.bfloat16, torch.float32]),
)
def test_every_candidate_fits_the_card_and_the_kernel(m, n, k, card, b, out_dtype):
    problem = plan(m, n, k, card, b=b, out_dtype=out_dtype, kernel="cuda_tiled8").problem
    offered = set(tile_choice.candidates_to_time(problem))
    for config in {tile_choice.choose(problem), *offered}:
        tile, tiling = config.tile, tiling_for(problem, config)
        memory = tile.memory(problem)
        needed = memory.total(tiling.stages, config.streamed) + RESERVED_SHARED_BYTES
        assert needed * config.resident <= 228 * 1024
        assert tiling.stages >= 3  # a stretch holds two
        assert tiling.split_blocks >= 1
        assert not config.streamed or (config.splits == 1 and out_dtype == torch.bfloat16)
        if config.splits > 1:
            fours = ceil_div(tile.tokens * tile.rows // (tile.groups * 512), config.splits)
            assert fours * config.splits * tile.groups * 2048 <= tiling.stages * memory.operands


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (28672, 4096), (4096, 14336), (192, 576)])
def test_a_sweep_of_m_needs_at_most_twelve_kernels(n, k):
    modules = {"cuda_decode": decode, "cuda_tiled8": tiled8}
    plans = (plan(m, n, k) for m in (1, *range(16, 4097, 16)))
    assert len({modules[p.kernel].source_for(p.problem, p.config) for p in plans}) <= 12


def test_only_small_tiles_that_fill_the_card_and_share_their_loads_start_late():
    def is_early(tile, m, n, k):
        return starts_early(plan(m, n, k).problem, TiledConfig(tile, 1, 1, 1, True), m)

    assert not is_early(Tile8(64, 64), 256, 2112, 7168)
    assert is_early(Tile8(64, 64), 256, 2112, 1536)
    assert is_early(Tile8(64, 64), 256, 1280, 7168)
    assert is_early(Tile8(64, 64), 128, 4096, 7168)
    assert is_early(Tile8(128, 128), 512, 4096, 7168)


@pytest.mark.parametrize(("m", "n", "k"), [(4096, 2880, 2880), (8192, 2112, 7168)])
def test_an_odd_count_of_tall_tiles_is_not_paired(m, n, k):
    config = plan(m, n, k).config
    assert config.sharers == 1 or config.tile.tokens >= config.tile.rows


def test_decode_yields_from_nine_tokens_where_the_tiled_kernel_runs():
    assert [plan(m, 4096, 4096).kernel for m in (8, 9)] == ["cuda_decode", "cuda_tiled8"]
    for changes in ({"target": "sm_89"}, {"b": "int8_row"}, {"kernel": "cuda_decode"}):
        assert plan(9, 4096, 4096, **changes).kernel == "cuda_decode"
    call = {"target": H100, "a": "fp8_group", "b": "fp8_block", "m": 9, "n": 4096, "k": 4096}
    assert "is faster at this size" in sm.explain("matmul", **call).rejected["cuda_decode"]


def test_operands_that_cut_k_at_different_places_are_declined():
    x = make_weight(70, 608, block=(1, 128)).narrow(1, 32, 576)
    explanation = sm.explain("matmul", target=H100, a=x, b=make_weight(192, 576).T)
    assert "start 0 and 32 into their scale blocks" in explanation.rejected["cuda_tiled8"]


def ragged_tokens(m, granularity, element):
    """Group scales lie as quantize leaves them, which the kernel copies four at a time."""
    x = make_weight(m, K + 32, "cuda", block=GRANULARITIES[granularity], seed=3, element=element)
    by_column = x.scale.new_empty(x.scale.shape[1], ceil_div(len(x.scale), 4) * 4).T
    scale = by_column[: len(x.scale)].copy_(x.scale)
    return assemble(x.data, scale, x.format).narrow(1, 32, K)


def check(spec, config, x, w, dtype=torch.bfloat16, is_tiled=False, has_bias=True, processors=2):
    """Two processors, so that each block goes through many tiles."""
    (m, _), (n, _) = x.shape, w.shape
    y, bias = poisoned_output(m, n, dtype), make_tensor((n,), "cuda", seed=2) if has_bias else None
    configure = (lambda _: config) if config else spec.configure
    multiply_with(spec, configure, x, preshuffled(w) if is_tiled else w, bias, y, processors)
    assert_product(y, x, w, bias)
    assert_only_nan_around(y)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("splits", "sharers", "streamed"),
    [(1, 1, True), (1, 2, True), (1, 2, False), *((s, 1, False) for s in (2, 3, 4))],
)
@pytest.mark.parametrize("tile", EVERY_TILE, ids=repr)
def test_every_tile_on_every_path(tile, splits, sharers, streamed):
    config = TiledConfig(tile, splits, sharers, tile.blocks_per_sm, streamed)
    w = ragged_weight(328 if streamed else 329, K, far_scales=True)
    for m in (3, tile.tokens - 7, 9 * tile.tokens + 9):
        check(tiled8.SPEC, config, ragged_tokens(m, "group", "e4m3"), w, has_bias=m > 3)


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [2, 3, 6])
@pytest.mark.parametrize("tile", EVERY_TILE, ids=repr)
def test_a_split_writes_aligned_rows_whole_and_the_last_tile_in_part(tile, splits):
    config = TiledConfig(tile, splits, 1, tile.blocks_per_sm, streamed=False)
    w = ragged_weight(2 * tile.rows + 8, K, far_scales=True)
    for m in (tile.tokens - 7, 2 * tile.tokens + 9):
        x = ragged_tokens(m, "group", "e4m3")
        y = torch.full((m, w.shape[0]), torch.nan, dtype=torch.bfloat16, device="cuda")
        multiply_with(tiled8.SPEC, lambda _: config, x, w, None, y)
        assert_product(y, x, w, None)


KINDS = [  # the granularity and element of x and of w, the output, and whether w is preshuffled
    ("group", "e5m2", "group", "e4m3", torch.float32, False),
    ("row", "e4m3", "row", "e5m2", torch.float16, False),
    ("tensor", "e4m3", "block", "e4m3", torch.bfloat16, True),
    ("block", "int8", "tensor", "int8", torch.bfloat16, False),
    ("row", "int8", "row", "int8", torch.bfloat16, False),
]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("tile", EVERY_TILE, ids=repr)
def test_every_tile_with_every_kind_of_scale(tile, kind):
    x, w = ragged_tokens(3 * tile.tokens + 9, *kind[:2]), ragged_weight(336, K, True, *kind[2:4])
    splits = 2 if tile == Tile8(64, 64) else 1
    streamed = kind[4].itemsize == 2 and splits == 1
    check(tiled8.SPEC, TiledConfig(tile, splits, 1, tile.blocks_per_sm, streamed), x, w, *kind[4:])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind", [*KINDS, ("group", "e4m3fnuz", "row", "int8", torch.float32, True)], ids=str
)
@pytest.mark.parametrize(("m", "processors"), [(7, 132), (16, 132), (9, 2)])
def test_decode_with_every_kind_of_scale(m, processors, kind):
    x, w = ragged_tokens(m, *kind[:2]), ragged_weight(336, K, True, *kind[2:4])
    check(decode.SPEC, None, x, w, *kind[4:], processors=processors)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [MAX_EXACT_K - 15, MAX_EXACT_K + 1])
def test_integer_sums_do_not_overflow(k):
    codes = torch.full((64, k), -128, dtype=torch.int8, device="cuda")
    x = sm.QTensor(codes, torch.ones(64, device="cuda"), "int8_row")
    y = poisoned_output(64, 64, torch.float32)
    multiply_with(tiled8.SPEC, lambda _: TiledConfig(Tile8(64, 64), 1, 1, 1, False), x, x, None, y)
    assert (y == 128.0 * 128 * k).all()


@pytest.mark.gpu
def test_a_sharer_stays_until_the_other_has_released_its_stages():
    """Short tiles, back to back: a block that left early would fault the one that signals it."""
    x, w = make_weight(64, 512, "cuda", block=(1, 128), seed=3), make_weight(28672, 512, "cuda")
    config = TiledConfig(Tile8(64, 32), 1, 2, 2, streamed=False)
    y, again = poisoned_output(64, 28672), poisoned_output(64, 28672)
    launch = multiply_with(tiled8.SPEC, lambda _: config, x, w, None, y)
    for _ in range(3000):
        launch(x, w, None, again)
    assert_product(y, x, w)
    assert_same_bits(again, y)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [None, "triton"])
def test_long_tailed_positive_operands_keep_the_contract(kernel):
    """Promoted every 128 of K, as for a BF16 result, these lose 1.3e-3 on an H100."""
    x, w = (
        sm.quantize((2 * make_tensor((128, 16384), "cuda", torch.float32, seed)).exp(), format)
        for seed, format in enumerate(["fp8_group", "fp8_block"])
    )
    y, exact = (
        sm.linear(x, w, out_dtype=torch.float32, kernel=kernel),
        values_of(x) @ values_of(w).T,
    )
    assert (y - exact).norm() < 1e-3 * exact.norm()
