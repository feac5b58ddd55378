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
def dot_in_pieces(sums, w, x, scale, W: tl.constexpr, X: tl.constexpr):
    """For values too fine for BF16. Each piece is what those before it left over, rounded.

    A piece is 2^-8 of the one before, so the products of two late pieces are left out.
    """
    W_PIECES: tl.constexpr = W.pieces
    X_PIECES: tl.constexpr = X.pieces
    product = tl.zeros_like(sums)
    for i in tl.static_range(W_PIECES):
        w_piece, x_rest = w.to(tl.bfloat16), x
        for j in tl.static_range(X_PIECES):
            x_piece = x_rest.to(tl.bfloat16)
            if i + j < W_PIECES or i + j < X_PIECES:
                product = tl.dot(w_piece, x_piece, product)
            x_rest = x_rest.to(tl.float32) - x_piece.to(tl.float32)
        w = w.to(tl.float32) - w_piece.to(tl.float32)
    return tl.fma(product, scale, sums)
