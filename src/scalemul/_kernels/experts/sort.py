"""Sorts a layer's slots by expert, in one launch and with no workspace."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.experts.layer import Routing, Sort
from scalemul._kernels.triton import compiler
from scalemul._kernels.triton.compiler import INT32, INT64
from scalemul._kernels.triton.passes import launcher, variant_of
from scalemul._selection.expert_problems import MoeProblem

RUN = 16  # the slots that a thread ranks: 4, 8 or 16
THREADS = (32, 128, 512, 1024)  # the fewest are taken whose runs hold every slot


def threads_for(problem: MoeProblem) -> int:
    enough = next((each for each in THREADS if each * RUN >= problem.slots), THREADS[-1])
    return max(enough, problem.target.lanes)


def variant_for(problem: MoeProblem, is_flat: bool) -> compiler.Variant:
    """Flat ids are contiguous and aligned, which allows wide loads."""
    threads = threads_for(problem)
    return variant_of(
        "experts.sort",
        problem.target,
        threads // problem.target.lanes,
        compiler.pointer(problem.ids_dtype, 16 if is_flat else 1),
        *((None, None) if is_flat else (INT64, INT64)),
        compiler.pointer(torch.int32),
        INT32,
        INT32,
        INT32,
        problem.top_k,
        threads,
        RUN,
    )


def build(problem: MoeProblem, device: torch.device) -> Sort:
    slots, experts = problem.slots, problem.groups
    tiles = ceil_div(slots, threads_for(problem) * RUN)
    tiles_per_part = ceil_div(tiles, max(1, problem.target.processors // experts))
    grid = experts, ceil_div(tiles, tiles_per_part), 1
    sizes = problem.m, problem.first_expert, tiles_per_part
    lengths = slots, slots, experts, 3
    length = sum(lengths)

    @functools.cache  # the problem does not say how the ids lie, and few are not flat
    def launch_for(is_flat: bool) -> Callable[..., None]:
        return launcher(variant_for(problem, is_flat), grid, device)

    launch_flat = launch_for(True)

    def sort(ids: Tensor) -> Routing:
        address, routing = ids.data_ptr(), ids.new_empty(length, dtype=torch.int32)
        if address % 16 == 0 and ids.is_contiguous():
            launch_flat(address, None, None, routing.data_ptr(), *sizes)
        else:
            launch_for(False)(address, *ids.stride(), routing.data_ptr(), *sizes)
        sources, positions, offsets, counters = routing.unsafe_split_with_sizes(lengths)
        return Routing(offsets, sources, positions, counters)

    return sort
