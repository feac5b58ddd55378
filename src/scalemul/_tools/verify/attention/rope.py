"""The inputs and the call of `rope`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from scalemul._formats.blocks import ceil_div
from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import TensorFormat
from scalemul._kernels.attention.heads import has_row_scales
from scalemul._ops.rope import rope
from scalemul._ops.rope_problem import Operands, problem_of
from scalemul._selection.problem import Problem
from scalemul._targets import Target
from scalemul._tools.verify.attention.caches import (
    cache_of,
    folded,
    scale_shape,
    spread_out,
    unfolded,
)
from scalemul._tools.verify.attention.rope_cases import RopeCase
from scalemul._tools.verify.attention.rope_oracle import RopeOracle
from scalemul._tools.verify.codes import largest_value
from scalemul._tools.verify.guarded import Guarded, guarded
from scalemul._tools.verify.placed import Launched, Part
from scalemul._tools.verify.trial import Trial

SPARE_POSITIONS = 13


def trial(signature: FormatSignature, case: RopeCase, on_gpu: bool) -> Trial:
    inputs = _inputs(signature, case)
    operands = _RopeOperands(inputs, signature["kv"], case).filled()
    due = [index < 2 for index in range(len(operands.outs))]  # the oracle looks at the caches
    return Trial(operands, RopeOracle(inputs, signature["kv"], case), due)


def problem_for(
    signature: FormatSignature, case: RopeCase, target: Target, instruction: str | None
) -> Problem:
    operands = _RopeOperands(_inputs(signature, case), signature["kv"], case)
    return operands.copied_to("meta").problem(target)


def _cache_shape(case: RopeCase) -> tuple[int, ...]:
    """With some slots to spare."""
    return ceil_div(case.m, case.page_size) + 2, case.page_size, case.kv_heads, case.k


def _inputs(signature: FormatSignature, case: RopeCase) -> dict[str, Tensor]:
    generator, dtype, format = (
        Generator().manual_seed(case.seed),
        signature["q"].dtype,
        signature["kv"],
    )

    def heads(count: int) -> Tensor:
        gains = (6 * torch.rand(case.m, count, 1, generator=generator) - 3).exp2()
        return (gains * torch.randn(case.m, count, case.k, generator=generator)).to(dtype)

    def indices(count: int) -> Tensor:
        """The first token has the last, the second has 0, and none has 1."""
        drawn = torch.randperm(count - 3, generator=generator) + 2
        found = torch.cat([torch.tensor([count - 1, 0]), drawn])[: case.m].to(case.index_dtype)
        if case.has_wild_indices:  # in int64, the last would be 1 if it were cut to 32 bits
            limits = torch.iinfo(case.index_dtype)
            wild = torch.tensor([-1, count, limits.max, limits.min + 1], dtype=case.index_dtype)
            found[2 + torch.randperm(case.m - 2, generator=generator)[: len(wild)]] = wild
        return found

    positions = case.m + SPARE_POSITIONS
    angles = 7 * torch.rand(positions, (case.width or case.k) // 2, generator=generator)
    inputs = {
        "positions": indices(positions),
        "q": heads(case.n),
        "k": heads(case.kv_heads),
        "cos_sin": torch.cat([angles.cos(), angles.sin()], 1).to(case.table_dtype),
    }
    if case.page_size:
        shape = _cache_shape(case)
        inputs |= {"v": heads(case.kv_heads), "slots": indices(shape[0] * shape[1])}
        if format.scale is not None and not has_row_scales(format):  # so small that some saturate
            for name in ("k_scale", "v_scale"):
                gains = torch.rand(scale_shape(format, shape, case), generator=generator)
                inputs[name] = (8 + 8 * gains) / largest_value(format.element)
    if case.values == "not finite":
        for offset, name in enumerate(name for name in "qkv" if name in inputs):
            t = inputs[name][offset::3]
            t[0], t[1, 0, 3], t[2, -1, -1], t[3, 0, 0] = 0, torch.nan, torch.inf, -torch.inf
    return inputs


class _RopeOperands(Launched):
    """The caches are outputs, and so are q and k in place, which each call first copies there."""

    def __init__(self, inputs: dict[str, Tensor], format: TensorFormat, case: RopeCase) -> None:
        self._case, self._format = case, format
        views = {"q": case.views[0], "k": case.views[1], "v": case.views[1]}
        parts = {name: Part(t, views.get(name, case.bias_view)) for name, t in inputs.items()}
        outs = [
            guarded(
                inputs[name].shape, inputs[name].dtype, views[name] if case.inplace else "whole"
            )
            for name in "qk"
        ]
        super().__init__(parts, outs + (self._cache_room() if case.page_size else []))

    def _cache_room(self) -> list[Guarded]:
        case, format = self._case, self._format
        cache = torch.empty(_cache_shape(case), device="meta")
        rooms = [(folded(cache, case).shape, torch.uint8 if format.scale else format.dtype)] * 2
        rooms += [(cache.shape[:3], torch.float32)] * 2 * has_row_scales(format)
        return [guarded(shape, dtype, case.views[2]) for shape, dtype in rooms]

    def problem(self, target: Target) -> Problem:
        return problem_of(self._operands(), self._case.style, self._case.inplace, target)

    def arguments(self) -> tuple[object, ...]:
        operands = self._operands()
        if not self._case.inplace:
            return *operands, *(out.matrix for out in self.outs[:2])
        return *operands, operands.q.copy_(self.tensor("q")), operands.k.copy_(self.tensor("k"))

    def results_of_op(self, kernel: str | None) -> Sequence[Tensor]:
        given: dict[str, Any] = dict(zip(Operands._fields, self.arguments(), strict=False))
        return rope(**given, style=self._case.style, inplace=self._case.inplace, kernel=kernel)

    def call(self, kernel: str | None, instruction: str | None) -> None:
        launch = self.launch_of(kernel)  # first, or two huge caches would be held at once
        launch(*(arguments := self.arguments()))
        if self._case.is_huge:
            for near, far in zip(self._stored(), arguments[5:7], strict=True):
                near.copy_(far.data.view(near.dtype))  # type: ignore[attr-defined]

    def _stored(self) -> list[Tensor]:
        return [unfolded(out.matrix, self._case) for out in self.outs[2:4]]

    def _operands(self) -> Operands:
        q, k = (
            (out.matrix for out in self.outs[:2]) if self._case.inplace else map(self.tensor, "qk")
        )
        operands = Operands(self.tensor("positions"), q, k, self.tensor("cos_sin"))
        if not self._case.page_size:
            return operands
        stored = spread_out(*self._stored()) if self._case.is_huge else self._stored()
        scales = [out.matrix for out in self.outs[4:]] or map(self.optional, ("k_scale", "v_scale"))
        k_cache, v_cache = (
            cache_of(*parts, self._format) for parts in zip(stored, scales, strict=True)
        )
        write = {"v": self.tensor("v"), "slots": self.tensor("slots")}
        return operands._replace(k_cache=k_cache, v_cache=v_cache, **write)
