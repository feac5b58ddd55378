"""What a run is asked for, checked before anything is compiled or allocated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from scalemul._errors import NoKernelFoundError, ScalemulError
from scalemul._formats.tensor_format import TensorFormat, as_format, as_scaled_format, check_even
from scalemul._kernels.experts.layer import rows_share_a_scale
from scalemul._ops.queries import select_kernel
from scalemul._targets.fp8_types import format_on_device
from scalemul._tools.bench.settings import STANDARD_SHAPES, STANDARD_TOKENS, timed_device

WIDE_SHAPES = (
    *STANDARD_SHAPES,
    *((2112, 7168), (24576, 1536), (32768, 512), (7168, 16384)),
    *((1280, 8192), (2880, 2880), (576, 1536)),
)
WIDE_TOKENS = tuple(sorted((*STANDARD_TOKENS, 2, 8, 17, 32, 48, 100, 128, 512, 1000, 8192)))
PREPARED, STORED, BOTH = LAYOUTS = "prepared", "stored", "both"


@dataclass(frozen=True)
class Settings:
    format: TensorFormat
    shapes: list[tuple[int, int]]
    tokens: list[int]  # ascending
    kernels: list[str]
    device: torch.device
    act: TensorFormat | Literal["auto"] | None = None
    product_only: bool = False  # X is quantized before the timing
    through_aiter: bool = False  # ours are the entry points of `compat.aiter`
    layout: str = PREPARED  # of our weight, where `prepare` finds that faster
    against: tuple[TensorFormat, ...] = ()  # formats in which scalemul is its own rival
    with_peers: bool = True
    spaced: bool = False  # each is also timed with a small kernel before every call
    invariant: bool = False  # ours is also timed inside `batch_invariant()`

    @property
    def widens_the_standard_cases(self) -> bool:
        cases = {(shape, m) for shape in self.shapes for m in self.tokens}
        return cases > {(shape, m) for shape in STANDARD_SHAPES for m in STANDARD_TOKENS}


def checked_settings(
    format: str,
    shapes: Sequence[tuple[int, int]],
    tokens: Sequence[int],
    kernels: Sequence[str],
    device: str | None,
    act: str | None = None,
    product_only: bool = False,
    *,
    layout: str = PREPARED,
    against: Sequence[str] = (),
    spaced: bool = False,
    invariant: bool = False,
) -> Settings:
    for name in (format, *against):
        as_scaled_format(name)
    if layout not in LAYOUTS:
        raise ScalemulError(f"layout is {layout!r}; expected one of {', '.join(LAYOUTS)}")
    is_named = act not in (None, "auto")
    if act is not None and is_named and as_format(act, "act").scale is None:
        raise ScalemulError(f"act is {act}, which has no scales; expected auto or one like fp8_row")
    if product_only and not is_named:
        raise ScalemulError(
            "--product-only has nothing to quantize X to; expected a format as --act"
        )
    if invariant and act and is_named and not product_only and rows_share_a_scale(as_format(act)):
        raise ScalemulError(
            f"--invariant is given with act={act}, whose rows share a scale; expected "
            "a format such as fp8_row or fp8_group"
        )
    where = timed_device(device)
    settings = Settings(
        format_on_device(format, where),
        list(dict.fromkeys(shapes)),
        sorted(set(tokens)),
        [],
        where,
        None if act is None else "auto" if act == "auto" else format_on_device(act, where),
        product_only,
        layout=layout,
        against=tuple(dict.fromkeys(format_on_device(name, where) for name in against)),
        spaced=spaced,
        invariant=invariant,
    )
    for shape in settings.shapes:
        for each in (settings.format, *settings.against, settings.act):
            if isinstance(each, TensorFormat):
                check_even(shape, each, "--shape")
    return with_kernels([settings], kernels)[0]


def with_kernels(runs: Sequence[Settings], kernels: Sequence[str]) -> list[Settings]:
    """Gives each run the forced kernels that take one of its cases. None may sit out every run."""
    taken: list[list[str]] = [[] for _ in runs]
    for kernel in dict.fromkeys(kernels):
        refusals = [_refusal(kernel, settings) for settings in runs]
        if refusals and refusals[0] and all(refusals):
            raise refusals[0]
        for names, refusal in zip(taken, refusals, strict=True):
            if not refusal:
                names.append(kernel)
    return [replace(run, kernels=names) for run, names in zip(runs, taken, strict=True)]


def _refusal(kernel: str, settings: Settings) -> NoKernelFoundError | None:
    """Why the kernel takes none of the cases."""
    refusals = []
    for n, k in settings.shapes:
        for m in settings.tokens:
            try:
                select_kernel(
                    "matmul",
                    target=settings.device,
                    m=m,
                    n=n,
                    k=k,
                    kernel=kernel,
                    a="bf16",
                    b=settings.format,
                    act=settings.act,
                )
                return None
            except NoKernelFoundError as refusal:
                refusals.append(refusal)
    return refusals[0]
