"""Sums in float64 when decoding on a CPU, which shows whether FP32 sums change a model's text."""

import torch
from torch import Tensor

import scalemul as sm

SLICE_ELEMENTS = 1 << 20  # of the weight, so that no wide copy of the whole is ever made


@sm.register_kernel(
    op="matmul",
    signatures=sm.format_signatures(a=["bf16", "fp16"], b=["fp8_block", "e4m3fnuz[128x128]"]),
    traits={"backends": "other", "max_m": 8},
    rejects=lambda problem: "mps has no float64" if problem.target.name == "mps" else None,
)
def float64_decode(a: Tensor, b: sm.QTensor, bias: Tensor | None, out: Tensor) -> None:
    """out[M, N] = a[M, K] @ b[N, K].T + bias."""
    (n, k), wide = b.shape, a.double()
    step = max(1, SLICE_ELEMENTS // k)
    for start in range(0, n, step):
        rows = slice(start, min(start + step, n))
        # Unlike indexing b.scale, narrow() knows where a shard starts inside its first block.
        weight = b.narrow(0, start, rows.stop - start).dequantize(torch.float64)
        product = wide @ weight.T
        out[:, rows] = product if bias is None else product + bias[rows]
