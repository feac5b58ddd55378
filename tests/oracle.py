"""The float64 oracle and the accuracy contract. It shares no arithmetic with the library.

Test data is drawn on the CPU from a seed, so every device sees the same numbers.
"""

import math

import torch

import scalemul as sm

FP8_DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2fnuz": torch.float8_e5m2fnuz,
}

CODE_DTYPES = FP8_DTYPES | {"int8": torch.int8}
GRANULARITIES = {"tensor": (None, None), "row": (1, None), "group": (1, 128), "block": (128, 128)}


def _decode(element, code):
    if element == "int8":
        return code - 256 * (code > 127)
    is_fnuz, bits = element.endswith("fnuz"), int(element[3])
    bias = 2 ** (6 - bits) - 1 + is_fnuz
    exponent, mantissa = divmod(code & 127, 2**bits)
    magnitude = (2**bits * (exponent > 0) + mantissa) * 2.0 ** (max(exponent, 1) - bias - bits)
    if (is_fnuz and code == 128) or (element == "e4m3" and code & 127 == 127):
        return math.nan
    if element == "e5m2" and exponent == 31:
        magnitude = math.nan if mantissa else math.inf
    return -magnitude if code >> 7 else magnitude


VALUES = {
    element: torch.tensor([_decode(element, code) for code in range(256)], dtype=torch.float64)
    for element in CODE_DTYPES
}


def finite_codes(element):
    return torch.arange(256)[VALUES[element].isfinite()].to(torch.uint8)


E4M3, FINITE_CODES = VALUES["e4m3"], finite_codes("e4m3")


def block_format(rows, columns, element="e4m3"):
    return sm.TensorFormat(element, sm.ScaleFormat((rows, columns)))


