"""The oracle agrees with what is known by hand, and its checks can fail."""

import math

import pytest
import torch

from oracle import E4M3, assert_product, assert_same_bits, make_tensor, make_weight, values_of


def exact_product(dtype):
    x, w = make_tensor((70, 576), dtype=dtype), make_weight(192, 576)
    return (x.double() @ values_of(w).T).to(dtype), x, w


def test_the_table_holds_the_published_e4m3_values():
    assert E4M3[[0x00, 0x01, 0x08, 0x38, 0x7E, 0xC4]].tolist() == [0, 2**-9, 2**-6, 1, 448, -3]
    assert E4M3.isnan().nonzero().flatten().tolist() == [0x7F, 0xFF]


def test_weights_have_both_signs_and_unlike_neighbours():
    w = make_weight(1000, 1000)
    assert 0.45 < (values_of(w) < 0).double().mean() < 0.55
    for dim in (0, 1):
        assert w.scale.log2().diff(dim=dim).abs().min() > 1.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("factor", [1.02, 0, -1, math.nan, math.inf])
def test_one_wrong_value_is_caught(dtype, factor):
    y, x, w = exact_product(dtype)
    assert_product(y, x, w)
    typical = int(y[-1].abs().median(0).indices)
    y[-1, typical] *= factor
    with pytest.raises(AssertionError, match=rf"1 of 13440 values are wrong.*\(69, {typical}\)"):
        assert_product(y, x, w)


def test_a_small_error_everywhere_is_caught():
    x, w = torch.ones(1, 4096), torch.tensor([[1.0, -0.99] * 2048])
    with pytest.raises(AssertionError, match="Frobenius"):
        assert_product(x @ w.T * 1.002, x, w)


def test_a_missing_bias_is_caught():
    y, x, w = exact_product(torch.bfloat16)
    with pytest.raises(AssertionError, match="values are wrong"):
        assert_product(y, x, w, make_tensor(192))


def test_the_sign_of_zero_is_a_differing_bit():
    with pytest.raises(AssertionError, match="1 of 2 values differ"):
        assert_same_bits(torch.tensor([1.0, 0.0]), torch.tensor([1.0, -0.0]))
