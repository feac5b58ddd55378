"""Steps: each adds one K tile of `w @ x.T` to the FP32 sums.

A step takes (sums, w, x, scale, W, X): tiles of [rows, K] and [K, tokens] that are ready for the
dot, the scale of their product, and each operand's Handling.
"""

import triton
import triton.language as tl


@triton.jit
def plain_dot(sums, w, x, scale, W: tl.constexpr, X: tl.constexpr):
    return tl.dot(w, x, sums, input_precision="ieee")


@triton.jit
def dot_then_scale(sums, w, x, scale, W: tl.constexpr, X: tl.constexpr):
    """Multiplies the exact codes, then scales in FP32, so no scale rounds or overflows a value.

    Each tile starts from zero, so an FP8 accumulator cannot drift, nor an INT32 one overflow. Were
    this a plain addition, Triton would fold it back into the dot where the scale is 1.
    """
    return tl.fma(tl.dot(w, x, input_precision="ieee").to(tl.float32), scale, sums)


@triton.jit
def block_scaled_dot(sums, w, x, scale, W: tl.constexpr, X: tl.constexpr):
    """Each of `w` and `x` is the bytes of a tile's codes and of its scales."""
    SCALE: tl.constexpr = tl.uint8 if W.scale == "e8m0" else tl.float8e4nv
    w_codes, w_scales = w[0].to(tl.uint8, bitcast=True), w[1].to(SCALE, bitcast=True)
    x_codes, x_scales = x[0].to(tl.uint8, bitcast=True), x[1].to(SCALE, bitcast=True)
    W_ELEMENT: tl.constexpr = W.dot_element
    X_ELEMENT: tl.constexpr = X.dot_element
    return tl.dot_scaled(w_codes, w_scales, W_ELEMENT, x_codes, x_scales, X_ELEMENT, sums)


@triton.jit
def _peel(values, IS_LAST: tl.constexpr):
    """The nearest BF16 numbers, and what they leave over."""
    if IS_LAST:
        piece = values
    else:  # rounding as integers is several times as fast as converting there and back
        values = values.to(tl.float32)
        piece = ((values.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(
            tl.float32, bitcast=True
        )
    return piece.to(tl.bfloat16), values - piece


@triton.jit
def dot_in_pieces(sums, w, x, scale, W: tl.constexpr, X: tl.constexpr):
    """For values too fine for BF16, each of which is a sum of BF16 pieces.

    A piece is 2^-8 of the one before, so the products of two late pieces are left out.
    """
    W_PIECES: tl.constexpr = W.pieces
    X_PIECES: tl.constexpr = X.pieces
    product = tl.zeros_like(sums)
    for i in tl.static_range(W_PIECES):
        w_piece, w = _peel(w, i == W_PIECES - 1)
        x_rest = x
        for j in tl.static_range(X_PIECES):
            x_piece, x_rest = _peel(x_rest, j == X_PIECES - 1)
            if i + j < W_PIECES or i + j < X_PIECES:
                product = tl.dot(w_piece, x_piece, product)
    return tl.fma(product, scale, sums)
