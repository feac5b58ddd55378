"""The built-in kernels. Importing this registers them, and loads neither Triton nor CUDA."""

from scalemul._kernels import cublas, cublas_fp8, cublas_mx, reference
from scalemul._kernels.attention import decode as attention_decode
from scalemul._kernels.attention import (
    merge,
    merge_reference,
    prefill,
    rope,
    rope_reference,
    torch_sdpa,
)
from scalemul._kernels.attention import portable as portable_attention
from scalemul._kernels.attention import reference as attention_reference
from scalemul._kernels.cuda import decode, layers, restore, tiled, tiled8, widened
from scalemul._kernels.experts import reference as expert_reference
from scalemul._kernels.experts import route, route_reference
from scalemul._kernels.triton import grouped, matmul, moe
from scalemul._selection.registry import register_kernel
from scalemul._selection.restoring import RESTORERS

for _spec in (
    decode.SPEC,
    tiled.SPEC,
    tiled8.SPEC,
    widened.SPEC,
    *layers.SPECS,
    cublas.SPEC,
    cublas_fp8.SPEC,
    cublas_mx.SPEC,
    matmul.SPEC,
    matmul.DEQUANT_SPEC,
    matmul.SCALED_SPEC,
    *grouped.ROWS_SPECS,
    *grouped.K_SPECS,
    *moe.SPECS,
    reference.SPEC,
    *expert_reference.SPECS,
    route.SPEC,
    route_reference.SPEC,
    merge.SPEC,
    merge_reference.SPEC,
    rope.SPEC,
    rope_reference.SPEC,
    attention_decode.SPEC,
    *prefill.SPECS,
    *portable_attention.SPECS,
    torch_sdpa.SPEC,
    *attention_reference.SPECS,
):
    register_kernel(_spec)

RESTORERS.append(restore.restorer)
