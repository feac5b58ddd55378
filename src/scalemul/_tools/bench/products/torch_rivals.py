"""PyTorch's own 8-bit products, called directly on operands that are quantized beforehand."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scalemul._formats.blocks import WHOLE
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.tensor_format import TensorFormat, block_of
from scalemul._ops.quantize import quantize
from scalemul._qtensor import QTensor
from scalemul._tools.bench.products.contenders import Contender
from scalemul._tools.bench.products.rival_operands import (
    SCALE_ALIGNMENT,
    aligned_rows,
    outer_major,
    padded_activations,
)
from scalemul._tools.bench.timing import Call

TENSOR, ROW, GROUP, BLOCK = (WHOLE, WHOLE), (1, WHOLE), (1, 128), (128, 128)


def torch_rivals(a: TensorFormat, b: TensorFormat) -> list[Contender]:
    """The one that takes this pair of formats, if any does."""
    blocks = block_of(a), block_of(b)
    has_outer_scales = set(blocks) <= {TENSOR, ROW}
    if a.element == b.element == "int8" and has_outer_scales:
        return [IntMm(a)]
    is_fp8 = a.element in FP8_ELEMENTS and b.element in FP8_ELEMENTS
    if is_fp8 and (has_outer_scales or blocks in ((GROUP, BLOCK), (GROUP, GROUP))):
        return [ScaledMm(a, b)]
    return []


class ScaledMm(Contender):
    """Without `use_fast_accum`, which sums in about 14 bits and breaks the accuracy contract."""

    name, label = "scaled_mm", "torch._scaled_mm"
    given: TensorFormat

    def __init__(self, a: TensorFormat, b: TensorFormat) -> None:
        self.given, self._is_per_tensor = a, block_of(a) == block_of(b) == TENSOR

    def load(self, w: QTensor, tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
        return w.data.T, self._scale(w).T

    def calls(self, weight: Any, x: Tensor) -> dict[str, Call]:
        m = len(x)
        rows = m + -m % SCALE_ALIGNMENT if block_of(self.given) == GROUP else m
        xq = padded_activations(x, self.given, rows)
        a, scale = xq.data, self._scale(xq)

        def call(b: tuple[Tensor, Tensor]) -> Tensor:
            y = torch._scaled_mm(a, b[0], scale, b[1], out_dtype=x.dtype, use_fast_accum=False)
            return y if rows == m else y[:m]

        return {"torch._scaled_mm": call}

    def _scale(self, q: QTensor) -> Tensor:
        block = block_of(q.format)
        if block in (GROUP, BLOCK):
            return outer_major(q.scale) if block == GROUP else aligned_rows(q.scale)
        return q.scale.new_empty(1 if self._is_per_tensor else q.shape[0], 1).copy_(q.scale)


class IntMm(Contender):
    """It writes the INT32 sums and applies no scales, so it does less than a whole product."""

    name, label = "int_mm", "torch._int_mm, unscaled"
    given: TensorFormat
    output_bytes = 4

    def __init__(self, a: TensorFormat) -> None:
        self.given = a

    def load(self, w: QTensor, tokens: Sequence[int]) -> Tensor:
        return w.data.T

    def calls(self, weight: Tensor, x: Tensor) -> dict[str, Call]:
        m = len(x)
        a = padded_activations(x, self.given, m if m > 16 else 32).data  # it refuses 16 or fewer
        return {"torch._int_mm": lambda b: torch._int_mm(a, b)[:m]}

    def as_product(self, y: Tensor, w: QTensor, x: Tensor) -> Tensor:
        return y * quantize(x, self.given).scale * w.scale.T
