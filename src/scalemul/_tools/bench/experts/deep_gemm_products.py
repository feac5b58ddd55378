"""DeepGEMM's two grouped products."""

import importlib
import math
from typing import Any

from torch import Tensor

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
    spaced,
)
from scalemul._tools.bench.experts.settings import Layer
from scalemul._tools.bench.experts.workload import Stacks
from scalemul._tools.bench.products.peers import DeepGemm

MASKED, CONTIGUOUS, NARROW = "masked", "contiguous", "contiguous by 64"
TILE_ROWS = {MASKED: 128, CONTIGUOUS: 128, NARROW: 64}  # the most that each form stores at once


class DeepGemmProducts(ProductPeer):
    name, label = "deepgemm", "DeepGEMM"
    library, formats = DeepGemm(), ("fp8_block",)

    def __init__(self, act: TensorFormat) -> None:
        self.act = act

    def load(self, stacks: Stacks) -> Any:
        return [(w.data, w.scale.contiguous()) for w in stacks if isinstance(w, QTensor)]

    def forms(self, layer: Layer, tokens: int) -> list[str]:
        has_few_rows = tokens * layer.top_k <= TILE_ROWS[NARROW] * layer.experts
        return [MASKED, CONTIGUOUS, *[NARROW] * has_few_rows]

    def place(self, form: str, ids: Tensor, experts: int) -> Placement:
        return (spaced if form == MASKED else packed)(ids, experts, TILE_ROWS[form])

    def product(
        self, form: str, weight: Any, a: Operand, ids: Tensor, placement: Placement
    ) -> Product:
        library, experts = importlib.import_module(self.library.module), len(placement.counts)
        assert a.scales is not None
        values, scales = placed(a.values, placement), placed(a.scales, placement)
        if form == MASKED:
            values, scales = values.unflatten(0, (experts, -1)), scales.unflatten(0, (experts, -1))
        # Given any other layout, it would transpose the scales in each call.
        rows = values, library.get_mn_major_tma_aligned_tensor(scales.mT.contiguous().mT)
        counts, expected = placement.counts.int(), math.ceil(ids.numel() / experts)
        owners = row_labels(ids, placement, -1)

        def masked(b: Any, out: Tensor, pdl: bool) -> None:
            library.set_pdl(pdl)
            by_expert = out.unflatten(0, (experts, -1))
            library.m_grouped_fp8_gemm_nt_masked(rows, b, by_expert, counts, expected)

        def contiguous(b: Any, out: Tensor, pdl: bool) -> None:
            library.set_pdl(pdl)
            library.set_mk_alignment_for_contiguous_layout(TILE_ROWS[form])
            library.m_grouped_fp8_gemm_nt_contiguous(rows, b, out, owners)

        return masked if form == MASKED else contiguous
