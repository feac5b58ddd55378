"""The CUDA kernels compile, with no GPU, for each target that they claim, and as planned."""

import itertools
import re

import pytest
import torch

import scalemul as sm
from assembly import assert_runs_only
from oracle import FP8_DTYPES, block_format
from scalemul._kernels.cuda import decode, tiled
from scalemul._kernels.cuda.compiler import compile_source
from scalemul._kernels.cuda.tile_choice import TiledConfig
from scalemul._kernels.cuda.tiles import EVERY_TILE, Tile
from scalemul._targets.table import GPUS

PAIRS = list(itertools.product(["bf16", "fp16"], FP8_DTYPES))


def targets_of(kernel):
    call = {"a": "bf16", "b": "fp8_block", "kernel": kernel}
    return [name for name in GPUS if sm.supports("matmul", target=name, **call)]


def plan_on(target, a, element, m, n=4096, out_dtype=None):
    call = {"a": a, "b": block_format(128, 128, element), "m": m, "n": n, "k": 4096}
    return sm.select_kernel("matmul", target=target, out_dtype=out_dtype, **call)


def assert_compiles_well(kernel, problem, config, dynamic_shared=0, most_spilled=0):
    source = kernel.source_for(problem, config)
    cubin, ptx, report = compile_source(source)
    assert cubin.startswith(b"\x7fELF")
    assert f"'{source.entry_point}' for '{problem.target}" in report
    (spilled,) = re.findall(r"(\d+) bytes spill stores", report)
    assert int(spilled) <= most_spilled, report
    # ptxas says so when it has to serialize wgmma or ignores setmaxnreg or the launch bounds.
    assert not re.search("warning|Performance Loss", report), report
    static_shared = sum(map(int, re.findall(r"(\d+) bytes smem", report)))
    assert 0 < static_shared + dynamic_shared <= problem.target.shared_memory
    assert_runs_only(kernel.SPEC.instruction(problem, config), ptx.decode())
    assert (b"griddepcontrol.wait" in ptx) == ("early_start" in problem.target.features)


def test_the_targets_that_they_claim():
    assert targets_of("cuda_decode") == [name for name in GPUS if name.startswith("sm_")]
    assert targets_of("cuda_tiled") == ["sm_90"]


@pytest.mark.parametrize("target", targets_of("cuda_decode"))
@pytest.mark.parametrize("m", [1, 16])
def test_decode_kernel(m, target):
    """Every shape, and among them every pair of types."""
    problem = plan_on(target, "bf16", "e4m3", m).problem
    shapes = dict.fromkeys(c for c in decode.SPEC.candidates(problem) if c.prefetch_k == 0)
    for (a, element), config in zip(PAIRS, itertools.cycle(shapes)):
        out_dtype = torch.float32 if element == "e5m2" else None
        assert_compiles_well(
            decode, plan_on(target, a, element, m, 4096, out_dtype).problem, config
        )


@pytest.mark.parametrize("n", [1, 4096, 8192, 28672])
@pytest.mark.parametrize("m", [1, 16])
def test_the_shapes_that_decode_chooses_are_among_those_compiled(m, n):
    plan = plan_on("sm_90", "bf16", "e4m3", m, n)
    assert plan.config in set(decode.SPEC.candidates(plan.problem))


@pytest.mark.parametrize(
    ("tile", "a", "element", "out_dtype"),
    [
        *((tile, "bf16", "e4m3", out) for tile in EVERY_TILE for out in (None, torch.float32)),
        *((tile, "fp16", "e5m2fnuz", None) for tile in EVERY_TILE),  # it needs the most registers
        *((Tile(64, 64), a, element, None) for a, element in PAIRS[1:-1]),
    ],
    ids=str,
)
def test_tiled_kernel(tile, a, element, out_dtype):
    problem = plan_on("sm_90", a, element, 256, 4096, out_dtype).problem
    config = TiledConfig(tile, 1, 1, 1, streamed=out_dtype is None)
    shared = tile.shared_bytes(tiled.tiling_for(problem, config).stages, config.streamed)
    # This one keeps three of the epilogue's values in memory, outside the main loop.
    is_tight = (tile, a, element) == (Tile(64, 128), "fp16", "e5m2fnuz")
    assert_compiles_well(tiled, problem, config, shared, most_spilled=12 * is_tight)
