"""Plans and launches paged_decode.cu and paged_join.cu, for one query a sequence."""

from dataclasses import dataclass
from typing import Any

import torch

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.attention import tuned
from scalemul._kernels.attention.problem import PAGED, AttentionProblem
from scalemul._kernels.cuda import product
from scalemul._kernels.cuda.compiler import Source
from scalemul._selection.spec import TUNED, KernelSpec, Launch
from scalemul._targets.instruction import Instruction, infer_instruction

STEP_KEYS, START_COST, FEWEST_STEPS = 16, 2, 2  # as in paged_schedule.cuh
NARROWEST_TEAM, JOIN_THREADS, PARTS_IN_FLIGHT = 8, 256, 6  # as in paged_join.cu
WARPS = 8
RING_BYTES = 130 << 10  # of all the warps together


@dataclass(frozen=True)
class DecodeRings:
    """One block on each SM, in which each warp has a ring of `stages` steps of 16 keys."""

    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.warps} warps, {self.stages} stages of {STEP_KEYS} keys"


def _stage_bytes(problem: AttentionProblem) -> int:
    row = problem.k * problem.signature["kv"].dtype.itemsize + 4 * problem.has_scales
    return 2 * STEP_KEYS * row


def shared_bytes(problem: AttentionProblem, rings: DecodeRings) -> int:
    return rings.warps * rings.stages * _stage_bytes(problem)


def _head_tiles(problem: AttentionProblem) -> int:
    """Of 8 query heads, for a warp. Two of size 256 would not fit its registers."""
    return 2 if problem.group > 8 and problem.k < 256 else 1


def _team(problem: AttentionProblem) -> int:
    """The warps of a worker, which between them have every head."""
    return problem.kv_heads * ceil_div(problem.group, 8 * _head_tiles(problem))


def _most_steps(problem: AttentionProblem) -> int:
    return problem.sequences * (ceil_div(problem.most_keys, STEP_KEYS) + 1 + START_COST)


def _configure(problem: AttentionProblem) -> DecodeRings:
    fitting = min(RING_BYTES, problem.target.shared_memory) // _stage_bytes(problem)
    warps = min(WARPS, fitting // 2)
    return DecodeRings(warps, fitting // warps)


def _rejects(problem: AttentionProblem) -> str | None:
    if not problem.is_decode:
        return "takes one query a sequence, with no cu_seqlens_q"
    if _most_steps(problem) > 2**30:
        return f"the page table must have room for at most {2**30 * STEP_KEYS} keys"
    return tuned.rejects(problem)


def _instruction(problem: AttentionProblem, rings: DecodeRings) -> Instruction | None:
    half = "fp16" if problem.has_scales else problem.signature["q"].element
    return infer_instruction(problem.target, half, half, tile=(STEP_KEYS, 8, problem.k), warps=1)


def source_for(problem: AttentionProblem, rings: DecodeRings) -> Source:
    constants = {
        "IS_FP8": problem.has_scales,
        "HEAD_TILES": _head_tiles(problem),
        "WARPS": rings.warps,
        "STAGES": rings.stages,
    }
    return tuned.source_for("paged_decode", problem, constants)


def join_source_for(problem: AttentionProblem) -> Source:
    return tuned.source_for("paged_join", problem, {})


def _join_shape(problem: AttentionProblem, workers: int) -> tuple[tuple[int, int], int]:
    """A grid and threads that fetch a sequence's parts at once, if all are of one length."""
    teams = max(ceil_div(workers // problem.sequences + 1, PARTS_IN_FLIGHT), 4)
    threads = (1 << (teams - 1).bit_length()) * problem.k // 4
    slices = min(ceil_div(threads, JOIN_THREADS), problem.k // 4 // NARROWEST_TEAM)
    return (min(problem.sequences, workers) * problem.heads, slices), min(threads, JOIN_THREADS)


def _build(problem: AttentionProblem, rings: DecodeRings, device: torch.device) -> Launch:
    team = _team(problem)
    workers = max(1, problem.target.processors * rings.warps // team)
    workers = min(workers, ceil_div(_most_steps(problem), FEWEST_STEPS))
    sizes = tuned.sizes_of(problem, workers)

    def launcher(source: Source, grid: tuple[int, int], threads: int, shared: int = 0) -> Any:
        addresses = tuned.Addresses()
        return product.load_driver().Launcher(
            source,
            device.index,
            [addresses.bytes, sizes],
            addresses.fill,
            grid=grid,
            threads=threads,
            shared_bytes=shared,
            early_start="early_start" in problem.target.features,
        )

    blocks, shared = ceil_div(workers * team, rings.warps), shared_bytes(problem, rings)
    attend = launcher(source_for(problem, rings), (blocks, 1), rings.warps * 32, shared)
    join = launcher(join_source_for(problem), *_join_shape(problem, workers))
    floats = 4 * workers + 4 + 2 * workers * problem.heads * (problem.k + 1)  # the Parts

    def launch(*arguments: Any) -> None:
        scratch = arguments[0].new_empty(floats, dtype=torch.float32)
        attend(*arguments, scratch)
        join(*arguments, scratch)

    return launch


SPEC = KernelSpec(
    name="cuda_decode",
    op=PAGED,
    signatures=tuned.signatures(PAGED),
    traits=tuned.TRAITS | {"features": "mma"},
    rejects=_rejects,
    configure=_configure,
    instruction=_instruction,
    build=_build,
    priority=TUNED + 1,
)
