"""The rotation in float64, and what `rope` must leave in a cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from scalemul._formats.tensor_format import TensorFormat
from scalemul._kernels.attention.heads import has_row_scales
from scalemul._ops.quantize import quantize
from scalemul._tools.verify.attention.caches import (
    nan_of,
    unfolded,
)
from scalemul._tools.verify.attention.oracle import check_shown
from scalemul._tools.verify.attention.rope_cases import RopeCase
from scalemul._tools.verify.codes import code_values, largest_value
from scalemul._tools.verify.faults import KernelFaultError
from scalemul._tools.verify.guarded import bits_of
from scalemul._tools.verify.oracle import check_each, first_of, rounding_of
from scalemul._tools.verify.placed import UNWRITTEN

FP32_ERROR = 2.0**-22  # of two products and their sum, as a share of the products' magnitudes


class RopeOracle:
    """`inputs` has the op's arguments by name, and any given scales as k_scale and v_scale."""

    def __init__(self, inputs: dict[str, Tensor], format: TensorFormat, case: RopeCase) -> None:
        self._inputs, self._format, self._case = inputs, format, case
        positions, table = inputs["positions"].long(), inputs["cos_sin"].double()
        is_known = (positions >= 0) & (positions < len(table))
        rows = table[positions.where(is_known, 0)].where(is_known[:, None], torch.nan)
        self._rotated = {name: self._rotation(inputs[name], rows[:, None]) for name in "qk"}

    def _rotation(self, t: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and how far from it a kernel may be."""
        (cos, sin), width = rows.chunk(2, -1), rows.shape[-1]
        pairs = torch.arange(width)
        first, second = pairs.view(2, -1) if self._case.style == "neox" else pairs.view(-1, 2).T
        exact, bound = t.to(torch.float64, copy=True), torch.zeros(t.shape, dtype=torch.float64)
        x, y = exact[..., first], exact[..., second]
        for columns, one, other in ((first, x * cos, -y * sin), (second, y * cos, x * sin)):
            exact[..., columns] = one + other
            error = FP32_ERROR * (one.abs() + other.abs())
            bound[..., columns] = error + rounding_of((one + other).abs() + error, t.dtype)
        return exact, bound

    def check(self, q: Tensor, k: Tensor, *caches: Tensor) -> float:
        """`caches` has the data of k_cache and v_cache, and then any scales that `rope` writes."""
        shares = []
        for name, result in (("q", q), ("k", k)):
            exact, bound = self._rotated[name]
            check_shown(name, result, ~exact.isfinite())
            shares.append(check_each(name, result, exact, bound, exact.isfinite()))
        if caches:
            self._check_cache("k", k, caches[0::2])
            self._check_cache("v", self._inputs["v"], caches[1::2])
        return max(shares)

    def _check_cache(self, name: str, source: Tensor, parts: Sequence[Tensor]) -> None:
        data, *scale = (t.flatten(0, 1) for t in (unfolded(parts[0], self._case), *parts[1:]))
        slots = self._inputs["slots"].long()
        is_kept = (slots >= 0) & (slots < len(data))
        slots, source = slots[is_kept], source[is_kept]
        is_named = torch.zeros(len(data), dtype=torch.bool).index_fill_(0, slots, True)
        for part in (data, *scale):
            if (is_stray := (bits_of(part) != UNWRITTEN).flatten(1).any(1) & ~is_named).any():
                (slot,) = first_of(is_stray)
                raise KernelFaultError(f"it wrote slot {slot} of {name}_cache, which no token has")
        label = f"{name}_cache[slots]"
        if self._format.scale is None:
            _check_same(label, data[slots], source)
        elif has_row_scales(self._format):
            right = quantize(source, self._format)
            _check_same(f"the scales of {label}", scale[0][slots], right.scale[..., 0])
            is_used = right.scale.isfinite()  # the codes under any other mean nothing
            _check_same(label, self._decoded(data[slots]), self._decoded(right.data), is_used)
        else:
            given = self._inputs[f"{name}_scale"].flatten()
            right_codes = self._saturated(source, given[slots % len(given)])
            _check_same(label, self._decoded(data[slots]), self._decoded(right_codes))

    def _saturated(self, source: Tensor, scales: Tensor) -> Tensor:
        largest = largest_value(self._format.element)
        quotients = (source.float() / scales[:, None, None]).clamp(-largest, largest)
        codes = quotients.to(self._format.dtype).view(torch.uint8)
        return codes.where(source.isfinite(), nan_of(self._format))

    def _decoded(self, codes: Tensor) -> Tensor:
        return code_values(self._format.element).take(codes.view(torch.uint8).long())


def _check_same(name: str, found: Tensor, right: Tensor, where: Tensor | bool = True) -> None:
    """Any NaN equals another."""
    check_each(name, found, right.double(), 0, ~(found.isnan() & right.isnan()) & where)
