"""Weights in every format and layout, and a CPU kernel that reads the prepared one."""

import scalemul as sm
from oracle import MICROSCALED, assert_same_bits, make_microscaled, values_of
from routes import make_quantized
from scalemul._qtensor.repacked import prepared

PREPARABLE = ["e4m3_block", "int8_row", "mxfp8", "mxfp4", "nvfp4"]


def make_stored(n, k, name, device="cpu", seed=0):
    """`name` is a microscaled format, or an element and a granularity."""
    make = make_microscaled if name in MICROSCALED else make_quantized
    return make(n, k, name, device, seed)


def laid_out(q, layout):
    return prepared(q) if layout == "prepared" else q.with_scale_layout(layout)


def is_prepared(q):
    return repr(q).endswith("prepared)")


def assert_same_parts(actual, expected):
    assert (actual.format, actual.shape) == (expected.format, expected.shape)
    assert_same_bits(actual.data, expected.data)
    assert_same_bits(actual.scale, expected.scale)
    if expected.global_scale is None:
        assert actual.global_scale is None
    else:
        assert_same_bits(actual.global_scale, expected.global_scale)


def reading_kernel(**changes):
    """Like the tuned ones, it takes 16-bit activations, and the layout only the right way round."""

    def launch(a, b, bias, out):
        out.copy_(values_of(a) @ values_of(b).T + (0 if bias is None else bias.double()))

    weights = ["fp8_block", "e4m3fnuz[128x128]", "int8_row", *MICROSCALED]
    fields = {
        "name": "reader",
        "op": "matmul",
        "signatures": sm.format_signatures(a=["bf16", "fp16"], b=weights),
        "traits": {"backends": "other", "contiguous_rows": True},
        "build": lambda *_: launch,
        "_reads_packing": lambda problem, role: problem.b.packing == "prepared",
    }
    return sm.KernelSpec(**fields | changes)
