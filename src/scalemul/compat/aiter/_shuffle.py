"""The preshuffled layout: making it, and viewing it as tiles."""

import warnings

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.tiles import TILE_SIDE, as_tiles
from scalemul._qtensor import check_tensor

K_MULTIPLE = 2 * TILE_SIDE


def shuffle_weight(w: Tensor, layout: tuple[int, int] = (16, 16)) -> Tensor:
    """A copy of `w[..., N, K]`, in the same shape, whose bytes lie as contiguous 16x16 tiles.

    Reshape it to [N / 16, 16 K] for `gemm_a16w8_blockscale_preshuffle`.
    """
    check_tensor(w, "w")
    if not isinstance(layout, tuple | list) or tuple(layout) != (TILE_SIDE, TILE_SIDE):
        raise FormatError(f"layout is {layout!r}; expected (16, 16)")
    if w.dtype.itemsize != 1:
        raise FormatError(f"w has dtype {w.dtype}; expected an 8-bit one")
    if w.ndim < 2 or w.shape[-2] % TILE_SIDE or w.shape[-1] % K_MULTIPLE:
        raise FormatError(
            f"w has shape {list(w.shape)}; expected [..., N, K] with N a multiple of {TILE_SIDE} "
            f"and K of {K_MULTIPLE}"
        )
    return as_tiles(w.detach()).clone(memory_format=torch.contiguous_format).view(w.shape)


def unshuffled_shape(w: Tensor) -> tuple[int, int]:
    if w.shape[1] % (TILE_SIDE * K_MULTIPLE):
        raise FormatError(
            f"w has shape {list(w.shape)}; expected [N / 16, 16 K] with K a multiple of "
            f"{K_MULTIPLE}, which is shuffle_weight's result reshaped"
        )
    return w.shape[0] * TILE_SIDE, w.shape[1] // TILE_SIDE


def tiles_of(w: Tensor) -> Tensor:
    """[N / 16, 16 K] as a TiledQTensor's data."""
    (bands, width), (band_stride, step) = w.shape, w.stride()
    if bands and width and (step != 1 or (bands > 1 and band_stride % TILE_SIDE)):
        warnings.warn(
            f"w has strides {list(w.stride())}, so each call copies it; a preshuffled weight is "
            f"read in place if its rows are contiguous and a multiple of {TILE_SIDE} bytes apart",
            RuntimeWarning,
            stacklevel=2,
        )
        w = w.contiguous()
    return w.view(bands, width // TILE_SIDE**2, TILE_SIDE, TILE_SIDE)
