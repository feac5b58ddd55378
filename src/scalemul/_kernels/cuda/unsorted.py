"""The expert layer for a token or two, in two launches: unsorted_gate.cu and unsorted_down.cu."""

import ctypes
import struct
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._kernels.cuda import decode, decode_choice, product, ragged_decode, ragged_product
from scalemul._kernels.cuda.compiler import Source
from scalemul._kernels.cuda.decode_choice import DecodeConfig, pipeline_of
from scalemul._kernels.experts import layer
from scalemul._selection.expert_problems import MOE, GroupedProblem, MoeProblem
from scalemul._selection.spec import TUNED, KernelSpec, Launch
from scalemul._selection.traits import unmet_trait

MAX_TOP_K = 16  # each choice takes at least a warp
MAX_SLOTS = 16
# Each slot reads its expert for itself. With this many experts to a slot, few are read twice.
EXPERTS_PER_SLOT = 4

_SLOTS = struct.Struct("3Q7q")
_ID_TYPES = {torch.int32: "int", torch.int64: "i64"}


@dataclass(frozen=True)
class UnsortedConfig:
    gate_up: DecodeConfig
    down: DecodeConfig

    def __str__(self) -> str:
        return f"no sort; gate and up in {self.gate_up}; down and the sum in {self.down}"


def _rejects(problem: MoeProblem) -> str | None:
    most = max(1, min(problem.groups // EXPERTS_PER_SLOT, MAX_SLOTS) // problem.top_k)
    if problem.m > most:
        return f"M is {problem.m}, and with these experts it takes at most {most}"
    if problem.top_k > MAX_TOP_K:
        return f"top_k is {problem.top_k}, and it takes at most {MAX_TOP_K}"
    if problem.act is not None and layer.rows_share_a_scale(problem.act):
        return f"rows of {problem.act} share scales, so they must be sorted"
    if problem.inner_dtype.itemsize != 2:
        return f"its products give {problem.inner_dtype}, and it takes only 16-bit ones"
    for each in _products(problem):
        if each.signature not in decode.SPEC.signatures:
            return f"does not take {each.signature}"
        if reason := unmet_trait(ragged_decode.SPEC.traits, each) or ragged_product.rejects(each):
            return reason
    return None


def _products(problem: MoeProblem) -> tuple[GroupedProblem, GroupedProblem]:
    return layer.first_product(problem), layer.second_product(problem)


def choose(problem: MoeProblem) -> UnsortedConfig:
    first, second = _products(problem)
    slice_k, sms = 64 * product.codes_per_byte(problem), problem.target.processors
    # Where 24 warps to an SM take it all in one wave, that is worth the registers that it costs.
    blocks_per_sm = ceil_div(first.n // 32 * problem.slots, sms)
    warps = 8 if blocks_per_sm <= 3 else 4
    resident = (24 if blocks_per_sm <= 6 and "wgmma" in problem.target.features else 16) // warps
    parts = max(1, (16 if second.n // 16 * problem.m <= 2 * sms else 8) // problem.top_k)
    prefetch_k = product.PREFETCH_BYTES // (problem.slots * second.n)
    down = DecodeConfig(
        8, 16, parts * problem.top_k, slice_k, 32 // (parts * problem.top_k), prefetch_k
    )
    return UnsortedConfig(
        decode_choice.fitted(first, DecodeConfig(8, 32, warps, slice_k, resident, 0)),
        decode_choice.fitted(second, down),
    )


def sources_for(problem: MoeProblem, config: UnsortedConfig) -> list[Source]:
    lines = (
        f"using Id = {_ID_TYPES[problem.ids_dtype]};",
        f"using RoutingWeight = {product.C_TYPES[problem.weights_dtype]};",
        f"using Result = {product.C_TYPES[problem.out_dtype]};",
    )
    own = {"IS_GATHERED": False, "TOP_K": problem.top_k}
    names, shapes = ("unsorted_gate", "unsorted_down"), (config.gate_up, config.down)
    return [
        decode.source_for(each, shape, name, ragged_product.constants(each) | own, *lines)
        for each, shape, name in zip(_products(problem), shapes, names, strict=True)
    ]


def _launcher(
    problem: MoeProblem,
    own: GroupedProblem,
    shape: DecodeConfig,
    source: Source,
    device: torch.device,
) -> Launch:
    operands = ragged_product.StackArgument(own, shape.prefetch_k)
    slots = ctypes.create_string_buffer(_SLOTS.size)

    def fill(x: Any, w: Any, bias: Tensor | None, h: Tensor, routing: tuple[int, ...]) -> None:
        operands.fill(x, w, None, bias, h)
        _SLOTS.pack_into(slots, 0, *routing)

    return product.load_driver().Launcher(
        source,
        device.index,
        [operands.bytes, slots],
        fill,
        grid=(ceil_div(own.n, shape.rows), problem.slots if own.activation else problem.m),
        threads=shape.warps * 32,
        shared_bytes=pipeline_of(own, shape).token_bytes,
        early_start="early_start" in problem.target.features,
    )


def _build(problem: MoeProblem, config: UnsortedConfig, device: torch.device) -> Launch:
    shapes, sources = (config.gate_up, config.down), sources_for(problem, config)
    activate, down = (
        _launcher(problem, *each, device)
        for each in zip(_products(problem), shapes, sources, strict=True)
    )
    quantize = layer.quantizer_of_h(problem, device)
    h_shape, dtype, first_expert = (
        (problem.slots, problem.n),
        problem.inner_dtype,
        problem.first_expert,
    )

    def launch(
        x: Any,
        w_gate_up: Any,
        w_down: Any,
        weights: Tensor,
        ids: Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        out: Tensor,
    ) -> None:
        addresses = ids.data_ptr(), weights.data_ptr(), out.data_ptr()
        routing = *addresses, *ids.stride(), *weights.stride(), *out.stride(), first_expert
        h = out.new_empty(*h_shape, dtype=dtype)
        activate(x, w_gate_up, gate_up_bias, h, routing)
        down(quantize(h) if quantize else h, w_down, down_bias, out, routing)

    return launch


SPEC = KernelSpec(
    name="cuda_unsorted",
    op=MOE,
    signatures=decode.SPEC.signatures,
    traits={"backends": "cuda", "features": "mma"},
    rejects=_rejects,
    configure=choose,
    instruction=lambda problem, config: decode.SPEC.instruction(problem, config.gate_up),
    build=_build,
    priority=TUNED + 2,
    _reads_packing=lambda problem, role: layer.reads_packing(decode.SPEC, problem, role),
)
