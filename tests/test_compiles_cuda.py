"""The CUDA kernels compile, with no GPU, for each target that they claim, and as planned."""

import itertools
from dataclasses import replace

import pytest
import torch

import scalemul as sm
from cuda_assembly import STRAYS_SPILL, assert_cuda_compiles
from oracle import FP8_DTYPES, block_format
from scalemul._kernels.cuda import decode, decode_choice, tiled, tiled8, tiles8
from scalemul._kernels.cuda.tile_config import TiledConfig
from scalemul._kernels.cuda.tile_launch import tiling_for
from scalemul._kernels.cuda.tiles import EVERY_TILE, Tile
from scalemul._targets.table import GPUS
from spreading import case, spread

PAIRS = list(itertools.product(["bf16", "fp16"], FP8_DTYPES))
INT8_WEIGHTS = [("fp16", "int8_row", False), ("bf16", "int8_block", True)]
OUTPUTS = itertools.cycle([torch.float32, None])


def targets_of(kernel, a="bf16"):
    call = {"a": a, "b": "fp8_block", "kernel": kernel}
    return [name for name in GPUS if sm.supports("matmul", target=name, **call)]


def plan_on(target, a, element, m, n=4096, out_dtype=None):
    call = {"a": a, "b": block_format(128, 128, element), "m": m, "n": n, "k": 4096}
    return sm.select_kernel("matmul", target=target, out_dtype=out_dtype, **call)


def problem_on(target, a, b, m, out_dtype=None, is_tiled=False):
    call = {"a": a, "b": b, "m": m, "n": 4096, "k": 4096, "out_dtype": out_dtype}
    problem = sm.select_kernel("matmul", target=target, **call).problem
    return replace(problem, b=replace(problem.b, is_tiled=is_tiled))


def shared_bytes(problem, config):
    if isinstance(config, decode_choice.DecodeConfig):
        return problem.m * decode_choice.pipeline_of(problem, config).token_bytes
    return tiling_for(problem, config).team_bytes * config.teams


def assert_compiles_well(kernel, problem, config, most_spilled=0):
    source, instruction = (
        kernel.source_for(problem, config),
        kernel.SPEC.instruction(problem, config),
    )
    assert_cuda_compiles(source, problem, instruction, shared_bytes(problem, config), most_spilled)


def test_the_targets_that_they_claim():
    assert targets_of("cuda_decode") == [name for name in GPUS if name.startswith("sm_")]
    assert targets_of("cuda_tiled") == ["sm_90"]
    assert targets_of("cuda_decode", "fp8_group") == targets_of("cuda_decode")
    assert targets_of("cuda_tiled8", "fp8_group") == ["sm_90"]


def in_turns(cases):
    """Every case on each card. The spread has all of sm_90's, and two of each other card's."""
    half = len(cases) // 2
    return [
        case(target, *each, is_taken=target == "sm_90" or nth % half == row % half)
        for row, target in enumerate(targets_of("cuda_decode"))
        for nth, each in enumerate(cases)
    ]


@pytest.mark.parametrize(
    ("target", "m", "nth"), in_turns([(m, nth) for m in (1, 16) for nth in range(len(PAIRS))])
)
def test_decode_kernel(target, m, nth):
    """Every shape, and among them every pair of types."""
    problem = plan_on(target, "bf16", "e4m3", m).problem
    shapes = [*dict.fromkeys(c for c in decode.SPEC.candidates(problem) if c.prefetch_k == 0)]
    (a, element), config = PAIRS[nth], shapes[nth % len(shapes)]
    out_dtype = torch.float32 if element == "e5m2" else None
    assert_compiles_well(decode, plan_on(target, a, element, m, 4096, out_dtype).problem, config)


@pytest.mark.parametrize("n", [1, 4096, 8192, 28672])
@pytest.mark.parametrize("m", [1, 16])
def test_the_shapes_that_decode_chooses_are_among_those_compiled(m, n):
    plan = plan_on("sm_90", "bf16", "e4m3", m, n)
    assert plan.config in set(decode.SPEC.candidates(plan.problem))


@pytest.mark.parametrize(
    ("tile", "a", "element", "out_dtype"),
    [
        *spread([(tile, "bf16", "e4m3", next(OUTPUTS)) for tile in EVERY_TILE], 3, 2),
        # This pair needs the most registers.
        *(case(t, "fp16", "e5m2fnuz", None, is_taken=n % 3 < 2) for n, t in enumerate(EVERY_TILE)),
        *spread([(Tile(64, 64), a, element, None) for a, element in PAIRS[1:-1]], 2, 1),
    ],
    ids=str,
)
def test_tiled_kernel(tile, a, element, out_dtype):
    problem = plan_on("sm_90", a, element, 256, 4096, out_dtype).problem
    config = TiledConfig(tile, 1, 1, 1, streamed=out_dtype is None)
    # This one keeps three of the epilogue's values in memory, outside the main loop.
    is_tight = (tile, a, element) == (Tile(64, 128), "fp16", "e5m2fnuz")
    assert_compiles_well(tiled, problem, config, most_spilled=12 * is_tight)


