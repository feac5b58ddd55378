"""A stack of experts in the prepared layout, and as the arguments of an op."""

import pytest
import torch

import scalemul as sm
from oracle import assert_same_bits, values_of
from preparing import PREPARABLE, assert_same_parts, is_prepared, laid_out, make_stored
from scalemul._ops.op_arguments import arguments_of, operand_of, rows_of, transposed_arguments
from scalemul._qtensor import check_intact, matrix_at
from scalemul._qtensor.repacked import prepared

E, N, K = 3, 144, 288
FORMATS = [*PREPARABLE, "e4m3_tensor", "int8_group"]


def make_experts(name, device="cpu", seed=0, n=N):
    return [make_stored(n, K, name, device, seed + g) for g in range(E)]


def stacked(experts):
    first = experts[0]
    data = torch.stack([q.data.view(torch.uint8) for q in experts]).view(first.data.dtype)
    scale = torch.stack([q.scale for q in experts])
    if first.global_scale is None:
        return sm.QTensor(data, scale, first.format)
    each = torch.stack([q.global_scale for q in experts])
    return sm.QTensor(data, scale, first.format, global_scale=each)


@pytest.mark.parametrize("name", FORMATS)
def test_each_expert_lies_as_a_prepared_weight_does(device, name):
    experts = make_experts(name, device)
    p = prepared(stacked(experts))
    check_intact(p, "w")
    for g, expert in enumerate(experts):
        for actual, expected in zip(matrix_at(p, g)._parts, prepared(expert)._parts, strict=True):
            assert_same_bits(actual, expected)
            assert actual.stride() == expected.stride()
    assert torch.equal(p.dequantize(torch.float64), torch.stack(list(map(values_of, experts))))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, layout) for name in FORMATS for layout in ("linear", "prepared")),
        ("mxfp4", "swizzled"),
        ("nvfp4", "swizzled"),
    ],
)
def test_a_stack_passes_through_the_arguments_of_an_op(name, layout):
    experts = make_experts(name)
    w = laid_out(stacked(experts), layout)
    arguments = arguments_of(w)
    for given, expected in (
        (arguments, w),
        (arguments_of(w.T), w.T),
        (transposed_arguments(arguments), w.T),
    ):
        again = operand_of(*given)
        assert again._key == expected._key
        assert_same_parts(again, expected)
        assert rows_of(given.data, given.blocks, given.kind) == expected.shape[1]
    assert is_prepared(matrix_at(w, 1)) == (layout == "prepared")
    assert torch.equal(matrix_at(w.T, 1).dequantize(torch.float64), values_of(experts[1]).T)
