"""Checks random problems in this process."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from scalemul._selection.expert_problems import GROUPED
from scalemul._selection.overrides import kernel_override
from scalemul._selection.plan import plan_for
from scalemul._selection.spec import TUNED, KernelSpec
from scalemul._targets import as_target
from scalemul._tools.verify import quantizers
from scalemul._tools.verify.claims import QUANTIZE
from scalemul._tools.verify.faults import lasting_fault, reason_for
from scalemul._tools.verify.fuzz.dice import Die
from scalemul._tools.verify.fuzz.problems import dice_for, family_of, op_of, problem_at
from scalemul._tools.verify.precision import sums_in_fp32
from scalemul._tools.verify.retiled import retiled
from scalemul._tools.verify.suites import SUITES

PROCESSORS = (None, None, 2, 5, 14, 32)  # of the card that a kernel is told of; None is its own


@dataclass
class Result:
    index: int
    op: str
    kernel: str = "none"
    configs: list[str] = field(default_factory=list)  # the one that selection chose comes first
    error: float = 0.0  # as a share of what the contract allows
    fault: str | None = None
    broke_the_device: bool = False


def check_problems(seed: int, indices: Sequence[int], device: torch.device) -> list[Result]:
    """It ends early if the device is left unusable."""
    results: list[Result] = []
    if lasting_fault(device):
        return results
    with kernel_override(None), sums_in_fp32(), warnings.catch_warnings():
        warnings.filterwarnings("error", "scalemul cannot load")  # or a slower kernel would pass
        for index in indices:
            results.append(result := Result(index, op_of(index)))
            try:
                _check(seed, result, device)
            except Exception as error:
                result.fault = ": ".join([*result.configs[-1:], reason_for(error)])
                if lasting_fault(device):
                    result.broke_the_device = True
                    break
    return results


def _check(seed: int, result: Result, device: torch.device) -> None:
    on_gpu = device.type != "cpu"
    op, formats, case = problem_at(seed, result.index, on_gpu)
    if op == QUANTIZE:
        result.kernel = "triton" if on_gpu else "reference"
        quantizers.check(formats, case, device)
        return
    problem = SUITES[op].problem(formats, case, as_target(device), None)
    plan, trial = plan_for(problem, None), SUITES[op].trial(formats, case, on_gpu)
    result.kernel, result.configs = plan.kernel, [str(plan.config)] * (plan.config is not None)
    result.error = trial.check(None, None, device, again="through the op")
    if plan.spec.priority >= TUNED:
        with retiled_for(seed, result.index, plan.spec) as kernel:
            result.configs.append(str(plan_for(problem, kernel).config))
            result.error = max(result.error, trial.check(kernel, None, device, again="no"))


def retiled_for(seed: int, index: int, spec: KernelSpec) -> AbstractContextManager[str]:
    """A family ranks the tiles alike, since each costs a compile."""
    own = dice_for(seed, index, "tiles", True).own
    processors, luck = own.pick(PROCESSORS), own.seed()
    order = own.between(0, 2) * (spec.op == GROUPED)  # which has few families, and few tiles

    def tile_of(config: Any) -> str:
        inner = getattr(config, "config", config)  # of a kernel that hands its product to another
        return str(getattr(inner, "tile", inner))

    def pick(configs: list[Any]) -> Any:
        ranks = {
            tile: Die(f"{tile} in order {order} of family {family_of(index)} of seed {seed}").seed()
            for tile in set(map(tile_of, configs))
        }
        best = [config for config in configs if ranks[tile_of(config)] == min(ranks.values())]
        return best[luck % len(best)]

    return retiled(spec, processors, pick)
