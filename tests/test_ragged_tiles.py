"""The tuned grouped kernels' configurations: what may be chosen, and that each is right."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import scalemul as sm
from configured import CARDS, poisoned_output
from expert_oracle import assert_grouped, assert_moe, make_moe, make_offsets, make_stack
from expert_routes import PAIRS, TILED, TILED8, nan_in_new_memory, over
from microscaling import STORED, in_layout
from oracle import assert_same_bits, make_tensor
from replay import captured
from routes import assert_only_nan_around
from scalemul._kernels.cuda import ragged_choice, ragged_decode, ragged_tiled
from scalemul._kernels.cuda.tile_memory import RESERVED_SHARED_BYTES
from scalemul._ops.grouped_problem import grouped_problem_of
from scalemul._selection.plan import Plan, consider
from scalemul._targets import as_target


@given(
    name=st.sampled_from(list(PAIRS)),
    quantizes=st.booleans(),
    is_prepared=st.booleans(),
    m=st.integers(1, 20_000),
    card=st.sampled_from(CARDS),
)
def test_every_tile_fits_the_card(name, quantizes, is_prepared, m, card):
    quantizes &= "8_" in name
    spec = ragged_tiled.SPEC8 if quantizes else ragged_tiled.SPEC
    call = {"a": PAIRS[name] if quantizes else "bf16", "b": name, "kernel": spec.name}
    sizes = {"m": m, "n": 2048, "k": 2048, "experts": 32, "top_k": 4}
    layout = "prepared" if is_prepared else "forward"
    config = sm.select_kernel("moe", target=card, layout=layout, **call, **sizes).config
    for product in (config.first, config.second):
        assert product.config in spec.candidates(product.problem)
        for tile in spec.candidates(product.problem):
            stages = ragged_tiled.tiling_for(product.problem, tile).stages
            needed = tile.memory(product.problem).total(stages, True) + RESERVED_SHARED_BYTES
            assert needed * tile.blocks_per_sm <= 228 * 1024
            assert stages * tile.stage_k >= 256  # two scale blocks, or reading ahead would hang


@pytest.mark.parametrize(
    ("op", "sizes", "kernel"),
    [
        ("moe", {"m": 2, "experts": 128, "top_k": 8}, "cuda_unsorted"),
        ("moe", {"m": 3, "experts": 128, "top_k": 8}, "cuda_tiled"),
        ("moe", {"m": 2, "experts": 8, "top_k": 2}, "cuda_tiled"),
        ("grouped_linear", {"m": 2, "experts": 8}, "cuda_decode"),
        ("grouped_linear", {"m": 8, "experts": 8}, "cuda_tiled"),
    ],
)
def test_what_hopper_chooses_for_few_tokens(op, sizes, kernel):
    call = {"a": "bf16", "b": "fp8_block", "n": 4096, "k": 4096}
    assert sm.select_kernel(op, target="sm_90", **call, **sizes).kernel == kernel


# One group for each width that a tile may multiply, then groups of several tiles.
COUNTS = [1, 17, 0, 33, 49, 65, 81, 97, 129, 161, 193, 225, 256, 257, 0, 700, 3]
WIDENING = ragged_choice.SHORT, ragged_choice.MIDDLING, ragged_choice.LONG, ragged_choice.PAIRED
PROMOTING = ragged_choice.SHORT8, ragged_choice.LONG8, ragged_choice.PAIRED8


def check_product(spec, configure, name, act, layout, counts):
    """On six SMs, so that each block goes through many tiles."""
    x, w = (
        make_tensor((sum(counts) + 5, 416), "cuda"),
        make_stack(len(counts), 592, 416, name, "cuda"),
    )
    x, offsets = x if act is None else sm.quantize(x, act), make_offsets(counts, "cuda")
    bias, y = make_tensor((len(counts), 592), "cuda", seed=3), poisoned_output(x.shape[0], 592)
    held = w if layout == STORED else in_layout(w, layout)
    target = dataclasses.replace(as_target(y.device), processors=6)
    if "wgmma" not in target.features and spec is not ragged_decode.SPEC:
        pytest.skip("needs Hopper")
    problem = grouped_problem_of(x, held, offsets, bias, y, y.dtype, target)
    assert isinstance(plan := consider(spec, problem), Plan)
    assert not plan.restored
    spec.build(problem, configure(problem), y.device)(x, held, offsets, bias, y)
    assert_grouped(y, x, w, offsets, bias)
    assert_only_nan_around(y)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", WIDENING, ids=str)
@pytest.mark.parametrize(
    ("name", "layout"),
    [("fp8_block", "prepared"), ("int8_group", STORED), ("fp8_row", STORED), ("mxfp4", "prepared")],
)
def test_every_widening_tile_at_every_width(tile, name, layout):
    check_product(ragged_tiled.SPEC, lambda problem: tile, name, None, layout, COUNTS)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", PROMOTING, ids=repr)
@pytest.mark.parametrize("name", ["fp8_block", "fp8_group", "fp8_tensor", "int8_row"])
def test_every_promoting_tile_at_every_width(tile, name):
    check_product(ragged_tiled.SPEC8, lambda problem: tile, name, PAIRS[name], STORED, COUNTS)


@pytest.mark.gpu
@pytest.mark.parametrize("nth", range(3))
@pytest.mark.parametrize("counts", [[1, 0, 9, 2], [8, 0, 17, 0]], ids=["8 tokens", "16 tokens"])
@pytest.mark.parametrize("name", ["fp8_block", "mxfp4"])
def test_every_decode_shape(nth, counts, name):
    spec, counts = ragged_decode.SPEC, [*counts, 0]
    check_product(
        spec, lambda problem: [*spec.candidates(problem)][nth], name, None, STORED, counts
    )


@over([TILED, TILED.but("mxfp4", layout="prepared"), TILED8])
@pytest.mark.parametrize("tokens", [20, 150, 600])
def test_a_layer_in_each_gathering_tile(route, tokens):
    route.check_moe(route.layer(tokens, experts=9, top_k=3, routing="skewed", biased=True))


@over([TILED, TILED8, TILED8.but("fp8_row", "fp8_row")])
@pytest.mark.parametrize("tokens", [24, 400])
def test_the_second_product_never_reads_what_the_first_has_yet_to_write(route, tokens):
    """The first takes several waves. Calls take turns in one graph, so a stale row is wrong."""
    sizes = {"experts": 48, "top_k": 4, "hidden": 1024, "inner": 1024}
    call = route.layer(tokens, routing="skewed", **sizes)
    calls = [call.but(x=call.x.roll(i, 1), ids=(call.ids + 11 * i) % 48) for i in range(4)]
    with nan_in_new_memory():
        expected = [route.moe(each) for each in calls]
    assert_moe(expected[-1], calls[-1])
    replay = captured("cuda", lambda: torch.stack([route.moe(each) for each in calls]))
    for _ in range(20):
        assert_same_bits(replay(), torch.stack(expected))


def unsorted_layer(name, tokens=2, **options):
    return make_moe(name, tokens, "cuda", **{"experts": 24, "top_k": 3} | options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("fp8_block", "fp8_tensor", "int8_group", "mxfp8", "nvfp4")),
        ("mxfp4", {"activation": "clamped_swiglu", "biased": True, "hidden": 320, "inner": 192}),
        ("fp8_block", {"act": "fp8_group", "one_hot": True}),
        ("int8_row", {"act": "int8_row", "one_hot": True}),
        ("fp8_block", {"routing": "twice", "dtype": torch.float16, "hidden": 352, "inner": 96}),
        ("fp8_block", {"tokens": 1, "top_k": 16}),
        ("fp8_block", {"tokens": 6, "top_k": 1}),
        ("mxfp4", {"tokens": 1, "experts": 8, "top_k": 8, "hidden": 256, "inner": 2048}),
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", [STORED, "prepared"])
def test_the_unsorted_layer(name, options, layout):
    call = unsorted_layer(name, **options)
    route = dataclasses.replace(TILED, kernel="cuda_unsorted", layout=layout)
    route.check_moe(call)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_unsorted_layer_replays_with_any_ids(dtype):
    call = unsorted_layer("fp8_block", local_experts=(8, 32))
    ids, weights = call.ids.to(dtype).T.contiguous().T, call.weights.bfloat16()
    call, limits = call.but(ids=ids, weights=weights), torch.iinfo(dtype)
    replay = captured("cuda", lambda: call.run(kernel="cuda_unsorted"))
    for chosen in ([8, 31, 9, 9, 9, 20], [7, 32, 12, limits.min, limits.max, 8], [-1] * 6):
        ids.copy_(torch.tensor(chosen).view(2, 3))
        assert_moe(replay(), call)
