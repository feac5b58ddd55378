"""The device's quantizers against the CPU's, bit for bit, and their codes against float64."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from scalemul._formats.microscaling import scale_values
from scalemul._formats.tensor_format import (
    NAMED_FORMATS,
    TensorFormat,
    as_format,
    formats_named,
    has_global_scale,
    is_microscaled,
    long_axis,
)
from scalemul._kernels.quantize import bound
from scalemul._kernels.quantize.recipe import Recipe
from scalemul._ops import quantize_eager
from scalemul._ops.quantize import quantize, quantize_activations
from scalemul._qtensor import QTensor
from scalemul._targets import Target
from scalemul._targets.fp8_types import format_on
from scalemul._tools.verify.cases import View
from scalemul._tools.verify.claims import QUANTIZE, Scope
from scalemul._tools.verify.codes import code_values
from scalemul._tools.verify.faults import KernelFaultError, reason_for
from scalemul._tools.verify.guarded import Guarded, guarded
from scalemul._tools.verify.matrix import matrix_of
from scalemul._tools.verify.oracle import check_each, first_of, scales_of, values_of
from scalemul._tools.verify.placed import AROUND_INPUTS, UNWRITTEN
from scalemul._tools.verify.trial import check_guards

FP32_ERROR = 2.0**-21  # in a quotient, and in a product of two scales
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
    scale_rule: str | None = None  # which MX takes in place of a static or power-of-two scale
    scale_layout: str = "linear"  # of MX and NVFP4
    shape: tuple[int, ...] = (272, 336)
    seed: int = 0


CASES = (
    QuantizerCase("along rows"),
    QuantizerCase("NaN and Inf", is_finite=False),
    QuantizerCase("along columns", torch.float16, "slice", dim=-2),
    QuantizerCase("both orientations", dim=(-1, -2), scale_layout="swizzled"),
    QuantizerCase("static scale", torch.float32, is_static=True, scale_rule="floor"),
    QuantizerCase(
        "power of two", view="odd", power_of_two=True, scale_rule="even", scale_layout="swizzled"
    ),
    QuantizerCase("activations", is_finite=False, is_for_act=True),
)


def formats_in(scope: Scope, target: Target) -> list[TensorFormat]:
    """A run for a kernel, a role or an instruction leaves them out, unless it names their op."""
    is_for_products = scope.ops or scope.kernels or scope.by_role or scope.instruction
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
        check(format, case, device)
    except Exception as error:
        return reason_for(error)
    return None


def check(format: TensorFormat, case: QuantizerCase, device: torch.device) -> None:
    values = _values(case).to(case.dtype)
    before = guarded(case.shape, case.dtype, case.view)
    before.buffer.fill_(AROUND_INPUTS)
    before.write(values)
    options, placed = _options(values, format, case), before.copied_to(device)
    expected = _quantized(values, format, case, options)
    for call in (_quantized, _quantized_amid_guards):
        for found, right in zip(call(placed.matrix, format, case, options), expected, strict=True):
            _compare(found, right)
        if not torch.equal(placed.buffer.cpu(), before.buffer):
            raise KernelFaultError("it wrote in or around its input")
    for q in expected:
        _check_codes_are_nearest(q, values)


def _options(values: Tensor, format: TensorFormat, case: QuantizerCase) -> dict[str, Any]:
    """A static scale is a third of what would fit, so that values saturate."""
    if has_global_scale(format):
        whole = quantize(values, format)._parts[2] / 3 if case.is_static else None
        return {"global_scale": whole, "scale_layout": case.scale_layout}
    if is_microscaled(format):
        return {"scale_rule": case.scale_rule, "scale_layout": case.scale_layout}
    scale = quantize(values, format).scale.clamp_min(2.0**-60) / 3 if case.is_static else None
    return {"scale": scale, "power_of_two": case.power_of_two}


def _is_for_act(format: TensorFormat, case: QuantizerCase) -> bool:
    return case.is_for_act and not (is_microscaled(format) and long_axis(format) == -2)


def _quantized(
    t: Tensor, format: TensorFormat, case: QuantizerCase, options: dict[str, Any]
) -> list[QTensor]:
    if _is_for_act(format, case):
        return [quantize_activations(t, format).to("cpu")]
    given = {name: each.to(t.device) for name, each in options.items() if isinstance(each, Tensor)}
    arguments: dict[str, Any] = {**options, **given, "dim": case.dim}
    result = quantize(t, format, **arguments)
    return [q.to("cpu") for q in (result if isinstance(result, tuple) else [result])]


def _quantized_amid_guards(
    t: Tensor, format: TensorFormat, case: QuantizerCase, options: dict[str, Any]
) -> list[QTensor]:
    """The same by the eager path, since `quantize` allocates results that have no guards."""
    dims = case.dim if isinstance(case.dim, tuple) else (case.dim,)
    rule, swizzles = options.get("scale_rule"), options.get("scale_layout") == "swizzled"
    recipe = Recipe(format, dims, options.get("power_of_two", False), is_swizzled=swizzles)
    recipe = recipe._replace(scale_rule=rule or recipe.scale_rule)
    recipe = bound.activation_recipe(format) if _is_for_act(format, case) else recipe
    scale, whole = options.get("scale"), options.get("global_scale")
    static = scale if whole is None else whole[..., None, None]
    rooms: list[Guarded] = []

    def amid_guards(part: Tensor) -> Tensor:
        size = part.untyped_storage().nbytes() // part.itemsize
        rooms.append(guarded((1, size), part.dtype, "whole").copied_to(t.device))
        rooms[-1].buffer.fill_(UNWRITTEN)
        return rooms[-1].matrix.as_strided(part.shape, part.stride())

    storages = bound.storages_of(t.shape, recipe)
    results = [
        bound.result_of(each.format, each.is_swizzled, *map(amid_guards, q._parts))
        for each, q in zip(storages, bound.allocate(t, storages), strict=True)
    ]
    quantize_eager.run(t, recipe, [] if static is None else [static.to(t.device)], results=results)
    for room in rooms:
        check_guards(room)
    return [q.to("cpu") for q in results]


def _check_codes_are_nearest(q: QTensor, values: Tensor) -> None:
    """To the quotient of each value and its scale, in float64."""
    q, element = q.with_scale_layout("linear"), q.format.element
    table = code_values(element).nan_to_num(0).abs().unique()[: -1 if element == "int8" else None]
    matrices = matrix_of(q).matrices if values.ndim == 3 else [matrix_of(q)]
    for matrix, exact in zip(matrices, values.double().view(-1, *values.shape[-2:]), strict=True):
        scale = scales_of(matrix)
        size = (exact / scale).abs().nan_to_num(0)
        above = torch.bucketize(size, table).clamp(1, len(table) - 1)
        least = torch.minimum((table[above] - size).abs(), (table[above - 1] - size).abs())
        allowed = least * scale + FP32_ERROR * exact.abs()
        check_each("value", values_of(matrix), exact, allowed, allowed.isfinite() & (scale > 0))


def _compare(found: QTensor, expected: QTensor) -> None:
    """One NaN is as good as another, and so is any code under an FP32 scale that is not finite."""
    if has_global_scale(expected.format):
        _compare_scales("global scale", found._parts[2].flatten(), expected._parts[2].flatten())
    _compare_scales("scale", scale_values(found.scale), scale_values(expected.scale))
    codes, right = found.data.view(torch.uint8), expected.data.view(torch.uint8)
    is_same = codes == right
    if not is_microscaled(expected.format):
        is_same |= ~expected.dequantize().isfinite()
    _refuse_differences("code", codes, right, is_same)


def _compare_scales(part: str, found: Tensor, expected: Tensor) -> None:
    is_same = found.view(torch.int32) == expected.view(torch.int32)
    _refuse_differences(part, found, expected, is_same | found.isnan() & expected.isnan())


def _refuse_differences(part: str, found: Tensor, expected: Tensor, is_same: Tensor) -> None:
    if count := int((~is_same).sum()):
        at = first_of(~is_same)
        raise KernelFaultError(
            f"{count} of {found.numel()} {part}s differ from the CPU's; {part}{list(at)} is "
            f"{found[at].item()}; expected {expected[at].item()}"
        )


def _values(case: QuantizerCase) -> Tensor:
    """Rows and columns of many sizes, a block of zeros, and eighths, among which are ties."""
    generator, (*_, rows, columns) = Generator().manual_seed(case.seed), case.shape
    down, across = torch.arange(rows)[:, None], torch.arange(columns)
    values = torch.randn(case.shape, generator=generator)
    values *= 2.0 ** (down % 11 + across // 16 % 7 - 12)
    values[..., : min(rows // 2, 128), :128] = 0
    values[..., 5:6, :], values[..., 5:6] = 0, 0
    eighths = values[..., 128:256, 128:256]
    eighths.copy_(torch.randint(-127, 128, eighths.shape, generator=generator) / 8)
    eighths.diagonal(0, -2, -1).fill_(56)  # the largest FP8 codes are 7 times a power of two
    if not case.is_finite:
        values[..., 0, -1], values[..., -12 % rows, 0] = torch.nan, -torch.inf
    return values
