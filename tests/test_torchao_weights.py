"""A weight that torchao quantized is wrapped as `docs/migrating.md` says, with the same values."""

import pytest
import torch

import scalemul as sm
from oracle import make_tensor

ao = pytest.importorskip("torchao.quantization")
mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")

SHAPE = 128, 256


@pytest.mark.parametrize(
    ("format", "config", "granularity"),
    [
        ("fp8_row", ao.Float8WeightOnlyConfig, None),
        ("int8_row", ao.Int8WeightOnlyConfig, ao.PerRow()),
        ("int8_group", ao.Int8WeightOnlyConfig, ao.PerGroup(128)),
    ],
)
def test_8_bit_weights(format, config, granularity):
    model = torch.nn.Sequential(torch.nn.Linear(*SHAPE[::-1], dtype=torch.bfloat16))
    ao.quantize_(model, config(granularity=granularity, set_inductor_config=False))
    theirs = model[0].weight
    ours = sm.QTensor(theirs.qdata, theirs.scale, format)
    assert torch.equal(ours.dequantize(), theirs.dequantize(torch.float32))


@pytest.mark.parametrize(
    ("format", "element"), [("mxfp8", torch.float8_e4m3fn), ("mxfp4", torch.float4_e2m1fn_x2)]
)
def test_mx_weights(format, element):
    theirs = mx.MXTensor.to_mx(make_tensor(SHAPE), element, is_swizzled_scales=True)
    ours = sm.QTensor(theirs.qdata, theirs.scale, format, scale_layout="swizzled")
    assert torch.equal(ours.dequantize(), theirs.dequantize(torch.float32))


def test_nvfp4_weights():
    weight = make_tensor(SHAPE)
    scale = nv.per_tensor_amax_to_scale(weight.abs().max())
    theirs = nv.NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=scale, is_swizzled_scales=True)
    parts = theirs.qdata, theirs.scale, "nvfp4"
    ours = sm.QTensor(*parts, global_scale=theirs.per_tensor_scale, scale_layout="swizzled")
    # torchao rounds twice: the two scales' product, and then the value.
    exact = ours.dequantize(torch.float64)
    torch.testing.assert_close(
        theirs.dequantize(torch.float32).double(), exact, rtol=2**-23, atol=0
    )
