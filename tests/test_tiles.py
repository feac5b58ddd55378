"""The tuned kernels' configurations: what may be chosen, and that each gives the right product."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import scalemul as sm
from configured import CARDS, H100, multiply_with, poisoned_output, ragged_weight
from expert_oracle import make_matrix
from oracle import assert_product, assert_same_bits, make_tensor
from preshuffling import preshuffled
from routes import amid_nan, assert_only_nan_around
from scalemul._formats.blocks import ceil_div
from scalemul._kernels.cuda import decode, tile_choice, tiled
from scalemul._kernels.cuda.tile_config import TiledConfig
from scalemul._kernels.cuda.tile_launch import tiling_for
from scalemul._kernels.cuda.tile_memory import RESERVED_SHARED_BYTES
from scalemul._kernels.cuda.tiles import EVERY_TILE
from scalemul._kernels.triton import matmul as portable
from scalemul._ops.matmul_problem import problem_of
from scalemul._qtensor import assemble
from scalemul._selection.tuned_table import offered_config, stored_form
from scalemul._targets import as_target


def plan(m, n, k, target=H100, **options):
    return sm.select_kernel(
        "matmul", target=target, a="bf16", b="fp8_block", m=m, n=n, k=k, **options
    )


@settings(max_examples=300)
@given(
    m=st.integers(1, 300) | st.integers(1, 100_000),
    n=st.integers(1, 5000) | st.integers(1, 200_000),
    k=st.integers(1, 2000).map(lambda sixteens: 16 * sixteens),
    card=st.sampled_from(CARDS),
    out_dtype=st.sampled_from([torch.bfloat16, torch.float32]),
)
def test_every_candidate_fits_the_card_and_the_kernel(m, n, k, card, out_dtype):
    problem = plan(m, n, k, card, out_dtype=out_dtype, kernel="cuda_tiled").problem
    for config in {tile_choice.choose(problem), *tile_choice.candidates_to_time(problem)}:
        tile, tiling = config.tile, tiling_for(problem, config)
        assert tile.memory(problem).total(tiling.stages, config.streamed) <= tiling.team_bytes
        needed = tiling.team_bytes * config.teams + RESERVED_SHARED_BYTES
        assert needed * config.resident <= 228 * 1024
        assert tiling.stages * tile.stage_k >= 256  # two scale blocks, or reading ahead would hang
        assert tiling.split_blocks >= 1
        assert config.cluster <= 8
        assert tile.threads * config.teams <= 1024
        assert not config.streamed or (config.splits == 1 and out_dtype == torch.bfloat16)
        inbox_tokens = ceil_div(tile.tokens // 8, config.splits) * config.splits * 8
        ring = tiling.stages * (2 * tile.tokens + tile.rows) * tile.stage_k
        assert inbox_tokens * tile.rows * 4 <= ring


@pytest.mark.parametrize("step", [7, pytest.param(1, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    ("n", "k"), [(4096, 4096), (28672, 4096), (4096, 14336), (7168, 2048), (192, 576)]
)
def test_a_sweep_of_m_needs_at_most_ten_kernels(n, k, step):
    modules = {"cuda_decode": decode, "cuda_tiled": tiled}
    plans = (plan(m, n, k) for m in range(1, 4097, step))
    assert len({modules[p.kernel].source_for(p.problem, p.config) for p in plans}) <= 10


@pytest.mark.parametrize("card", CARDS[:3], ids=lambda card: card.processors)
@pytest.mark.parametrize("m", [32, 64, 256, 4096])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (2048, 7168), (28672, 4096)])
def test_the_choice_keeps_most_of_the_card_busy(m, n, k, card):
    chosen = plan(m, n, k, card)
    token_tiles, row_groups = chosen.config.tile_counts(chosen.problem)
    assert token_tiles * row_groups * chosen.config.cluster > card.processors / 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("splits", "sharers", "streamed"),
    [(1, 1, True), (1, 2, True), (1, 1, False), (1, 2, False), *((s, 1, False) for s in (2, 3, 6))],
)
@pytest.mark.parametrize("tile", EVERY_TILE, ids=repr)
def test_every_tile_on_every_path(tile, splits, sharers, streamed):
    """Two processors, so that each block of a streamed product goes through many tiles."""
    config = TiledConfig(tile, splits, sharers, tile.blocks_per_sm, streamed)
    n, k = 328 if streamed else 329, 1616
    for m, far_scales in [(3, False), (tile.tokens - 7, True), (9 * tile.tokens + 9, True)]:
        x, bias = amid_nan(make_tensor((m, k), "cuda")), make_tensor((n,), "cuda", seed=2)
        w, y = ragged_weight(n, k, far_scales), poisoned_output(m, n)
        multiply_with(tiled.SPEC, lambda _: config, x, w, bias, y, processors=2)
        assert_product(y, x, w, bias)
        assert_only_nan_around(y)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("granularity", "element", "is_tiled"),
    [("group", "e4m3", False), ("row", "int8", False), ("block", "e4m3", True)],
)
@pytest.mark.parametrize("tile", EVERY_TILE, ids=repr)
def test_every_tile_with_every_kind_of_weight(tile, granularity, element, is_tiled):
    x, bias = make_tensor((3 * tile.tokens + 9, 1616), "cuda"), make_tensor((336,), "cuda", seed=2)
    w = ragged_weight(336, 1616, True, granularity, element)
    by_column = assemble(w.data, w.scale.T.contiguous().T, w.format, w._offset)
    for splits, sharers, weight in [(1, 2, by_column), (3, 1, w)]:
        config = TiledConfig(tile, splits, sharers, tile.blocks_per_sm, splits == 1)
        y, stored = poisoned_output(len(x), 336), preshuffled(weight) if is_tiled else weight
        multiply_with(tiled.SPEC, lambda _, config=config: config, x, stored, bias, y, processors=2)
        assert_product(y, x, w, bias)
        assert_only_nan_around(y)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8_block", "int8_group", "fp8_row", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("tile", [t for t in EVERY_TILE if t.blocks_per_sm > 1], ids=repr)
def test_teams_give_the_bits_of_separate_blocks(tile, name):
    w, bias = make_matrix(336, 3232, name, "cuda"), make_tensor((336,), "cuda", seed=2)
    held = sm.prepare(w) if name in ("fp8_block", "mxfp4") else w
    for m in (3, 2 * tile.tokens + 9):
        x = amid_nan(make_tensor((m, 3232), "cuda"))
        problem = problem_of(x, held, bias, None, torch.float32, as_target(x.device))
        offers = tile_choice.offers_for(problem, streams=False)
        configs = [offer.config for offer in offers if offer.config.tile == tile]
        if not any(config.teams > 1 for config in configs):
            pytest.skip("this tile has no teams for the format")
        first_of_split = {}
        for config in configs:
            y = poisoned_output(m, 336, torch.float32)
            multiply_with(tiled.SPEC, lambda _, config=config: config, x, held, bias, y)
            assert_product(y, x, w, bias)
            assert_only_nan_around(y)
            assert_same_bits(y, first_of_split.setdefault(config.splits, y))


@pytest.mark.gpu
@pytest.mark.parametrize("processors", [132, 6, 2], ids=["short", "medium", "tall"])
@pytest.mark.parametrize("m", [1, 8, 9, 16])
@pytest.mark.parametrize("k", [16, 5136])
def test_every_decode_shape(k, m, processors):
    x, bias = amid_nan(make_tensor((m, k), "cuda")), make_tensor((329,), "cuda", seed=2)
    w, y = ragged_weight(329, k, far_scales=k > 1000), poisoned_output(m, 329)
    multiply_with(decode.SPEC, decode.SPEC.configure, x, w, bias, y, processors)
    assert_product(y, x, w, bias)
    assert_only_nan_around(y)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spec", "m"),
    [(decode.SPEC, 7), (decode.SPEC, 16), (tiled.SPEC, 50), (tiled.SPEC, 300), (portable.SPEC, 40)],
    ids=lambda value: getattr(value, "name", value),
)
def test_every_configuration_that_tuning_may_pick(spec, m):
    x, bias = amid_nan(make_tensor((m, 1616), "cuda")), make_tensor((328,), "cuda", seed=2)
    w = ragged_weight(328, 1616, far_scales=True)
    problem = problem_of(x, w, bias, poisoned_output(m, 328), x.dtype, as_target(x.device))
    configs = set(spec.candidates(problem))
    assert len(configs) > 4
    for config in configs:
        y = poisoned_output(m, 328)
        multiply_with(spec, lambda _, config=config: config, x, w, bias, y)
        assert_product(y, x, w, bias)
        assert_only_nan_around(y)


@pytest.mark.parametrize(
    ("b", "n", "k", "prefetches"),
    [("mxfp4", 4096, 4096, (960, 240, 0)), ("fp8_block", 32768, 512, (512, 128, 0))],
)
def test_entries_with_a_longer_prefetch_are_still_offered(b, n, k, prefetches):
    chosen = sm.select_kernel("matmul", target=H100, a="bf16", b=b, m=1, n=n, k=k)
    for prefetch_k in prefetches:
        stored = stored_form(chosen.config) | {"prefetch_k": prefetch_k}
        assert offered_config(decode.SPEC, chosen.problem, stored)


def test_an_entry_from_before_teams_means_one_team():
    problem = plan(8, 4096, 8192, kernel="cuda_tiled").problem
    stored = {"tile": {"tokens": 32, "rows": 128}, "splits": 4, "sharers": 1, "resident": 1}
    stored["streamed"] = False
    (config,) = offered_config(tiled.SPEC, problem, stored)
    assert (config.splits, config.teams) == (4, 1)
    assert offered_config(tiled.SPEC, problem, stored | {"splits": 8}) == []
