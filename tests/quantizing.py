"""Inputs that are hard to quantize, and an oracle that shares no code with the library."""

import itertools
import math

import torch

from oracle import E2M1, VALUES, assert_same_bits, make_tensor

TINY = 2.0**-126
PEAK_CODES = {
    "e2m1": 6,
    "e4m3": 448,
    "e5m2": 57344,
    "e4m3fnuz": 448,
    "e5m2fnuz": 57344,
    "int8": 127,
}


def grid_of(element):
    """The element's values from 0 up, which are also its codes in order."""
    values = E2M1[:8].double() if element == "e2m1" else VALUES[element][:128]
    return values[values.isfinite()]


def nearest_codes(values, element):
    """By search in the oracle's table. A tie goes to the even code."""
    table = grid_of(element)
    size = values.double().abs().clamp_max(table[-1]).contiguous()
    above = torch.searchsorted(table, size).clamp_min(1)
    middle = (table[above - 1] + table[above]) / 2
    code = above - ((size < middle) | (size == middle) & (above % 2 == 1)).long()
    if element == "int8":
        return torch.where(values < 0, -code, code).to(torch.uint8)
    is_signed = values.signbit() & ((code > 0) | (not element.endswith("fnuz")))
    return (code + (8 if element == "e2m1" else 128) * is_signed).to(torch.uint8)


def expected_scale(peak, element, given, power_of_two):
    if given is not None:
        scale = max(given, TINY) if 0 <= given < math.inf else math.nan
    elif math.isfinite(peak):
        scale = torch.tensor(peak / PEAK_CODES[element], dtype=torch.float32).item()
        scale = max(scale, TINY) * (2 if element.endswith("fnuz") else 1)
    else:
        scale = math.nan
    if power_of_two and math.isfinite(scale):
        scale = 2.0 ** math.ceil(math.log2(scale))
    return scale if scale < 2.0**128 else math.nan


def assert_quantizes(q, t, given=None, power_of_two=False):
    """`q` is the matrix `t`, quantized under its own peaks or under the scales `given`."""
    assert (q.shape, q.scale.dtype, q.device) == (t.shape, torch.float32, t.device)
    t, element = t.detach().double().cpu(), q.format.element
    rows, columns = (side or size for side, size in zip(q.format.scale.block, t.shape, strict=True))
    scales = torch.empty(math.ceil(t.shape[0] / rows), math.ceil(t.shape[1] / columns))
    given = None if given is None else torch.as_tensor(given).float().cpu().expand(scales.shape)
    divisors = torch.empty_like(t)
    for i, j in itertools.product(*map(range, scales.shape)):
        block = slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
        peak, static = t[block].abs().max().item(), None if given is None else given[i, j].item()
        divisors[block] = scale = expected_scale(peak, element, static, power_of_two)
        scales[i, j] = scale if math.isfinite(peak) else math.nan
    assert_same_bits(q.scale, scales)
    quotients = (t / divisors).float().where(t.isfinite() & divisors.isfinite(), 0)
    assert_same_bits(q.data.view(torch.uint8), nearest_codes(quotients, element))


def assert_same(q, expected):
    """The same format, bits and strides."""
    assert (q.format, q.scale_layout) == (expected.format, expected.scale_layout)
    for part, other in zip(q._parts, expected._parts, strict=True):
        assert part.stride() == other.stride()
        assert_same_bits(part, other)


