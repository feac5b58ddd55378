"""The entry points of `compat.aiter`, called with raw tensors as AITER's users call them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scalemul._formats.tiles import TILE_SIDE
from scalemul._ops.matmul_problem import problem_of
from scalemul._qtensor import QTensor
from scalemul._selection.overrides import requested_kernel
from scalemul._selection.plan import plan_for
from scalemul._targets import as_target
from scalemul._tools.bench.products.contenders import Contender
from scalemul._tools.bench.timing import Call
from scalemul.compat import aiter
from scalemul.compat.aiter._weight import wrap


class AiterCall(Contender):
    ours = True

    def __init__(self, is_shuffled: bool) -> None:
        self._is_shuffled = is_shuffled
        self.name = "scalemul:preshuffled" if is_shuffled else "scalemul"
        self.label = "compat.aiter" + ", preshuffled" * is_shuffled

    def load(self, w: QTensor, tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
        if not self._is_shuffled:
            return w.data, w.scale
        return aiter.shuffle_weight(w.data).reshape(-1, TILE_SIDE * w.shape[1]), w.scale

    def copies(self, w: QTensor, tokens: Sequence[int], count: int) -> list[Any]:
        """The first call on a weight looks for NaN codes in it, which a graph must not capture."""
        weights = super().copies(w, tokens, count)
        x = torch.zeros(tokens[0], w.shape[1], dtype=torch.bfloat16, device=w.device)
        (call,) = self.calls(weights[0], x).values()
        for weight in weights:
            call(weight)
        return weights

    def calls(self, weight: tuple[Tensor, Tensor], x: Tensor) -> dict[str, Call]:
        gemm = aiter.gemm_a16w8_blockscale
        if self._is_shuffled:
            gemm = aiter.gemm_a16w8_blockscale_preshuffle
        gemm(x, *weight).fill_(torch.nan)  # only a call finds out that a kernel does not load
        wrapped, _ = wrap(*weight, self._is_shuffled, prequant=False)
        problem = problem_of(x, wrapped, None, None, x.dtype, as_target(x.device))
        return {plan_for(problem, requested_kernel(None)).kernel: lambda w: gemm(x, *w)}
