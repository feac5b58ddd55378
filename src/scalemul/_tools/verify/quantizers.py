"""The device's quantizers against the CPU's, bit for bit."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from scalemul._formats.tensor_format import NAMED_FORMATS, TensorFormat, as_format, formats_named
from scalemul._ops.quantize import quantize, quantize_activations
from scalemul._qtensor import QTensor
from scalemul._targets import Target
from scalemul._targets.fp8_types import format_on
from scalemul._tools.bench.case import describe
from scalemul._tools.verify.cases import View
from scalemul._tools.verify.claims import QUANTIZE, Scope
from scalemul._tools.verify.guarded import guarded
from scalemul._tools.verify.operands import AROUND_INPUTS
from scalemul._tools.verify.oracle import KernelFaultError, first_of

ROWS, COLUMNS = 272, 336
_OTHER_ELEMENTS = ("e5m2[1x128]", "e4m3fnuz[128x128]", "e5m2fnuz[row]")


@dataclass(frozen=True)
class QuantizerCase:
    """Each changes several things at once, since each may cost a compile."""

    name: str
    dtype: torch.dtype = torch.bfloat16
    view: View = "whole"
    dim: int | tuple[int, int] = -1
    is_static: bool = False
    power_of_two: bool = False
    is_finite: bool = True
    is_for_act: bool = False


CASES = (
    QuantizerCase("along rows"),
    QuantizerCase("NaN and Inf", is_finite=False),
    QuantizerCase("along columns", torch.float16, "slice", dim=-2),
    QuantizerCase("both orientations", dim=(-1, -2)),
    QuantizerCase("static scale", torch.float32, is_static=True),
    QuantizerCase("power of two", view="odd", power_of_two=True),
    QuantizerCase("activations", is_finite=False, is_for_act=True),
)


def formats_in(scope: Scope, target: Target) -> list[TensorFormat]:
    """A run for a kernel, a role or an instruction leaves them out, unless it names their op."""
    is_for_products = scope.ops or scope.kernels or scope.a or scope.b or scope.instruction
    if is_for_products and QUANTIZE not in scope.ops:
        return []
    if scope.formats:
        formats = [each for name in scope.formats for each in sorted(formats_named(name), key=str)]
    else:
        formats = [format_on(name, target) for name in NAMED_FORMATS]
        formats += map(as_format, _OTHER_ELEMENTS)
    return [format for format in dict.fromkeys(formats) if format.scale]


def fault_in(format: TensorFormat, case: QuantizerCase, device: torch.device) -> str | None:
    try:
        _check(format, case, device)
    except KernelFaultError as fault:
        return str(fault)
    except Exception as error:
        return describe(error)
    return None


def _check(format: TensorFormat, case: QuantizerCase, device: torch.device) -> None:
    values = _values(case.is_finite).to(case.dtype)
    before = guarded(ROWS, COLUMNS, case.dtype, case.view)
    before.buffer.fill_(AROUND_INPUTS)
    before.write(values)
    # A static scale is a third of what would fit, so that values saturate.
    scale = quantize(values, format).scale.clamp_min(2.0**-60) / 3 if case.is_static else None
    placed = before.copied_to(device)
    results = _quantized(placed.matrix, format, case, scale)
    for found, expected in zip(results, _quantized(values, format, case, scale), strict=True):
        _compare(found, expected)
    if not torch.equal(placed.buffer.cpu(), before.buffer):
        raise KernelFaultError("it wrote in or around its input")


def _quantized(
    t: Tensor, format: TensorFormat, case: QuantizerCase, scale: Tensor | None
) -> Iterator[QTensor]:
    if case.is_for_act:
        return iter([quantize_activations(t, format).to("cpu")])
    given: Any = None if scale is None else scale.to(t.device)
    result = quantize(t, format, dim=case.dim, scale=given, power_of_two=case.power_of_two)
    return (q.to("cpu") for q in (result if isinstance(result, tuple) else [result]))


def _compare(found: QTensor, expected: QTensor) -> None:
    """One NaN is as good as another, and so is any code under a scale that is not finite."""
    same_scales = found.scale.view(torch.int32) == expected.scale.view(torch.int32)
    same_scales |= found.scale.isnan() & expected.scale.isnan()
    _refuse_differences("scale", found.scale, expected.scale, same_scales)
    codes, right = found.data.view(torch.uint8), expected.data.view(torch.uint8)
    _refuse_differences("code", codes, right, (codes == right) | ~expected.dequantize().isfinite())


def _refuse_differences(part: str, found: Tensor, expected: Tensor, is_same: Tensor) -> None:
    if count := int((~is_same).sum()):
        at = first_of(~is_same)
        raise KernelFaultError(
            f"{count} of {found.numel()} {part}s differ from the CPU's; {part}{list(at)} is "
            f"{found[at].item()}; expected {expected[at].item()}"
        )


@functools.cache
def _values(is_finite: bool) -> Tensor:
    """Rows and columns of many sizes, a block of zeros, and eighths, among which are ties."""
    generator = Generator().manual_seed(0)
    down, across = torch.arange(ROWS)[:, None], torch.arange(COLUMNS)
    values = torch.randn(ROWS, COLUMNS, generator=generator)
    values *= 2.0 ** (down % 11 + across // 16 % 7 - 12)
    values[:128, :128] = 0
    values[5], values[:, 5] = 0, 0
    eighths = torch.randint(-127, 128, (128, 128), generator=generator) / 8
    eighths.fill_diagonal_(56)  # the largest FP8 codes are 7 times a power of two
    values[128:256, 128:256] = eighths
    if not is_finite:
        values[0, -1], values[260, 0] = torch.nan, -torch.inf
    return values
