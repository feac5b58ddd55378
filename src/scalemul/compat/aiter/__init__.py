"""AITER's product of 16-bit activations and a block-scaled 8-bit weight, on any device."""

from scalemul.compat.aiter._gemm import gemm_a16w8_blockscale, gemm_a16w8_blockscale_preshuffle
from scalemul.compat.aiter._shuffle import shuffle_weight

__all__ = ["gemm_a16w8_blockscale", "gemm_a16w8_blockscale_preshuffle", "shuffle_weight"]
