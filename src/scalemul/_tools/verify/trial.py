"""One case on one signature: call a kernel twice, and look at everything that it could touch."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from scalemul._tools.verify.faults import KernelFaultError
from scalemul._tools.verify.guarded import Guarded
from scalemul._tools.verify.oracle import first_of
from scalemul._tools.verify.placed import UNWRITTEN, Placed


class Judge(Protocol):
    def check(self, *results: Any, **_: Any) -> float: ...


class Trial:
    """Kernels share its inputs and its oracle, but each runs on a copy of its own.

    `due` says where each output must be written.
    """

    def __init__(self, operands: Placed, oracle: Judge, due: Sequence[Tensor | bool]) -> None:
        self._operands, self._oracle, self._due = operands, oracle, due

    def check(
        self,
        kernel: str | None,
        instruction: str | None,
        device: torch.device,
        again: Literal["alike", "through the op", "no"] = "alike",
    ) -> float:
        """Returns the error as a share of what the contract allows, or raises the first fault."""
        operands = self._operands.copied_to(device)
        first = self._call(operands, lambda: operands.call(kernel, instruction))
        for out, is_due in zip(first, self._due, strict=True):
            _check_written(out, is_due)
        share = self._oracle.check(*(out.matrix for out in first))
        if again != "no":
            call = operands.call if again == "alike" else operands.call_op
            pairs = zip(first, self._call(operands, lambda: call(kernel, instruction)), strict=True)
            if changed := sum(int((one.buffer != two.buffer).sum()) for one, two in pairs):
                raise KernelFaultError(f"a second call gave other bits in {changed} values")
        return share

    def _call(self, operands: Placed, call: Callable[[], None]) -> list[Guarded]:
        """Looks for stray writes after each call, since a second one can undo the first's."""
        outs = _outputs(operands, call)
        for out in outs:
            check_guards(out)
        self._check_unchanged(operands)
        return outs

    def _check_unchanged(self, operands: Placed) -> None:
        for name, before in self._operands.inputs.items():
            if not torch.equal(operands.inputs[name].buffer.cpu(), before.buffer):
                raise KernelFaultError(f"it wrote in or around its input `{name}`")


def _check_written(out: Guarded, is_due: Tensor | bool) -> None:
    is_unwritten = (out.bits == UNWRITTEN) & is_due
    if count := int(is_unwritten.sum()):
        first = list(first_of(is_unwritten))
        raise KernelFaultError(f"it left {count} values unwritten, from out{first} on")


def _outputs(operands: Placed, call: Callable[[], None]) -> list[Guarded]:
    """Copying them to the CPU waits for the kernel, so a fault on the device is raised here."""
    for out in operands.outs:
        out.buffer.fill_(UNWRITTEN)
    call()
    return [out.copied_to("cpu") for out in operands.outs]


def check_guards(out: Guarded) -> None:
    outside = out.copied_to("cpu")
    outside.bits.fill_(UNWRITTEN)
    if count := int((outside.buffer != UNWRITTEN).sum()):
        raise KernelFaultError(f"it wrote {count} values outside the output")
