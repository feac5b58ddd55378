"""The definition of `merge_attention`, in PyTorch."""

import torch
from torch import Tensor

from scalemul._formats.signature import format_signatures
from scalemul._formats.tensor_format import DENSE_FORMATS
from scalemul._kernels.attention.merge_problem import MERGE
from scalemul._selection.spec import REFERENCE, KernelSpec


def _share(out: Tensor, lse: Tensor, weight: Tensor) -> Tensor:
    return (out.float() * weight[..., None]).masked_fill(lse.isneginf()[..., None], 0)


def _merge(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor
) -> None:
    peak = lse_a.maximum(lse_b)
    peak = peak.masked_fill(peak.isneginf(), 0)
    # Weights that came from the joined lse would take on its rounding, which grows with it.
    a, b = (lse_a - peak).exp(), (lse_b - peak).exp()
    torch.add(peak, (a + b).log(), out=lse)
    out.copy_(_share(out_a, lse_a, a / (a + b)) + _share(out_b, lse_b, b / (a + b)))


SPEC = KernelSpec(
    name="reference",
    op=MERGE,
    signatures=format_signatures(a=DENSE_FORMATS.values()),
    build=lambda problem, config, device: _merge,
    priority=REFERENCE,
)
