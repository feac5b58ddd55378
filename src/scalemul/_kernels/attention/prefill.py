"""Plans and launches prefill.cu, the wgmma kernel for many queries a sequence."""

import ctypes
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.attention import tuned
from scalemul._kernels.attention.heads import Heads
from scalemul._kernels.attention.problem import PACKED, PAGED, AttentionProblem
from scalemul._kernels.cuda import product
from scalemul._kernels.cuda.compiler import Source
from scalemul._kernels.cuda.tile_launch import wgmma_function
from scalemul._selection.spec import TUNED, KernelSpec, Launch
from scalemul._targets.instruction import Instruction, infer_instruction

FEWEST_KEYS_TO_SPLIT = 1024
SLAB = 64  # dims in a row of TMA's widest swizzle
MOST_STRIDE_BYTES = 2**40 - 16  # TMA's
SMALLEST_SCALE = 1e-20  # the kernel finds each row's peak before it scales, and hides keys by -Inf


@dataclass(frozen=True)
class PrefillTile:
    groups: int  # warpgroups, of 64 queries each
    keys: int
    stages: int

    @property
    def rows(self) -> int:
        return 64 * self.groups

    def __str__(self) -> str:
        return f"{self.rows} queries by {self.keys} keys, {self.stages} stages"


_TILES = {64: PrefillTile(2, 128, 4), 128: PrefillTile(2, 128, 2), 256: PrefillTile(2, 64, 2)}


def _configure(problem: AttentionProblem) -> PrefillTile:
    if problem.has_scales and problem.k == 256:
        return PrefillTile(2, 32, 3)  # which leaves room for the codes
    return _TILES[problem.k]


def shared_bytes(problem: AttentionProblem, tile: PrefillTile) -> int:
    """The Memory of prefill_memory.cuh."""
    buffers = (tile.rows + 2 * tile.stages * tile.keys) * problem.k * 2
    codes_and_scales = problem.has_scales * tile.keys * (2 * problem.k + 8 * (tile.stages + 2))
    return buffers + codes_and_scales + tile.rows * SLAB * 2 + 48 + 16 * (1 + 2 * tile.stages)


def _fold(problem: AttentionProblem) -> int:
    """The heads of each token that a tile takes."""
    return problem.group if problem.page_size else 1


def _rejects(problem: AttentionProblem) -> str | None:
    if (needed := shared_bytes(problem, _configure(problem))) > problem.target.shared_memory:
        return (
            f"needs {needed >> 10} KiB of shared memory, not {problem.target.shared_memory >> 10}"
        )
    if problem.is_decode:
        return "needs cu_seqlens_q"
    if problem.logit_cap is None and problem.scale < SMALLEST_SCALE:
        return f"softmax_scale is {problem.scale}, and it needs {SMALLEST_SCALE} or more"
    return (None if problem.page_size else _why_no_maps(problem)) or tuned.rejects(problem)


def _why_no_maps(problem: AttentionProblem) -> str | None:
    if problem.n == 0:
        return "k is empty"
    for name in problem.OPERANDS:
        strides = _map_strides(getattr(problem, name), *_extents(problem, name))
        if not all(0 < 2 * stride <= MOST_STRIDE_BYTES for stride in strides):
            return f"{name} has the strides {strides}, and TMA takes none of 0 or of 2^40 bytes"
    return None


def _yields_to(problem: AttentionProblem) -> str | None:
    """That one splits long keys, which pays while our tiles would leave most of the card idle.

    Its time for a tile grows as 64 plus the rows. On an H100 the two are level at about 64 tiles
    of 16 rows, 40 of 64, and 26 of 128.
    """
    if not problem.page_size or problem.most_keys < FEWEST_KEYS_TO_SPLIT:
        return None
    rows, most = problem.m * problem.group, _configure(problem).rows
    tiles = max(problem.sequences, ceil_div(rows, most))
    work = problem.kv_heads * (64 * tiles + rows)
    return "triton" if work < 38 * problem.target.processors else None


