"""Each configuration of the tuned kernels, on weights with byte scales and on prepared ones."""

import dataclasses
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import scalemul as sm
from configured import CARDS, H100, multiply_with, poisoned_output
from microscaling import rebuilt, scale_bytes, with_zero_blocks
from oracle import GRANULARITIES, assert_product, make_microscaled, make_tensor, make_weight
from routes import amid_nan, assert_only_nan_around
from scalemul._formats.blocks import ceil_div
from scalemul._kernels.cuda import decode, decode_choice, tile_choice, tiled
from scalemul._kernels.cuda.tile_config import TiledConfig
from scalemul._kernels.cuda.tile_launch import tiling_for
from scalemul._kernels.cuda.tile_memory import RESERVED_SHARED_BYTES
from scalemul._kernels.cuda.tiles import EVERY_TILE
from scalemul._ops.matmul_problem import problem_of
from scalemul._qtensor.repacked import prepared
from scalemul._targets import as_target
from scalemul._targets.table import GPUS

NAMES = ["mxfp4", "nvfp4", "mxfp8"]
LAYOUTS = ["prepared", "forward"]
N, K = 336, 1632  # both end inside a tile


def plan(name, m, n, k, target=H100, **options):
    return sm.select_kernel("matmul", target=target, a="bf16", b=name, m=m, n=n, k=k, **options)


@settings(max_examples=150)
@given(
    name=st.sampled_from(NAMES),
    layout=st.sampled_from(LAYOUTS),
    m=st.integers(1, 300) | st.integers(1, 100_000),
    n=st.integers(1, 10_000).map(lambda sixteens: 16 * sixteens),
    k=st.integers(1, 1000).map(lambda spans: 32 * spans),
    card=st.sampled_from(CARDS),
)
def test_every_candidate_fits_the_card_and_the_kernel(name, layout, m, n, k, card):
    problem = plan(name, m, n, k, card, layout=layout, kernel="cuda_tiled").problem
    for config in {tile_choice.choose(problem), *tile_choice.candidates_to_time(problem)}:
        tile, tiling = config.tile, tiling_for(problem, config)
        memory = tile.memory(problem)
        needed = memory.total(tiling.stages, config.streamed) + RESERVED_SHARED_BYTES
        assert needed * config.resident <= 228 * 1024
        assert tiling.stages >= 2  # a stage is released only once the next has begun
        assert memory.operands % 1024 == 0  # where the swizzle of x starts
        inbox_tokens = ceil_div(tile.tokens // 8, config.splits) * config.splits * 8
        assert inbox_tokens * tile.rows * 4 <= tiling.stages * memory.operands


@pytest.mark.parametrize("target", [name for name in GPUS if name.startswith("sm_")])
def test_every_decode_shape_fits_in_shared_memory(target):
    for name, m, n in itertools.product([*NAMES, "fp8_block"], (8, 16), (512, 3072, 6144, 28672)):
        chosen = plan(name, m, n, 14336, target, kernel="cuda_decode")
        configs = set(decode.SPEC.candidates(chosen.problem))
        assert chosen.config in configs
        for config in configs:
            needed = m * decode_choice.pipeline_of(chosen.problem, config).token_bytes
            assert needed <= as_target(target).shared_memory


@pytest.mark.parametrize("name", NAMES)
def test_a_sweep_of_m_needs_at_most_ten_kernels(name):
    modules = {"cuda_decode": decode, "cuda_tiled": tiled}
    plans = (plan(name, m, 4096, 4096, layout="prepared") for m in range(1, 4097, 7))
    assert len({modules[p.kernel].source_for(p.problem, p.config) for p in plans}) <= 10


def awkward_weight(name, k=K):
    """With blocks of zeros, a row that is tiny throughout, and scales far from their row's."""
    w = make_microscaled(N, k, name, "cuda")
    scales = scale_bytes(w)
    if name != "nvfp4":
        scales[5] -= 60
        scales[17::50, -1] += 20
        scales[40::70, 0] -= 50
    is_zero = torch.zeros(scales.shape, dtype=torch.bool)
    is_zero[::9, 2:7] = is_zero[3, :4] = True
    return with_zero_blocks(rebuilt(w, scales=scales), is_zero, byte=0)


def assert_right_with(spec, config, x, w, layout, processors=None):
    bias, y = make_tensor((N,), "cuda", seed=2), poisoned_output(len(x), N)
    held = prepared(w) if layout == "prepared" else w
    multiply_with(spec, lambda _: config, x, held, bias, y, processors)
    assert_product(y, x, w, bias)
    assert_only_nan_around(y)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("tile", EVERY_TILE, ids=repr)
def test_every_tile_on_every_path(tile, name, layout):
    """Two processors, so that each block of a streamed product goes through many tiles."""
    w, paths = awkward_weight(name), [(1, 1, True), (1, 2, True), (1, 1, False), (3, 1, False)]
    for m, (splits, sharers, streamed) in itertools.product((3, 3 * tile.tokens + 9), paths):
        config = TiledConfig(tile, splits, sharers, tile.blocks_per_sm, streamed)
        x = amid_nan(make_tensor((m, K), "cuda"))
        assert_right_with(tiled.SPEC, config, x, w, layout, processors=2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tile", "kind"),
    list(zip(EVERY_TILE, itertools.cycle([("block", "e4m3"), ("row", "int8"), ("group", "e5m2")]))),
    ids=str,
)
def test_every_tile_with_a_prepared_8_bit_weight(tile, kind):
    w = make_weight(N, K - 16, "cuda", block=GRANULARITIES[kind[0]], element=kind[1])
    x = amid_nan(make_tensor((3 * tile.tokens + 9, K - 16), "cuda"))
    for splits, sharers in [(1, 2), (3, 1)]:
        config = TiledConfig(tile, splits, sharers, tile.blocks_per_sm, splits == 1)
        assert_right_with(tiled.SPEC, config, x, w, "prepared", processors=2)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("tokens", [(1, 7), (9, 16)], ids=str)
def test_every_decode_shape(tokens, name, layout):
    for m, k in zip(tokens * 2, (32, 8736, 8736, 96), strict=True):
        x, w = amid_nan(make_tensor((m, k), "cuda")), awkward_weight(name, k)
        problem = problem_of(x, w, None, None, x.dtype, as_target(x.device))
        shapes = {dataclasses.replace(c, prefetch_k=256) for c in decode.SPEC.candidates(problem)}
        assert len(shapes) >= 4
        for config in shapes:
            assert_right_with(decode.SPEC, config, x, w, layout)
