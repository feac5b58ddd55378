"""The tuned kernels' configurations: what may be chosen, and that each gives the right product."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import scalemul as sm
from oracle import assert_product, make_tensor, make_weight
from routes import amid_nan, assert_only_nan_around, with_parts
from scalemul._formats.blocks import ceil_div
from scalemul._kernels.cuda import decode, tile_choice, tiled
from scalemul._kernels.cuda.tile_choice import TiledConfig
from scalemul._kernels.cuda.tiles import EVERY_TILE, RESERVED_SHARED_BYTES
from scalemul._kernels.triton import matmul as portable
from scalemul._ops.matmul_problem import problem_of
from scalemul._selection.plan import Plan, consider
from scalemul._targets import as_target

H100 = as_target("sm_90")
# An H100 SXM, a PCIe one, an H20, and two slices of a partitioned card.
CARDS = [dataclasses.replace(H100, processors=count) for count in (132, 114, 78, 32, 14)]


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
    for config in {*tile_choice.candidates(problem), *tile_choice.candidates_to_time(problem)}:
        tile, tiling = config.tile, tiled.tiling_for(problem, config)
        needed = tile.shared_bytes(tiling.stages, config.streamed) + RESERVED_SHARED_BYTES
        assert needed * config.resident <= 228 * 1024
        assert tiling.stages * tile.stage_k >= 256  # two scale blocks, or reading ahead would hang
        assert tiling.split_blocks >= 1
        assert config.cluster <= 8
        assert not config.streamed or (config.splits == 1 and out_dtype == torch.bfloat16)
        inbox_tokens = ceil_div(tile.tokens // 8, config.splits) * config.splits * 8
        ring = tiling.stages * (2 * tile.tokens + tile.rows) * tile.stage_k
        assert inbox_tokens * tile.rows * 4 <= ring


@pytest.mark.parametrize(
    ("n", "k"), [(4096, 4096), (28672, 4096), (4096, 14336), (7168, 2048), (192, 576)]
)
def test_a_sweep_of_m_needs_at_most_ten_kernels(n, k):
    modules = {"cuda_decode": decode, "cuda_tiled": tiled}
    plans = (plan(m, n, k) for m in range(1, 4097))
    assert len({modules[p.kernel].source_for(p.problem, p.config) for p in plans}) <= 10


@pytest.mark.parametrize("card", CARDS[:3], ids=lambda card: card.processors)
@pytest.mark.parametrize("m", [32, 64, 256, 4096])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (2048, 7168), (28672, 4096)])
def test_the_choice_keeps_most_of_the_card_busy(m, n, k, card):
    chosen = plan(m, n, k, card)
    token_tiles, row_groups = chosen.config.tile_counts(chosen.problem)
    assert token_tiles * row_groups * chosen.config.cluster > card.processors / 2


def multiply_with(spec, configure, x, w, bias, y, processors=None):
    target = as_target(x.device)
    if not (
        support := sm.supports("matmul", target=target, a="bf16", b=w.format, kernel=spec.name)
    ):
        pytest.skip(support.reason)
    target = dataclasses.replace(target, processors=processors or target.processors)
    problem = problem_of(x, w, bias, y, y.dtype, target)
    assert isinstance(consider(spec, problem), Plan)
    spec.build(problem, configure(problem), x.device)(x, w, bias, y)


def ragged_weight(n, k, far_scales):
    """It starts and ends inside a scale block, along both axes."""
    w = make_weight(n + 48, k + 32, "cuda")
    if far_scales:  # these end a run of the scale chain, in some rows only
        scale = w.scale.clone()
        scale[::2, 2], scale[::3, 4:6] = 0, scale[::3, 4:6] * 2.0**-60
        w = with_parts(w, scale=scale)
    return w.narrow(0, 48, n).narrow(1, 32, k)


def poisoned_output(m, n):
    return amid_nan(torch.full((m, n), torch.nan, dtype=torch.bfloat16, device="cuda"))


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
