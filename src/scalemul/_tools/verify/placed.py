"""The tensors of one call, each in guarded memory of its own."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from scalemul._formats.tensor_format import TensorFormat, stored_shape
from scalemul._ops.operands import Operand
from scalemul._qtensor import PREPARED, STANDARD, assemble
from scalemul._qtensor.repacked import from_held, prepared
from scalemul._selection.plan import build_launch
from scalemul._selection.problem import Problem
from scalemul._selection.spec import Launch
from scalemul._targets import Target, as_target
from scalemul._tools.verify.cases import View
from scalemul._tools.verify.codes import worst_byte
from scalemul._tools.verify.guarded import Guarded, guarded
from scalemul._tools.verify.matrix import Matrix
from scalemul._tools.verify.storage import stored_data, stored_scale, swizzled_scale

# As integers, both are NaN in BF16, FP16 and FP32. They differ so that a NaN which was read from
# around an input does not pass for an element that was never written.
AROUND_INPUTS, UNWRITTEN = -1, -2
AROUND_SCALE_BYTES = 0xFF  # NaN in e8m0 and in e4m3

_Placed = TypeVar("_Placed", bound="Placed")


class Part(NamedTuple):
    values: Tensor
    view: View | None  # None keeps the strides that it has, as a packed layout needs
    around: int = AROUND_INPUTS


class Placed:
    """On the CPU, and empty until it is `filled`. Each op's subclass makes the `call`."""

    def __init__(self, parts: dict[str, Part], outs: Sequence[Guarded]) -> None:
        self._parts, self.outs = parts, list(outs)
        self.inputs = {name: _room_for(part) for name, part in parts.items()}

    def call(self, kernel: str | None, instruction: str | None) -> None:
        raise NotImplementedError

    def call_op(self, kernel: str | None, instruction: str | None) -> None:
        """The same, through the public function."""
        self.call(kernel, instruction)

    def filled(self: _Placed) -> _Placed:
        for name, part in self._parts.items():
            self.inputs[name].buffer.fill_(part.around)
            self.inputs[name].write(_as_matrix(part))
        return self

    def copied_to(self: _Placed, device: torch.device | str) -> _Placed:
        twin = copy.copy(self)
        twin.inputs = {name: each.copied_to(device) for name, each in self.inputs.items()}
        twin.outs = [each.copied_to(device) for each in self.outs]
        return twin

    def tensor(self, name: str) -> Tensor:
        (values, view, _), matrix = self._parts[name], self.inputs[name].matrix
        if view is None:
            return matrix.as_strided(values.shape, values.stride())
        return matrix[0] if values.ndim == 1 else matrix

    def optional(self, name: str) -> Tensor | None:
        return self.tensor(name) if name in self.inputs else None

    def operand(self, name: str, format: TensorFormat, packing: str = STANDARD) -> Operand:
        """Of the parts that `parts_of` gave."""
        data = self.tensor(name)
        if format.scale is None:
            return data
        scale, global_scale = self.tensor(f"{name}.scale"), self.optional(f"{name}.global_scale")
        if packing != STANDARD:
            return from_held(packing, data, scale, format, global_scale)
        return assemble(data, scale, format, global_scale=global_scale)


class Launched(Placed):
    """Its `call` is of the kernel itself, since the op allocates outputs that have no guards."""

    def problem(self, target: Target) -> Problem:
        raise NotImplementedError

    def arguments(self) -> tuple[object, ...]:
        raise NotImplementedError

    def results_of_op(self, kernel: str | None) -> Sequence[Tensor]:
        raise NotImplementedError

    def call_op(self, kernel: str | None, instruction: str | None) -> None:
        for out, result in zip(self.outs, self.results_of_op(kernel), strict=False):
            out.matrix.copy_(result)

    def launch_of(self, kernel: str | None) -> Launch:
        device = self.outs[0].buffer.device
        return build_launch(self.problem(as_target(device)), kernel, device)

    def call(self, kernel: str | None, instruction: str | None) -> None:
        self.launch_of(kernel)(*self.arguments())


def parts_of(
    name: str,
    matrix: Matrix,
    view: View,
    scale_view: View | None = None,
    packing: str = STANDARD,
    is_blank: bool = False,
) -> dict[str, Part]:
    """As a caller would store it. Of a blank matrix, only the shapes and dtypes."""
    format = matrix.format
    data, *scale = _stand_ins(matrix) if is_blank else _stored(matrix, packing)
    if format.scale is None:
        return {name: Part(data, view)}
    around = AROUND_SCALE_BYTES if scale[0].itemsize == 1 else AROUND_INPUTS
    scale_view = (scale_view or view) if packing == STANDARD else None
    parts = {
        name: Part(data, None if packing == PREPARED else view, worst_byte(format.element)),
        f"{name}.scale": Part(scale[0], scale_view, around),
    }
    if (whole := matrix.global_scale) is not None:
        has_gaps = whole.ndim and scale_view not in (None, "whole")
        parts[f"{name}.global_scale"] = Part(whole, "step" if has_gaps else None)
    return parts


def _stored(matrix: Matrix, packing: str) -> tuple[Tensor, ...]:
    """The data, and any scales."""
    data = stored_data(matrix).view(matrix.format.dtype)
    if matrix.scale is None:
        return (data,)
    if packing == PREPARED:  # which has no definition but the library's own
        return prepared(assemble(data, stored_scale(matrix), matrix.format))._held
    return data, stored_scale(matrix) if packing == STANDARD else swizzled_scale(matrix)


def _stand_ins(matrix: Matrix) -> tuple[Tensor, ...]:
    format = matrix.format
    data = torch.empty(stored_shape(matrix.data.shape, format), dtype=format.dtype)
    if format.scale is None or matrix.scale is None:
        return (data,)
    return data, torch.empty(matrix.scale.shape, dtype=format.scale.dtype)


def _room_for(part: Part) -> Guarded:
    return guarded(_as_matrix(part).shape, part.values.dtype, part.view or "whole")


def _as_matrix(part: Part) -> Tensor:
    """One that keeps its strides is a single row, in the order of its memory."""
    if part.view is None:
        return part.values.as_strided((1, part.values.numel()), (1, 1))
    return torch.atleast_2d(part.values)
