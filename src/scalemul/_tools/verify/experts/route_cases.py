"""The hard cases of `route`."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from scalemul._formats.signature import FormatSignature
from scalemul._ops.route_problem import Rule
from scalemul._tools.verify.cases import Case, Depth

Logits = Literal["random", "ties", "large", "masked", "NaN"]


@dataclass(frozen=True, kw_only=True)
class RouteCase(Case):
    """Each of m tokens takes k of n experts. `bias_dtype` is the correction bias's."""

    logits: Logits = "random"
    scoring: str = "softmax"
    renormalize: bool = False
    groups: int | None = None
    top_groups: int | None = None
    scale: float = 1.0

    @property
    def rule(self) -> Rule:
        return Rule(
            self.k, self.scoring, self.renormalize, self.groups, self.top_groups, self.scale
        )


_PLAIN = RouteCase("softmax", 70, 60, 4, free="m")
_SIGMOID = replace(_PLAIN, name="sigmoid", scoring="sigmoid", renormalize=True, scale=2.5)
_STEERED = replace(
    _SIGMOID, name="groups and a bias", n=256, k=8, groups=8, top_groups=4, bias_dtype=torch.float32
)
_GROUPS = replace(_PLAIN, name="groups", n=120, k=6, groups=6, top_groups=3, renormalize=True)
_LOGITS: dict[Logits, str] = {
    "ties": "ties",
    "large": "large logits",
    "masked": "masked experts",
    "NaN": "NaN logits",
}


def route_cases(signature: FormatSignature, depth: Depth, on_gpu: bool) -> list[Case]:
    cases = [*_with_hard_logits(_PLAIN), replace(_PLAIN, name="one token", m=1, free="")]
    if depth >= Depth.CORE:
        cases += _with_hard_logits(_STEERED)
    if depth >= Depth.THOROUGH:
        strided = replace(_PLAIN, bias_dtype=signature["a"].dtype, bias_view="step")
        cases += [
            *_with_hard_logits(_SIGMOID),
            *_with_hard_logits(_GROUPS),
            replace(_PLAIN, name="odd offsets", views=("odd", "whole", "whole")),
            replace(strided, name="steps", views=("step", "whole", "whole")),
            replace(_PLAIN, name="every expert", n=5, k=5),
            replace(_PLAIN, name="top 1 of 1000", n=1000, k=1),
        ]
    return list(cases)


def _with_hard_logits(case: RouteCase) -> list[RouteCase]:
    """Large logits are left out under a bias, where their rounded scores would be compared."""
    kinds = [kind for kind in _LOGITS if kind != "large" or case.bias_dtype is None]
    return [case, *(replace(case, name=f"{case.name}, {_LOGITS[k]}", logits=k) for k in kinds)]
