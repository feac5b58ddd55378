"""Runs the cases of `rope` and `merge_attention` in Triton's interpreter, with no GPU.

It is too slow for the suite: TRITON_INTERPRET=1 python tests/interpreted_rope.py
"""

import dataclasses

import torch
from triton.runtime import interpreter

import interpreted
import scalemul as sm
from rotating import BF16, FP16, MERGES, ROPES, assert_merged, assert_rope
from scalemul._ops import merge_eager, rope_eager


def rounding_well(case):
    """The interpreter truncates to BF16."""
    return dataclasses.replace(case, dtype=FP16) if case.dtype == BF16 else case


if __name__ == "__main__":
    interpreted.set_up()
    interpreter._implicit_cvt = lambda argument: argument  # constants in tuples must stay so
    merge_eager.as_target = rope_eager.as_target = lambda device: sm.Target("gfx950")
    torch.manual_seed(0)
    with sm.kernel_override("triton"):
        for case in ROPES:
            assert_rope(rounding_well(case).arguments("cpu"))
            print(f"right: {case}")
        for case in MERGES:
            operands = rounding_well(case).operands("cpu")
            assert_merged(sm.merge_attention(*operands), *operands)
            print(f"right: {case}")
