"""Humming's two grouped products."""

import json
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from scalemul._formats.tensor_format import TensorFormat
from scalemul._qtensor import QTensor
from scalemul._tools.bench.experts.peer import (
    Operand,
    Placement,
    Product,
    ProductPeer,
    packed,
    placed,
    row_labels,
)
from scalemul._tools.bench.experts.settings import Layer
from scalemul._tools.bench.experts.workload import Stacks
from scalemul._tools.bench.products.peers import HUMMING_SCHEMAS, Humming
from scalemul._tools.bench.products.rival_operands import SCALE_ALIGNMENT

# Its masked form is left out: on Hopper that gets the tiles of the contiguous one.
INDEXED, CONTIGUOUS = "indexed", "contiguous"
GEMM_TYPES = {INDEXED: "indexed", CONTIGUOUS: "grouped_contiguous"}
# It finds no tile for N = 2880 without these. They pad only the scales.
PADDING = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}


class HummingProducts(ProductPeer):
    library = Humming()

    def __init__(self, act: TensorFormat | None = None) -> None:
        self.act, self.formats = act, ("fp8_block",) if act else Humming.formats
        self.name, self.label = ("humming_a8", "Humming A8") if act else ("humming", "Humming")

    def load(self, stacks: Stacks) -> Any:
        return [self._layer(stack) for stack in stacks if isinstance(stack, QTensor)]

    def _layer(self, w: QTensor) -> Any:
        from humming.layer import HummingLayer

        experts, n, k = w.shape
        schema = dict(HUMMING_SCHEMAS[w.format.name])  # which Humming adds to
        inputs = {"dtype": "float8e4m3", "group_size": 128} if self.act else None
        with w.device:  # or it would make a stack on the CPU first
            layer = HummingLayer(
                n, k, schema, inputs, num_experts=experts, torch_dtype=torch.bfloat16, **PADDING
            )
        layer.load_from_tensors(Humming.tensors(w))
        layer.transform()
        return layer

    def forms(self, layer: Layer, tokens: int) -> list[str]:
        return list(GEMM_TYPES)

    def place(self, form: str, ids: Tensor, experts: int) -> Placement:
        placement = packed(ids, experts)
        if form == INDEXED:  # it gathers its rows itself, and writes them by slot
            return placement._replace(positions=torch.arange(ids.numel(), device=ids.device))
        return placement

    def product(
        self, form: str, weight: Any, a: Operand, ids: Tensor, placement: Placement
    ) -> Product:
        from humming.tune import get_heuristics_config

        compute = {
            "gemm_type": GEMM_TYPES[form],
            "use_m_major_input_scale": form == CONTIGUOUS and a.scales is not None,  # for TMA
        }
        chosen = get_heuristics_config(weight.humming_config, shape_m=ids.numel(), **compute)
        if form == INDEXED:
            arguments = _indexed(a, ids, len(placement.counts), chosen["block_shape"][0])
        else:
            arguments = _contiguous(a, placement)
        arguments["compute_config"] = json.dumps(compute)
        tunings = {pdl: json.dumps(chosen | {"use_pdl": pdl}) for pdl in (False, True)}
        return lambda layer, out, pdl: layer(outputs=out, tuning_config=tunings[pdl], **arguments)


def _indexed(a: Operand, ids: Tensor, experts: int, tile_rows: int) -> dict[str, Any]:
    """Each tile lists the slots of one expert. A slot past the last is padding."""
    tiled, slots = packed(ids, experts, tile_rows), ids.numel()
    return {
        "inputs": a.values,
        "input_scale": a.scales,
        "top_k": slots // len(a.values),
        "sorted_ids": row_labels(torch.arange(slots, device=ids.device), tiled, slots),
        "expert_ids": row_labels(ids, tiled, -1)[::tile_rows].contiguous(),
        "num_tokens_padded": ids.new_tensor([tiled.rows]),
    }


def _contiguous(a: Operand, placement: Placement) -> dict[str, Any]:
    scales = None
    if a.scales is not None:
        rows = pad(placed(a.scales, placement), (0, 0, 0, -placement.rows % SCALE_ALIGNMENT))
        scales = rows.T.contiguous()
    return {
        "inputs": placed(a.values, placement),
        "input_scale": scales,
        "expert_layout": pad(placement.counts.cumsum(0), (1, 0)),
    }
