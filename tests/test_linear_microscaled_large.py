"""MX and NVFP4 operands of over 2^31 bytes, and the memory that a product with one needs."""

import pytest
import torch

import scalemul as sm
from microscaling import (
    BF16,
    PREPARED,
    READERS,
    STORED,
    N,
    in_layout,
    over,
)
from oracle import assert_product, make_microscaled, make_tensor
from test_linear_large import kernels_taking, peak_bytes

K = 4096


def with_zeros_between(first, last, rows):
    """`rows` rows that start as `first` and end as `last`, under the latter's global scale."""
    parts = []
    for start, end in ((first.data, last.data), (first.scale, last.scale)):
        whole = torch.zeros(rows, end.shape[1], dtype=torch.uint8, device=end.device)
        whole[: len(start)], whole[-len(end) :] = start.view(torch.uint8), end.view(torch.uint8)
        parts.append(whole.view(end.dtype))
    return last._with_parts(*parts, last.global_scale)


def check_ends(y, ends, short):
    assert_product(y[:, :N], short, ends.narrow(0, 0, N))
    assert_product(y[:, -N:], short, ends.narrow(0, N, N))
    assert not y[:, N:-N].any()


@pytest.mark.gpu
def test_an_operand_of_over_2_to_the_31_bytes():
    """The formats and kernels take turns, so that parallel runs hold few such tensors."""
    for name in ("mxfp8", "nvfp4"):
        ends = make_microscaled(2 * N, K, name, "cuda")
        rows = 2**31 // ends.data.shape[1] + N
        long = with_zeros_between(ends.narrow(0, 0, N), ends.narrow(0, N, N), rows)
        x, short = make_tensor((13, K), "cuda"), make_microscaled(13, K, name, "cuda", seed=1)

        def fast_kernels(a, b):  # the reference would take thousands of launches
            return [kernel for kernel in kernels_taking(a, b) if kernel != "reference"]

        for layout in (STORED, PREPARED):
            w = in_layout(long, layout)
            for kernel in fast_kernels(x, w):
                check_ends(sm.linear(x, w, kernel=kernel, out_dtype=torch.float32), ends, x)
        del w
        check_ends(sm.linear(short, long, out_dtype=torch.float32), ends, short)
        check_ends(sm.linear(long, short, out_dtype=torch.float32).T, ends, short)
        del long
        torch.cuda.empty_cache()


@over(READERS, lambda case: case.device == "cuda" and (case.act, case.name) == (BF16, "mxfp4"))
def test_a_product_makes_no_copy_of_the_weight(case):
    rows = case.w(128, 8192)
    x, w = case.laid_out(case.x(8192), with_zeros_between(rows, rows, 16384))
    out = torch.empty(case.m, 16384, device=case.device)
    assert peak_bytes(case.device, lambda: case.call(x, w, out=out)) < w.nbytes / 2
    assert_product(out[:, -128:], x, rows)
