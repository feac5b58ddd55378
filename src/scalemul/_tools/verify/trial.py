"""One case on one signature: call a kernel twice, and look at everything that it could touch."""

import torch

from scalemul._formats.signature import FormatSignature
from scalemul._ops.matmul import linear
from scalemul._tools.verify.cases import Case
from scalemul._tools.verify.guarded import Guarded
from scalemul._tools.verify.inputs import inputs_for
from scalemul._tools.verify.operands import UNWRITTEN, Operands, operands_of
from scalemul._tools.verify.oracle import KernelFaultError, Oracle, first_of


class Trial:
    """Kernels share its inputs and its oracle, but each runs on a copy of its own."""

    def __init__(self, signature: FormatSignature, case: Case, on_gpu: bool) -> None:
        inputs = inputs_for(signature, case)
        self._operands = operands_of(inputs, signature, case)
        self._oracle = Oracle(inputs, case, on_gpu)

    def check(self, kernel: str, instruction: str | None, device: torch.device) -> float:
        """Returns the error as a share of what the contract allows, or raises the first fault."""
        operands = self._operands.copied_to(device)
        first = self._call(operands, kernel, instruction)
        self._check_written(first)
        share = self._oracle.check(first.matrix)
        second = self._call(operands, kernel, instruction)
        if changed := int((first.buffer != second.buffer).sum()):
            raise KernelFaultError(f"a second call gave other bits in {changed} values")
        return share

    def _call(self, operands: Operands, kernel: str, instruction: str | None) -> Guarded:
        """Looks for stray writes after each call, since a second one can undo the first's."""
        out = _output(operands, kernel, instruction)
        _check_guards(out)
        self._check_unchanged(operands)
        return out

    def _check_unchanged(self, operands: Operands) -> None:
        for name, before in self._operands.inputs.items():
            if not torch.equal(operands.inputs[name].buffer.cpu(), before.buffer):
                raise KernelFaultError(f"it wrote in or around its input `{name}`")

    def _check_written(self, out: Guarded) -> None:
        is_unwritten = (out.bits == UNWRITTEN) & self._oracle.finite
        if count := int(is_unwritten.sum()):
            first = list(first_of(is_unwritten))
            raise KernelFaultError(f"it left {count} values unwritten, from out{first} on")


def _output(operands: Operands, kernel: str, instruction: str | None) -> Guarded:
    """Copying it to the CPU waits for the kernel, so a fault on the device is raised here."""
    operands.out.buffer.fill_(UNWRITTEN)
    linear(*operands.arguments(), out=operands.out.matrix, kernel=kernel, instruction=instruction)
    return operands.out.copied_to("cpu")


def _check_guards(out: Guarded) -> None:
    outside = out.copied_to("cpu")
    outside.bits.fill_(UNWRITTEN)
    if count := int((outside.buffer != UNWRITTEN).sum()):
        raise KernelFaultError(f"it wrote {count} values outside the output")
