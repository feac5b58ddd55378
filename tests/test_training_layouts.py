"""MXFP8 in the three products of training a linear layer: X @ W.T, dY @ W and dY.T @ X."""

import pytest
import torch

import scalemul as sm
from oracle import assert_product, make_tensor
from scalemul._selection.layout_names import LAYOUTS
from scalemul._targets.table import GPUS

N, K = 160, 224


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", GPUS)
def test_a_gpu_kernel_takes_each_product_on_every_target(name, layout):
    target = sm.Target(name, cublaslt="13.1")  # too old for a backward product on sm_120
    for tokens in (1, 17, 4096):
        sizes = {
            "m": 4096,
            "n": 4096,
            "k": 4096,
            "k" if layout == "weight_gradient" else "m": tokens,
        }
        for a in ("mxfp8", "mxfp8_e5m2"):
            explained = sm.explain("matmul", target=target, a=a, b="mxfp8", layout=layout, **sizes)
            assert explained.kernel != "reference", explained
            if name == "sm_90" and tokens == 4096:
                assert explained.kernel == "cuda_widened"


def uneven(shape, device, seed):
    """Magnitudes differ along both axes, so a block along the wrong one would show."""
    down, across = (2.0 ** (torch.arange(size) // 8 * 3 % 7) for size in shape)
    return (make_tensor(shape, seed=seed) * down[:, None] / across).bfloat16().to(device)


def by_dim(t, name, dim):
    return sm.quantize(t, name, dim=dim)


def row_major(t, name, dim):
    """As TransformerEngine holds it: the data keeps t's order, whichever way its blocks run."""
    q = sm.quantize(t, name, dim=dim)
    format = sm.TensorFormat(
        q.format.element, sm.ScaleFormat((32, 1) if dim == 0 else (1, 32), "e8m0")
    )
    return sm.QTensor(q.data.contiguous(), q.scale.view(torch.uint8).contiguous(), format)


@pytest.mark.parametrize("quantize", [by_dim, row_major])
@pytest.mark.parametrize(("m", "gradient"), [(1, "mxfp8"), (17, "mxfp8"), (160, "mxfp8_e5m2")])
def test_the_three_products(m, gradient, quantize, device):
    x, w, dy = (uneven(shape, device, i) for i, shape in enumerate([(m, K), (N, K), (m, N)]))
    products = [
        (quantize(x, "mxfp8", 1), quantize(w, "mxfp8", 1).T, x, w.T),
        (quantize(dy, gradient, 1), quantize(w, "mxfp8", 0), dy, w),
        (quantize(dy, gradient, 0).T, quantize(x, "mxfp8", 0), dy.T, x),
    ]
    for a, b, left, right in products:
        assert (a.format.scale.block, b.format.scale.block) == ((1, 32), (32, 1))
        y, unquantized = sm.matmul(a, b), left.double() @ right.double()
        assert_product(y, a, b.T)
        # Rounding moves a factor by at most 2^-3 in e5m2 and 2^-4 in e4m3.
        assert (y - unquantized).norm() < (2**-3 + 2**-4) * unquantized.norm()