def _extents(problem: AttentionProblem, operand: str) -> tuple[int, int]:
    return (problem.m, problem.heads) if operand == "q" else (problem.n, problem.kv_heads)


def _map_strides(layout: Heads, tokens: int, heads: int) -> tuple[int, int]:
    return layout.strides[0] if tokens > 1 else SLAB, layout.stack_stride if heads > 1 else SLAB


def _instruction(problem: AttentionProblem, tile: PrefillTile) -> Instruction:
    half, shape = problem.signature["q"], (tile.rows, tile.keys, problem.k)
    found = infer_instruction(problem.target, half, half, tile=shape, warps=4 * tile.groups)
    assert found is not None
    return found


def source_for(problem: AttentionProblem, tile: PrefillTile) -> Source:
    constants = {
        "GROUPS": tile.groups,
        "ROWS": tile.rows,
        "KEYS": tile.keys,
        "STAGES": tile.stages,
        "FOLD": _fold(problem),
        "PAGE_SIZE": problem.page_size,
        "IS_FP8": problem.has_scales,
        "HAS_CAP": problem.logit_cap is not None,
    }
    scores = _instruction(problem, tile)
    sums = replace(scores, shape=(64, problem.k, 16))
    products = wgmma_function(scores, False), wgmma_function(sums, True, b_is_transposed=True)
    return tuned.source_for("prefill", problem, constants, *products)


def _ragged_map(problem: AttentionProblem, operand: str, rows: int) -> tuple[Any, int]:
    """prefill_loader.cuh's RaggedMap, and how many bytes before the tensor it starts."""
    tokens, heads = _extents(problem, operand)
    token, head = _map_strides(getattr(problem, operand), tokens, heads)
    shape = tokens + 1, heads, problem.k // SLAB, tokens, SLAB
    box = 1, 1, problem.k // SLAB, rows, SLAB
    return product.load_driver().TensorMap(
        shape, (token, head, SLAB, token), 2, box, fetched_bytes=256
    ), 2 * tokens * token


def _build(problem: AttentionProblem, tile: PrefillTile, device: torch.device) -> Launch:
    driver, addresses = product.load_driver(), tuned.Addresses()
    boxes = zip(problem.OPERANDS, (tile.rows, tile.keys, tile.keys), strict=True)
    with driver.on_device(device.index):
        maps = [] if problem.page_size else [_ragged_map(problem, *each) for each in boxes]
    blank = ctypes.create_string_buffer(driver.TENSOR_MAP_BYTES)
    map_bytes = [each.bytes for each, _ in maps] or [blank] * 3

    def fill(*arguments: Any) -> None:
        addresses.fill(*arguments)
        for (tensor_map, lead), t in zip(maps, arguments, strict=False):
            tensor_map.point_at(t.data_ptr() - lead)

    fold = _fold(problem)
    most_tiles = (problem.m * fold // tile.rows + problem.sequences + 1) * (problem.heads // fold)
    blocks = min(most_tiles, problem.target.processors)
    attend = driver.Launcher(
        source_for(problem, tile),
        device.index,
        [addresses.bytes, tuned.sizes_of(problem), *map_bytes],
        fill,
        grid=(blocks, 1),
        threads=(tile.groups + 1) * 128,
        shared_bytes=shared_bytes(problem, tile),
    )

    def launch(q: Tensor, *rest: Any) -> None:
        attend(q, *rest, q.new_zeros(1, dtype=torch.int32) if most_tiles > blocks else None)

    return launch


SPECS = tuple(
    KernelSpec(
        name="cuda_tiled",
        op=op,
        signatures=tuned.signatures(op),
        traits=tuned.TRAITS | {"features": ("wgmma", "tma")},
        rejects=_rejects,
        configure=_configure,
        instruction=_instruction,
        build=_build,
        priority=TUNED,
        _yields_to=_yields_to,
    )
    for op in (PACKED, PAGED)
)