STEPS = [
    ("bf16", "int8_group", 16, False),
    ("fp16", "int8_block", 1, True),
    ("e5m2[1x128]", "fp8_block", 1, False),
    ("fp8_row", "fp8_row", 16, False),
    ("int8_row", "int8_tensor", 16, True),
    ("e4m3fnuz[1x128]", "int8_row", 1, False),
]


@pytest.mark.parametrize(("target", "a", "b", "m", "is_tiled"), in_turns(STEPS))
def test_decode_kernel_with_every_step(target, a, b, m, is_tiled):
    problem = problem_on(target, a, b, m, is_tiled=is_tiled)
    is_tight = (a, target) == ("fp16", "sm_90")  # it keeps three values in memory
    assert_compiles_well(decode, problem, decode.SPEC.configure(problem), 12 * is_tight)


@pytest.mark.parametrize(
    ("tile", "kind"),
    [
        *spread([(tile, ("bf16", "fp8_group", False)) for tile in EVERY_TILE[::2]], 3, 2),
        *spread(zip(EVERY_TILE[1::2], itertools.cycle(INT8_WEIGHTS)), 3, 2),
    ],
    ids=str,
)
def test_tiled_kernel_with_other_weights(tile, kind):
    problem = problem_on("sm_90", *kind[:2], 256, is_tiled=kind[2])
    config, is_tight = TiledConfig(tile, 1, 1, 1, streamed=True), tile == Tile(64, 128)
    assert_compiles_well(tiled, problem, config, 12 * is_tight)


BYTE_SCALED = [("bf16", "mxfp4"), ("fp16", "nvfp4"), ("fp16", "mxfp8"), ("bf16", "mxfp8_e5m2")]
BYTE_SCALED += [("bf16", "nvfp4"), ("fp16", "mxfp4")]


def planned(target, a, b, m, n=4096, layout="forward", kernel=None):
    call = {"a": a, "b": b, "m": m, "n": n, "k": 4096, "layout": layout, "kernel": kernel}
    return sm.select_kernel("matmul", target=target, **call)


@pytest.mark.parametrize(
    ("nth", "target", "turn"),
    [
        case(nth, target, turn, is_taken=target == "sm_90" or turn == nth % 3)
        for nth, target in enumerate(targets_of("cuda_decode"))
        for turn in range(3)
    ],
)
def test_decode_kernel_with_byte_scales(nth, target, turn):
    """Each card gets both types of scale and both widths of code."""
    a, b = BYTE_SCALED[nth % 2 * 3 + turn]
    m, n = [(1, 4096), (16, 28672), (1 + nth % 2 * 15, 4096)][turn]
    for layout in ["forward", "prepared"][: 1 + (target == "sm_90")]:
        plan = planned(target, a, b, m, n, layout, "cuda_decode")
        assert (plan.kernel, plan.restored) == ("cuda_decode", ())
        assert_compiles_well(decode, plan.problem, plan.config, STRAYS_SPILL)


@pytest.mark.parametrize(
    ("tile", "kind", "layout"),
    [
        *spread(zip(EVERY_TILE[::2], BYTE_SCALED, itertools.repeat("prepared")), 2, 1),
        *spread(zip(EVERY_TILE[::-3], BYTE_SCALED, itertools.repeat("forward")), 2),
        (EVERY_TILE[-1], ("bf16", "mxfp4"), "prepared"),
        (EVERY_TILE[-1], ("bf16", "fp8_block"), "prepared"),
    ],
    ids=str,
)
def test_tiled_kernel_with_byte_scales_and_prepared_weights(tile, kind, layout):
    problem = planned("sm_90", *kind, 256, layout=layout).problem
    assert_compiles_well(tiled, problem, TiledConfig(tile, 1, 1, 1, streamed=True), STRAYS_SPILL)


KINDS8 = [
    ("fp8_group", "fp8_block", torch.bfloat16, False),
    ("e5m2[1x128]", "fp8_group", torch.float32, False),
    ("fp8_row", "e5m2[row]", torch.float16, True),
    ("int8_group", "int8_block", torch.bfloat16, False),
    ("int8_row", "int8_tensor", torch.bfloat16, False),
]


@pytest.mark.parametrize(
    ("tile", "kind", "splits"),
    [
        # The splits below take the tiles that the spread leaves out here.
        *(case(t, KINDS8[0], 1, is_taken=not 1 <= n <= 5) for n, t in enumerate(tiles8.EVERY_TILE)),
        *((tiles8.EVERY_TILE[-1], kind, 1) for kind in KINDS8[1:]),  # it needs the most registers
        *((tile, kind, 2) for tile, kind in zip(tiles8.EVERY_TILE[1:], KINDS8, strict=False)),
    ],
    ids=str,
)
def test_tiled8_kernel(tile, kind, splits):
    problem = problem_on("sm_90", *kind[:2], 256, *kind[2:])
    config = TiledConfig(tile, splits, 1, 1, streamed=splits == 1 and kind[2].itemsize == 2)
    # This one keeps some addresses in memory, outside the multipliers' main loop.
    is_tight = (tile, kind) == (tiles8.Tile8(256, 128), KINDS8[1])
    assert_compiles_well(tiled8, problem, config, 64 * is_tight)