def hard_values(shape, dtype):
    """Magnitudes over all of the dtype's range, zeros of both signs, and a few NaN and Inf."""
    rows, columns = shape[-2:]
    low, high = (-28, 13) if dtype == torch.float16 else (-152, 124)
    exponents = torch.linspace(low, high, rows, dtype=torch.float64)[:, None]
    exponents = exponents - torch.arange(columns) // 48 % 5
    t = (make_tensor(shape, dtype=torch.float64) * 2.0**exponents).to(dtype)
    t[..., ::7, ::5] *= 0
    if rows > 2:
        first = t[(0,) * (t.ndim - 2)]
        first[1, 0], first[rows // 2, -1], first[-1, columns // 2] = math.inf, -math.inf, math.nan
    return t


def near_ties(element, rows):
    """Rows with a peak and, for the scale that it gives, the FP32 values around every tie."""
    table = grid_of(element)
    middles = (table[:-1] + table[1:]) / 2
    largest = PEAK_CODES[element] / (2 if element.endswith("fnuz") else 1)
    peaks = (2.0 ** torch.linspace(-118, 127.9, rows, dtype=torch.float64)).float()[:, None]
    ties = (middles[middles < largest] * (peaks.double() / largest).float()).float()
    t = torch.cat([peaks, ties, ties.nextafter(peaks), ties.nextafter(0 * peaks)], 1)
    return torch.cat([t, -t], 1)


def fp32(values):
    """Rounded to 24 bits, with float64's range."""
    fraction, exponent = values.frexp()
    return fraction.float().double() * 2.0 ** exponent.double()


def expected_exponent(peak, element, rule):
    largest, precision = PEAK_CODES[element], int(element[3]) + 1
    if peak == 0:
        return -127
    fraction, exponent = math.frexp(peak)
    exponent -= math.frexp(largest)[1]
    if rule == "round_up":
        exponent += peak > largest * 2.0**exponent
    elif rule == "even":
        exponent += round(fraction * 2**precision) == 2**precision
    return max(exponent, -127)


def assert_microscales(q, t, rule="round_up", given=None):
    """`q` is the matrix `t`, quantized along its rows, with linear scales."""
    assert (q.shape, q.device) == (t.shape, t.device)
    t, element, side = t.detach().double().cpu(), q.format.element, q.format.scale.block[1]
    peaks = torch.stack([block.abs().amax(1) for block in t.split(side, 1)], 1)
    is_sound, peaks = peaks.isfinite(), peaks.nan_to_num(0, 0)
    if q.global_scale is None:
        exponents = peaks.apply_(lambda peak: expected_exponent(peak, element, rule))
        scales, divisors = (exponents + 127).where(is_sound, 0xFF), 2.0**exponents
    else:
        whole = t.nan_to_num(0, 0, 0).abs().max() / 2688 if given is None else torch.tensor(given)
        whole = whole.float().clamp_min(TINY)
        assert_same_bits(q.global_scale, whole)
        whole = whole.double()
        codes = nearest_codes(fp32(peaks / fp32(6 * whole)), "e4m3").clamp_min(1)
        scales, divisors = codes.where(is_sound, 0x7F), fp32(VALUES["e4m3"][codes.long()] * whole)
    assert_same_bits(q.scale.view(torch.uint8), scales.to(torch.uint8))
    divisors = divisors.where(is_sound, math.nan).repeat_interleave(side, 1)[:, : t.shape[1]]
    codes = nearest_codes(fp32(t / divisors).where(divisors.isfinite(), 0), element)
    if element == "e2m1":
        codes = codes[:, ::2] + 16 * codes[:, 1::2]
    assert_same_bits(q.data.view(torch.uint8), codes)


def around(values):
    """Each FP32 value and its two neighbours."""
    return torch.stack([values.nextafter(0 * values), values, values.nextafter(2 * values)], -1)


def ties_in_blocks(element, side, units):
    """For each of `units`, a row of blocks with the largest code and values around every tie."""
    table = grid_of(element)
    units = units.double()[:, None]
    ties = around(((table[:-1] + table[1:]) / 2 * units).float()).flatten(1)
    ties = torch.cat([ties, -ties], 1)
    ties = torch.nn.functional.pad(ties, (0, -ties.shape[1] % (side - 1))).unflatten(
        1, (-1, side - 1)
    )
    peaks = (table[-1] * units).float()[..., None].expand(-1, ties.shape[1], 1)
    return torch.cat([peaks, ties], 2).flatten(1)


def nvfp4_ties(whole):
    """Under this global scale: ties of the codes for every block scale, then ties of the scales."""
    scales, whole = grid_of("e4m3"), torch.tensor(whole).double()
    t = ties_in_blocks("e2m1", 16, fp32(scales[1:] * whole))
    peaks = around(((scales[:-1] + scales[1:]) / 2 * fp32(6 * whole)).float())
    return torch.cat([t, peaks.repeat_interleave(16, 1)], 1)
