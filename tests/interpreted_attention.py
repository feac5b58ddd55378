"""Runs the attention ops and `rope` in Triton's interpreter, with no GPU.

It is too slow for the suite: TRITON_INTERPRET=1 python tests/interpreted_attention.py
"""

import dataclasses

import torch
from triton.runtime import interpreter

import interpreted
import scalemul as sm
from attention_calls import CROSS, DECODE, EXTEND, PREFILL, ROW, make_call, with_nan_around
from attention_oracle import assert_attention
from rotating import BF16, FP16, MERGES, ROPES, assert_merged, assert_rope
from scalemul._ops import attention_eager, merge_eager, rope_eager

SEQUENCES = [(19, 19), (0, 0), (1, 1), (7, 45), (9, 3)]
CALLS = [
    (PREFILL, SEQUENCES, {"tokens": 75}),
    (CROSS, SEQUENCES, {"causal": False, "window": 5, "sinks": True}),
    (EXTEND, SEQUENCES, {"cache": ROW, "page_size": 5, "logit_cap": 2.0}),
    (DECODE, [(1, 530), (1, 0), (1, 3)], {"cache": ROW, "sinks": True}),
]


def rounding_well(case):
    """The interpreter truncates to BF16."""
    return dataclasses.replace(case, dtype=FP16) if case.dtype == BF16 else case


if __name__ == "__main__":
    interpreted.set_up()
    interpreter._implicit_cvt = lambda argument: argument  # constants in tuples must stay so
    for module in (attention_eager, merge_eager, rope_eager):
        module.as_target = lambda device: sm.Target("gfx950")
    torch.manual_seed(0)
    with sm.kernel_override("triton"):
        for mode, sequences, options in CALLS:
            call = make_call(mode, sequences, dtype=FP16, dim=64, group=3, kv_heads=1, **options)
            assert_attention(with_nan_around(call).run(), call)
            print(f"right: {mode}")
        for case in ROPES:
            assert_rope(rounding_well(case).arguments("cpu"))
            print(f"right: {case}")
        for case in MERGES:
            operands = rounding_well(case).operands("cpu")
            assert_merged(sm.merge_attention(*operands), *operands)
            print(f"right: {case}")
