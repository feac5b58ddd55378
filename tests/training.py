"""What a layer's three products should be, under recipes that are spelled out again here."""

import pytest
import torch

import scalemul as sm
from oracle import assert_product, make_tensor, values_of

# The formats of the activations, the weight and the gradient; and whether scales are powers of two.
RECIPES = {
    "fp8_tensor": ("fp8_tensor", "fp8_tensor", "e5m2[tensor]", False),
    "fp8_row": ("fp8_row", "fp8_row", "fp8_row", True),
    "fp8_block": ("fp8_group", "fp8_block", "fp8_group", True),
    "mxfp8": ("mxfp8", "mxfp8", "mxfp8", False),
}
every_recipe = pytest.mark.parametrize("recipe", RECIPES)
N, K = 160, 288
BF16 = torch.bfloat16


def uneven(shape, device, seed, dtype=BF16):
    """Magnitudes differ along both axes, so a block along the wrong one would show."""
    down, across = (2.0 ** (torch.arange(size) // 8 * 3 % 7) for size in shape[-2:])
    return (make_tensor(shape, seed=seed) * down[:, None] / across / 8).to(device, dtype)


def make_layer(recipe, device, *, groups=None, n=N, k=K, dtype=BF16, **options):
    sizes, kind = (
        ((k, n), sm.nn.Linear) if groups is None else ((groups, k, n), sm.nn.GroupedLinear)
    )
    layer = kind(*sizes, device=device, dtype=dtype, recipe=recipe, **options)
    with torch.no_grad():
        layer.weight.copy_(uneven(layer.weight.shape, device, 2, dtype) / 16)
    return layer


def make_batch(layer, m, dtype=None):
    """The input, and the gradient that comes back."""
    device, dtype = layer.weight.device, dtype or layer.weight.dtype
    x = uneven((m, layer.in_features), device, 1, dtype).requires_grad_()
    return x, uneven((m, layer.out_features), device, 3, dtype)


def passes(layer, x, dy, *offsets, call=None):
    """The result, and the gradients of x and of each parameter."""
    y = (layer if call is None else call)(x, *offsets)
    return y.detach(), *torch.autograd.grad(y, (x, *layer.parameters()), dy)


def operands(recipe, x, w, dy):
    """(a, b) for each product a @ b.T. Each is quantized on a CPU, along the summed axis."""
    *formats, power_of_two = RECIPES[recipe]

    def both(t, format):
        along, down = (
            sm.quantize(each, format, power_of_two=power_of_two).to(t.device)
            for each in (t.detach().cpu(), t.detach().cpu().mT)
        )
        return along, down

    x, w, dy = map(both, (x, w, dy), formats)
    return (x[0], w[0]), (dy[0], w[1]), (dy[1], x[1])


def assert_passes(layer, x, dy, found):
    """Holds each of a dense layer's products to the accuracy contract."""
    (y, dx, dw, *db), bias = found, layer.bias
    x, dy, y, dx = (t.reshape(-1, t.shape[-1]) for t in (x, dy, y, dx))
    forward, for_x, for_weight = operands(layer.recipe, x, layer.weight, dy)
    assert_product(y, *forward, None if bias is None else bias.to(y.dtype))
    for gradient, pair in ((dx, for_x), (dw, for_weight)):
        assert torch.equal(gradient.to(y.dtype), gradient)  # under autocast it is widened
        assert_product(gradient.to(y.dtype), *pair)
    if bias is not None:
        exact, size = values_of(dy).sum(0), values_of(dy).abs().sum(0)
        assert (db[0] - exact).norm() <= torch.finfo(y.dtype).eps * size.norm()


def saved_bytes(layer, *inputs):
    """What autograd holds after a forward pass, beside the parameters."""
    held = {}

    def pack(t):
        held[t.untyped_storage().data_ptr()] = t.untyped_storage().nbytes()
        return t

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        layer(*inputs)
    parameters = {p.untyped_storage().data_ptr() for p in layer.parameters()}
    return sum(size for address, size in held.items() if address not in parameters)
