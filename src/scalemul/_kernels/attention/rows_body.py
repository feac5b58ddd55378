"""Where a program's rows lie."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def band_and_place(programs_in_band):
    program, count = tl.program_id(0).to(tl.uint32), programs_in_band.to(tl.uint32)
    return (program // count).to(tl.int64), (program % count).to(tl.int32)


@triton.jit
def rows_of(band, place, tokens, heads, ROWS: tl.constexpr):
    """Each row's token and head, and whether it exists."""
    rows, count = (place * ROWS + tl.arange(0, ROWS)).to(tl.uint32), heads.to(tl.uint32)
    token = band * ROWS + (rows // count).to(tl.int64)
    return token, (rows % count).to(tl.int64), token < tokens


@triton.jit
def starts_of(pointer, strides, token, head):
    return pointer + token * strides.token + head * strides.head