def make_tensor(shape, device="cpu", dtype=torch.bfloat16, seed=1):
    """Standard normal values, for activations, a bias or a dense weight."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(dtype).to(device)


def make_weight(n, k, device="cpu", *, block=(128, 128), seed=0, element="e4m3"):
    """Codes of both signs. Neighbouring scales are far apart, and none is a power of two."""
    generator = torch.Generator().manual_seed(seed + 1000)  # not make_tensor's numbers
    finite = VALUES[element].nan_to_num(0, 0, 0).clamp(-448, 448)
    codes = (torch.randn(n, k, generator=generator) * 100).clamp(finite.min(), finite.max())
    down, across = (
        torch.arange(math.ceil(size / side) if side else 1)
        for size, side in zip((n, k), block, strict=True)
    )
    exponents = (2 * down[:, None] + 3 * across + 3 + seed) % 7 - 13
    scale = 2.0**exponents * (1.05 + 0.4 * torch.rand(exponents.shape, generator=generator))
    data = codes.to(CODE_DTYPES[element]).to(device)
    return sm.QTensor(data, scale.to(device), block_format(*block, element))


MICROSCALED = {
    "mxfp8": ("e4m3", 32),
    "mxfp8_e5m2": ("e5m2", 32),
    "mxfp4": ("e2m1", 32),
    "nvfp4": ("e2m1", 16),
}
E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)])
E8M0 = torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [math.nan], dtype=torch.float64)


def make_microscaled(n, k, name, device="cpu", seed=0):
    """Codes of both signs, under scales unlike their neighbours'. `.T` turns the blocks."""
    generator = torch.Generator().manual_seed(seed + 2000)
    element, side = MICROSCALED[name]
    if element == "e2m1":
        data = torch.randint(256, (n, k // 2), generator=generator, dtype=torch.uint8)
    else:
        data = (
            (torch.randn(n, k, generator=generator) * 100).clamp(-448, 448).to(FP8_DTYPES[element])
        )
    steps = (2 * torch.arange(n)[:, None] + 3 * torch.arange(math.ceil(k / side)) + seed) % 7
    if name != "nvfp4":
        scale = (steps + (120 if element == "e2m1" else 114)).to(torch.uint8)
        return sm.QTensor(data.to(device), scale.to(device), name)
    codes = (steps + 8) * 8 + torch.randint(8, steps.shape, generator=generator)
    scale = codes.to(torch.uint8).view(torch.float8_e4m3fn)
    return sm.QTensor(data.to(device), scale.to(device), name, global_scale=1.3e-3 + seed * 1e-4)


def _code_values(w):
    codes = w.data.view(torch.uint8).long()
    if w.format.element != "e2m1":
        return VALUES[w.format.element].to(w.device)[codes]
    dim = -1 if w.format.scale.block[0] == 1 else -2
    pairs = torch.stack((codes % 16, codes // 16), dim)
    return E2M1.double().to(w.device)[pairs.flatten(dim - 1, dim)]


def _scale_values(w):
    if w.scale.dtype == torch.float32:
        return w.scale.double()
    table = E8M0 if w.scale.dtype == torch.float8_e8m0fnu else E4M3
    scale = table.to(w.device)[w.scale.view(torch.uint8).long()]
    return scale if w.global_scale is None else scale * w.global_scale.double()[..., None, None]


def values_of(w):
    """The exact values of a QTensor or a Tensor, in float64. Its scales must be linear."""
    if isinstance(w, torch.Tensor):
        return w.detach().double()
    assert w.scale_layout == "linear"
    scale = _scale_values(w)
    for dim, side, offset in zip((-2, -1), w.format.scale.block, w._offset, strict=True):
        if side is not None:
            scale = scale.repeat_interleave(side, dim).narrow(dim, offset, w.shape[dim])
    return _code_values(w) * scale


# FP8 tensor cores cut each of a run's 128 products to 13 bits below the largest sum so far. That
# could lose 2^-6 of the magnitude, but only if every product but one were tiny and lost it all.
FP8_SUMMING = 2.0**-9


def _is_fp8(t):
    """The microscaled formats get no such allowance."""
    is_scaled = isinstance(t, sm.QTensor) and t.format.scale.element == "fp32"
    return is_scaled and t.format.element != "int8"


def assert_product(y, x, w, bias=None):
    """Holds `y` to the accuracy contract for `x @ w.T + bias`. Each is a QTensor or a Tensor."""
    n, k = w.shape
    assert y.shape == (*x.shape[:-1], n)
    assert y.device == x.device
    inputs, weights = values_of(x), values_of(w)
    exact, magnitude = inputs @ weights.T, inputs.abs() @ weights.abs().T
    if bias is not None:
        exact, magnitude = exact + values_of(bias), magnitude + values_of(bias).abs()
    error = (values_of(y) - exact).abs()

    # The worst case of K FP32 additions that truncate, as tensor cores do, and a few more for the
    # scales and the bias; then one rounding to the output's type.
    summing = (k + 16) * 2.0**-23 * magnitude
    if y.is_cuda and _is_fp8(x) and _is_fp8(w):
        summing += FP8_SUMMING * magnitude
    output = torch.finfo(y.dtype)
    bound = summing + (exact.abs() + summing).clamp_min(output.tiny) * output.eps / 2
    wrong = ~(error <= bound)  # true of a NaN too
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {y.numel()} values are wrong, up to "
            f"{tuple(wrong.nonzero()[-1].tolist())}. The first, at {at}, is {y[at].item()}; "
            f"expected {exact[at].item()} within {bound[at].item():.3g}"
        )

    dtypes = {t.dtype for t in (y, x, w, bias) if isinstance(t, torch.Tensor)}
    tolerance = 5e-3 if torch.bfloat16 in dtypes else 1e-3
    if error.norm() > tolerance * exact.norm():
        relative = float(error.norm() / exact.norm())
        raise AssertionError(f"the relative Frobenius error is {relative:.3g}, over {tolerance}")


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.itemsize]
    differing = int((actual.view(integer).cpu() != expected.view(integer).cpu()).sum())
    assert differing == 0, f"{differing} of {actual.numel()} values differ"
