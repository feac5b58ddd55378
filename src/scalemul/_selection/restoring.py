"""Lets any kernel take a swizzled or prepared operand, by way of a passing standard copy."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from scalemul._qtensor import QTensor
from scalemul._selection.spec import Launch

if TYPE_CHECKING:
    from scalemul._selection.plan import Plan

Restore = Callable[[QTensor], QTensor]

# Each may build a faster `QTensor._standard` for the operand in one role of a plan.
RESTORERS: list[Callable[["Plan", str, torch.device], Restore | None]] = []


def restoring(launch: Launch, plan: "Plan", device: torch.device) -> Launch:
    restores = [_restore_for(plan, role, device) for role in plan.problem.OPERANDS]

    def restore_and_launch(*arguments: Any) -> None:
        operands = [restore(each) for restore, each in zip(restores, arguments, strict=False)]
        launch(*operands, *arguments[len(operands) :])

    return restore_and_launch


def _restore_for(plan: "Plan", role: str, device: torch.device) -> Restore:
    if role not in plan.restored:
        return lambda operand: operand
    built = (build(plan, role, device) for build in RESTORERS)
    return next(filter(None, built), lambda q: q._standard())
