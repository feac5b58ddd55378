"""Turns experts, one at a time, into the fewest stacks that keep every value, and back."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.blocks import WHOLE
from scalemul._formats.tensor_format import TensorFormat, block_of, has_global_scale
from scalemul._ops.act import act_name
from scalemul._qtensor import assemble
from scalemul._qtensor.reblock import by_rows, reblocked
from scalemul.nn._quant_stack import Projection, QuantStack


class Expert(NamedTuple):
    gate: Projection | None  # an expert with no gate applies its activation to `up`
    up: Projection
    down: Projection

    def by_role(self) -> dict[str, Projection]:
        """Those that it has."""
        return {role: one for role, one in self._asdict().items() if one is not None}


def stacked(read: Callable[[int], Expert], count: int, dtype: torch.dtype) -> dict[str, QuantStack]:
    """`gate_up` and `down` if every expert's gate and up can be one matrix, else each apart."""
    return _filled(read, count, dtype, _joined) or _filled(read, count, dtype, Expert.by_role)


def _filled(
    read: Callable[[int], Expert],
    count: int,
    dtype: torch.dtype,
    arrange: Callable[[Expert], dict[str, Projection]],
) -> dict[str, QuantStack]:
    stacks: dict[str, QuantStack] = {}
    for index in range(count):
        expert = read(index)
        if not index:
            first = _kinds(expert)
        elif (kinds := _kinds(expert)) != first:
            raise FormatError(f"expert {index} has {kinds}; expected {first}, as expert 0 has")
        if not (projections := arrange(expert)):
            return {}
        for name, one in projections.items():
            if not index:
                stacks[name] = QuantStack.like(one, count, dtype)
            stacks[name].put(index, one)
        if expert.up.weight.device.type == "meta":  # the first gave the shapes, and that is all
            break
    return stacks


def _kinds(expert: Expert) -> str:
    return ", ".join(
        f"{name} in {one.weight.format}"
        + f" with act={one.act}" * (one.act is not None)
        + " (static)" * (one.input_scale is not None)
        + " and a bias" * (one.bias is not None)
        for name, one in expert.by_role().items()
    )


def _joined(expert: Expert) -> dict[str, Projection]:
    gate, up, down = expert
    if gate is None or not _can_be_joined(gate, up):
        return {}
    format = gate.weight.format
    # Where up would start inside gate's last block, each row takes a copy of its scales.
    if gate.weight.shape[0] % block_of(format)[0]:
        format = by_rows(format)
        gate, up = _under(gate, format), _under(up, format)
    if by_rows(down.weight.format) == format:  # `moe` takes one format
        down = _under(down, format)
    pairs = zip(gate.weight._held, up.weight._held, strict=True)
    data, scale = (_one_under_the_other(*pair) for pair in pairs)
    weight = assemble(data, scale, format, (0, 0), gate.weight.global_scale)
    bias = None if gate.bias is None or up.bias is None else torch.cat([gate.bias, up.bias])
    return {"gate_up": gate._replace(weight=weight, bias=bias), "down": down}


def _can_be_joined(gate: Projection, up: Projection) -> bool:
    format = gate.weight.format
    return (
        (format, act_name(gate.act)) == (up.weight.format, act_name(up.act))
        and (gate.bias is None) == (up.bias is None)
        and _are_equal(gate.input_scale, up.input_scale)
        and (
            not has_global_scale(format) or _are_equal(*(p.weight.global_scale for p in (gate, up)))
        )
    )


def _are_equal(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b or (a is not None and b is not None and torch.equal(a, b))


def unstacked(stacks: dict[str, QuantStack], format: TensorFormat | None) -> Iterator[Expert]:
    """Matrices that `stacked` cut into rows go back to `format`, if every one of them fits it."""

    def apart(index: int) -> dict[str, Projection]:
        found = {name: stack.get(index) for name, stack in stacks.items()}
        if "gate_up" in found:
            found["gate"], found["up"] = halves(found.pop("gate_up"))
        return found

    indices = range(stacks["down"]._stack[0])
    goes_back = (
        format is not None
        and all(stack._format == by_rows(format) != format for stack in stacks.values())
        and all(_fits(one, format) for index in indices for one in apart(index).values())
    )
    for index in indices:
        found = apart(index)
        if format is not None and goes_back:
            found = {name: _under(one, format) for name, one in found.items()}
        yield Expert(found.get("gate"), found["up"], found["down"])


def halves(both: Projection) -> tuple[Projection, Projection]:
    """The gate and the up of a matrix that has the first above the second."""
    rows, format = both.weight.shape[0] // 2, both.weight.format
    side = block_of(format)[0]
    weight, bias = both.weight, both.bias
    if side != WHOLE and rows % side:
        weight = reblocked(weight, by_rows(format))
    gate, up = (
        both._replace(
            weight=weight.narrow(0, start, rows),
            bias=None if bias is None else bias[start : start + rows],
        )
        for start in (0, rows)
    )
    return gate, up


def _fits(one: Projection, format: TensorFormat) -> bool:
    weight = one.weight
    return torch.equal(reblocked(reblocked(weight, format), weight.format).scale, weight.scale)


def _under(one: Projection, format: TensorFormat) -> Projection:
    return one._replace(weight=reblocked(one.weight, format))


def _one_under_the_other(a: Tensor, b: Tensor) -> Tensor:
    if a.itemsize > 1:
        return torch.cat([a, b])
    return torch.cat([a.view(torch.uint8), b.view(torch.uint8)]).view(a.dtype)
