"""The hard cases of `moe`. Each new shape or option may cost a compile of both products."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import is_microscaled, scaled_format
from scalemul._selection.expert_problems import Activation
from scalemul._tools.verify.cases import Case, Depth, View

Routing = Literal["even", "skewed", "one expert", "twice", "local", "none local", "wild"]
FIRST_LOCAL = 3
_SWIGLU = Activation("swiglu")


@dataclass(frozen=True, kw_only=True)
class LayerCase(Case):
    """m tokens of k values, and experts that are n wide inside. `views[1]` is of both weights.

    Without `act`, x has the format of `a`.
    """

    OTHER_TOKEN_COUNTS = (13, *Case.OTHER_TOKEN_COUNTS)  # up to 8 rows for each expert

    experts: int = 5
    top_k: int = 3
    routing: Routing = "even"
    activation: Activation = _SWIGLU
    has_negative_gates: bool = False
    routing_view: View = "whole"  # of the ids and their weights
    ids_dtype: torch.dtype = torch.int32
    weights_dtype: torch.dtype = torch.float32

    @property
    def local_experts(self) -> range | None:
        is_part = self.routing in ("local", "none local")
        return range(FIRST_LOCAL, FIRST_LOCAL + self.experts) if is_part else None


def layer_cases(signature: FormatSignature, depth: Depth, on_gpu: bool) -> list[Case]:
    a, b = signature["a"], signature["b"]
    # Between the products, only a 16-bit h keeps the rounding errors of kernels from its codes.
    own = a.dtype if a.scale is None else torch.bfloat16
    takes_act = a.scale is not None and a.scale.block[0] == 1 and b.scale is not None
    # Gates end, and ups begin, inside a block.
    base = LayerCase("", 70, 160, 352, out_dtype=own, act=a if takes_act else None)
    cases = [
        replace(base, name="experts of 5, 0, 130, 0, 75 rows", routing="skewed"),
        replace(base, name="I of 160", free="mk"),
        replace(base, name="all on one expert", routing="one expert"),
        replace(base, name="an expert named twice", routing="twice"),
        replace(base, name="local experts", routing="local"),
        replace(base, name="NaN tokens", routing="local", values="not finite"),
        replace(base, name="no local expert", routing="none local"),
        *[replace(base, name="wild ids", routing="wild")] * on_gpu,  # on a CPU they raise
    ]
    biased = replace(base, bias_dtype=own)
    if depth >= Depth.CORE:
        clamped = replace(biased, activation=Activation("clamped_swiglu", alpha=1.25, limit=1.5))
        cases += [
            replace(clamped, name="clamped_swiglu"),
            replace(clamped, name="NaN through clamps", routing="local", values="not finite"),
            replace(base, name="one token", m=1, free="nk"),
            replace(base, name="two tokens", m=2, n=32, free="nk", experts=48, routing="twice"),
        ]
    if depth >= Depth.CORE and takes_act:
        cases += [
            replace(base, name="quantized x", act=None, values="not finite"),
            replace(base, name="I of 256", n=256, routing="local", values="not finite"),
        ]
    if depth >= Depth.CORE and takes_act and not is_microscaled(a):
        assert a.scale is not None
        columns = a.scale.block[1]
        shared = scaled_format(a.element, columns and 128, columns)
        cases.append(replace(base, name="act= across rows", act=shared, routing="local"))
    if depth >= Depth.THOROUGH:
        for name in ("geglu", "geglu_tanh"):
            gelu = replace(biased, name=name, activation=Activation(name))
            cases += [gelu, replace(gelu, name=f"{name}, negative gates", has_negative_gates=True)]
        strided = replace(biased, act=None, bias_view="step", routing_view="transposed")
        wide = replace(base, ids_dtype=torch.int64, weights_dtype=own, routing_view="step")
        cases += [
            replace(strided, name="slices", views=("slice", "slice", "slice")),
            replace(strided, name="odd layouts", m=13, n=38, k=50, views=("step", "odd", "odd")),
            replace(wide, name="int64 ids", routing="local"),
            replace(base, name="top 8 of 40", m=130, n=32, k=160, experts=40, top_k=8),
            replace(base, name="300 tokens", m=300, free="nk", routing="skewed"),
        ]
        if a.scale is None:
            cases.append(replace(base, name="fp32 output", out_dtype=torch.float32))
    return list(cases)
