"""The quantizers against a device copy, in bytes moved a second."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NotRequired, TypedDict

import torch
from torch import Tensor

from scalemul._formats.blocks import WHOLE
from scalemul._formats.microscaling import scale_values
from scalemul._formats.tensor_format import GRANULARITIES, as_format, block_of, has_global_scale
from scalemul._ops.quantize import quantize
from scalemul._qtensor import QTensor
from scalemul._targets.fp8_types import format_on_device
from scalemul._tools.bench import timing
from scalemul._tools.bench.accuracy import WrongResultError
from scalemul._tools.bench.case import failure
from scalemul._tools.bench.settings import check_fits
from scalemul._tools.device import on_device

STANDARD_SHAPE = (8192, 8192)
BOTH = (-1, -2)
SAMPLE_ROWS = 128  # whole blocks of every variant
STATIC_SCALE = 0.01  # the largest values saturate
STATIC_GLOBAL_SCALE = 0.001  # as they do under this
PEAK = 9.0  # above every random value


class QuantizerResult(TypedDict):
    """Only one that is "ok" has figures. The rates count the input once, and what is written."""

    status: Literal["ok", "skipped", "failed", "wrong"]
    reason: NotRequired[str]
    us: NotRequired[float]
    tb_per_s: NotRequired[float]
    share_of_copy: NotRequired[float]
    share_with_rereads: NotRequired[float]  # only where the input is read again


class QuantizerReport(TypedDict):
    shape: list[int]
    copy_us: float
    copy_tb_per_s: float
    results: dict[str, QuantizerResult]


@dataclass(frozen=True)
class Variant:
    format: str
    dim: int | tuple[int, int] = -1
    is_static: bool = False
    power_of_two: bool = False
    is_swizzled: bool = False

    @property
    def name(self) -> str:
        dim = {-1: "", -2: ", dim=-2", BOTH: ", both"}[self.dim]
        options = ", static" * self.is_static + ", 2^n" * self.power_of_two
        return self.format + dim + options + ", swizzled" * self.is_swizzled

    def fits(self, shape: tuple[int, int]) -> bool:
        """4-bit codes come in pairs."""
        dims = [self.dim] if isinstance(self.dim, int) else self.dim
        return as_format(self.format).element != "e2m1" or not any(shape[dim] % 2 for dim in dims)

    @property
    def rereads(self) -> int:
        """Nothing can be encoded before its peak is known, and a tensor or column fits no tile."""
        rows, columns = block_of(as_format(self.format))
        if self.is_static or columns != WHOLE:
            return int(has_global_scale(as_format(self.format)) and not self.is_static)
        return 1 if rows == WHOLE else {-1: 0, -2: 1, BOTH: 2}[self.dim]

    def options(self, device: torch.device) -> dict[str, Any]:
        layout = "swizzled" if self.is_swizzled else "linear"
        options: dict[str, Any] = {"power_of_two": self.power_of_two, "scale_layout": layout}
        if self.is_static and has_global_scale(as_format(self.format)):
            options["global_scale"] = torch.tensor(STATIC_GLOBAL_SCALE, device=device)
        elif self.is_static:
            options["scale"] = torch.tensor(STATIC_SCALE, device=device)
        return options

    def call(self, device: torch.device) -> Callable[[Tensor], Any]:
        format, options = format_on_device(self.format, device), self.options(device)
        return lambda t: quantize(t, format, dim=self.dim, **options)


VARIANTS = (
    *(Variant(f"{family}_{each}") for family in ("fp8", "int8") for each in GRANULARITIES),
    *(Variant(f"fp8_{each}", dim) for dim in (-2, BOTH) for each in GRANULARITIES),
    Variant("fp8_tensor", is_static=True),
    Variant("fp8_group", power_of_two=True),
    Variant("fp8_group", BOTH, power_of_two=True),
    Variant("e5m2[1x128]"),
    Variant("e4m3fnuz[1x128]"),
    *(Variant(format, dim) for format in ("mxfp8", "mxfp4", "nvfp4") for dim in (-1, -2, BOTH)),
    *(Variant("nvfp4", dim, is_static=True) for dim in (-1, -2, BOTH)),
    Variant("mxfp8_e5m2"),
    Variant("mxfp8", is_swizzled=True),
    Variant("mxfp8", BOTH, is_swizzled=True),
    Variant("mxfp4", is_swizzled=True),
    Variant("nvfp4", is_static=True, is_swizzled=True),
)


def check_quantizer_memory(shape: tuple[int, int], device: torch.device) -> None:
    elements = shape[0] * shape[1]
    inputs = 2 * (timing.copy_count(2 * elements, device) + 1)
    check_fits("quantizing {}x{}".format(*shape), elements * (inputs + 4 * len(VARIANTS)), device)


def measure_quantizers(shape: tuple[int, int], device: torch.device) -> QuantizerReport:
    generator = torch.Generator(device).manual_seed(0)
    t = torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=device)
    t[-1, -1] = PEAK  # so that a sample with this corner has the scale of the whole
    inputs = [t.clone() for _ in range(timing.copy_count(t.nbytes, device))]
    results, timers, variants = {}, {}, [variant for variant in VARIANTS if variant.fits(shape)]
    with on_device(device):
        for variant in variants:
            try:
                _check(variant, t, (call := variant.call(device))(t))
                timers[variant] = timing.timer_for(call, inputs, t)
            except Exception as error:
                results[variant] = _failed(error)
        copier = timing.timer_for(torch.empty_like(t).copy_, inputs, t)
        samplers = [timer.sample for timer in (copier, *timers.values())]
        copy_us, *times = timing.interleaved_medians(samplers)
        copy_rate = 2 * t.nbytes / copy_us
        for (variant, timer), us in zip(timers.items(), times, strict=True):
            try:
                _check(variant, t, timer.output)
                results[variant] = _figures(variant, t, timer.output, us, copy_rate)
            except WrongResultError as wrong:
                results[variant] = _failed(wrong)
    return QuantizerReport(
        shape=list(shape),
        copy_us=copy_us,
        copy_tb_per_s=copy_rate / 1e6,
        results={variant.name: results[variant] for variant in variants},
    )


def _failed(error: Exception) -> QuantizerResult:
    result = failure(error)
    return QuantizerResult(status=result["status"], reason=result["reason"])


def _orientations(variant: Variant, output: Any) -> list[tuple[int, QTensor]]:
    if isinstance(variant.dim, int):
        return [(variant.dim, output)]
    return list(zip(variant.dim, output, strict=True))


def _check(variant: Variant, t: Tensor, output: Any) -> None:
    """Compares the first and the last rows of blocks with the CPU's, bit for bit."""
    for dim, found in _orientations(variant, output):
        source, q = (t, found._standard()) if dim == -1 else (t.T, found._standard().T)
        rows = torch.arange(len(source))
        bands = rows // SAMPLE_ROWS
        rows = rows[(bands == 0) | (bands == bands[-1])]
        blocks = (rows // block_of(q.format)[0]).unique()
        format = format_on_device(variant.format, t.device)
        exact = quantize(source[rows].cpu(), format, **variant.options(rows.device))._standard()
        if not torch.equal(q.data.view(torch.uint8)[rows].cpu(), exact.data.view(torch.uint8)):
            raise WrongResultError(f"its codes for dim={dim} are not the CPU's")
        scales = scale_values(q.scale)[blocks], *q._parts[2:]
        right = scale_values(exact.scale), *exact._parts[2:]
        if not all(torch.equal(a.cpu(), b) for a, b in zip(scales, right, strict=True)):
            raise WrongResultError(f"its scales for dim={dim} are not the CPU's")


def _figures(
    variant: Variant, t: Tensor, output: Any, us: float, copy_rate: float
) -> QuantizerResult:
    parts = [part for _, q in _orientations(variant, output) for part in q._parts]
    written = {part.data_ptr(): part.nbytes for part in parts}  # orientations may share a part
    rate = (t.nbytes + sum(written.values())) / us
    result = QuantizerResult(status="ok", us=us, tb_per_s=rate / 1e6)
    result["share_of_copy"] = rate / copy_rate
    if variant.rereads:
        result["share_with_rereads"] = (rate + variant.rereads * t.nbytes / us) / copy_rate
    return result
