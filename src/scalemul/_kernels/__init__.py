"""The built-in kernels. Importing this registers them, and loads neither Triton nor CUDA."""

from scalemul._kernels import cublas, cublas_fp8, reference
from scalemul._kernels.cuda import decode, tiled, tiled8
from scalemul._kernels.triton import matmul
from scalemul._selection.registry import register_kernel

for _spec in (
    decode.SPEC,
    tiled.SPEC,
    tiled8.SPEC,
    cublas.SPEC,
    cublas_fp8.SPEC,
    matmul.SPEC,
    matmul.DEQUANT_SPEC,
    reference.SPEC,
):
    register_kernel(_spec)
