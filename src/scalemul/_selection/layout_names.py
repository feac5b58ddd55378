"""Named layouts: the name of a problem's, and the problem that a name and sizes describe."""

from dataclasses import replace

import torch

from scalemul._errors import FormatError
from scalemul._formats.signature import format_signature
from scalemul._formats.tensor_format import (
    FormatLike,
    TensorFormat,
    check_even,
    dense_format,
    is_microscaled,
)
from scalemul._formats.tiles import TILE_SIDE
from scalemul._qtensor import PREPARED, SWIZZLED
from scalemul._qtensor.repacked import fits_tiles
from scalemul._selection.problem import (
    Layout,
    Problem,
    check_op,
    checked_size,
    whole_layout,
    with_packing,
)
from scalemul._targets import Target
from scalemul._targets.fp8_types import format_on

# Whether `a` and `b` are contiguous along K, in the three products of training a linear layer:
# X @ W.T, dY @ W and dY.T @ X.
LAYOUTS = {
    "forward": (True, True),
    "input_gradient": (True, False),
    "weight_gradient": (False, False),
}
PRESHUFFLED = "preshuffled"  # the forward product, with a `b` that is stored as tiles
_ARRANGEMENTS = (*LAYOUTS, PRESHUFFLED, PREPARED)  # and with one that `prepare` has repacked
# One of these may follow such a name and a "+", or stand alone for the forward product. It says
# whose scales are swizzled: those of every operand that can have them so, or of just one.
_SWIZZLES = {SWIZZLED: "ab", f"{SWIZZLED}_a": "a", f"{SWIZZLED}_b": "b"}
EVERY_LAYOUT = (*_ARRANGEMENTS, *_SWIZZLES)
UNNAMED = "other"


def layout_name(problem: Problem) -> str:
    """As `described_problem` takes it, or UNNAMED."""
    name = _arrangement(problem)
    roles = [role for role in "ab" if getattr(problem, role).packing == SWIZZLED]
    if not roles or name == UNNAMED:
        return name
    swizzle = SWIZZLED if roles == _can_be_swizzled(problem) else f"{SWIZZLED}_{roles[0]}"
    return swizzle if name == "forward" else f"{name}+{swizzle}"


def _arrangement(problem: Problem) -> str:
    along_k = problem.a.strides[1] == 1, problem.b.strides[1] == 1
    if problem.a.packing == PREPARED:
        return UNNAMED
    if problem.b.is_tiled:
        return PRESHUFFLED if all(along_k) else UNNAMED
    if problem.b.packing == PREPARED:
        is_upright = fits_tiles(problem.signature["b"], problem.n, problem.k)
        return PREPARED if all(along_k) and is_upright else UNNAMED
    return next((name for name, each in LAYOUTS.items() if each == along_k), UNNAMED)


def parts_of_layout(layout: object) -> tuple[str, str | None]:
    """How the codes lie, and the name of any swizzle."""
    if isinstance(layout, str):
        name, plus, swizzle = (f"forward+{layout}" if layout in _SWIZZLES else layout).partition(
            "+"
        )
        if name in _ARRANGEMENTS and (not plus or swizzle in _SWIZZLES):
            return name, swizzle or None
    raise FormatError(
        f"layout is {layout!r}; expected one of {', '.join(EVERY_LAYOUT)}, or two such as "
        f"input_gradient+{SWIZZLED}"
    )


def _can_be_swizzled(problem: Problem) -> list[str]:
    return [
        role
        for role, format in problem.signature.roles
        if is_microscaled(format) and getattr(problem, role).packing != PREPARED
    ]


def _with_swizzle(problem: Problem, swizzle: str) -> Problem:
    roles = [role for role in _can_be_swizzled(problem) if role in _SWIZZLES[swizzle]]
    if not roles:
        raise FormatError(
            f"the formats are {problem.signature}; expected MX or NVFP4, and not prepared, for "
            f"{' or '.join(_SWIZZLES[swizzle])} in the layout {swizzle}"
        )
    return with_packing(problem, SWIZZLED, *roles)


def _tiled_layout(format: TensorFormat, n: int, k: int) -> Layout:
    if format.scale is None or is_microscaled(format) or n % TILE_SIDE or k % TILE_SIDE:
        raise FormatError(
            f"b is {format} with N = {n} and K = {k}; expected an 8-bit format with FP32 scales "
            f"and multiples of {TILE_SIDE} for the layout {PRESHUFFLED}"
        )
    return Layout((k, 1), is_tiled=True)


def _prepared_layout(format: TensorFormat, n: int, k: int) -> Layout:
    if format.scale is None or not fits_tiles(format, n, k):
        raise FormatError(
            f"b is {format} with N = {n} and K = {k}; expected a quantized weight of whole tiles "
            f"for the layout {PREPARED}: N and K multiples of 16, or for MX and NVFP4 K a multiple "
            "of 32 and blocks along K"
        )
    return replace(whole_layout(format, n, k), packing=PREPARED)


def described_problem(
    op: str,
    target: Target,
    *,
    a: FormatLike,
    b: FormatLike,
    m: object,
    n: object,
    k: object,
    layout: str = "forward",
    out_dtype: torch.dtype | None = None,
    bias_dtype: torch.dtype | None = None,
    instruction: str | None = None,
) -> Problem:
    """For whole, aligned operands of these formats and sizes, which it checks."""
    check_op(op)
    m, n, k = map(checked_size, "mnk", (m, n, k))
    signature = format_signature(a=format_on(a, target, "a"), b=format_on(b, target, "b"))
    layout, swizzle = parts_of_layout(layout)
    if out_dtype is not None:
        dense_format(out_dtype, "the result (out_dtype)")
    check_even((m, k), signature["a"], "a")
    check_even((n, k), signature["b"], "b")
    a_along_k, b_along_k = LAYOUTS.get(layout, LAYOUTS["forward"])
    a_layout = whole_layout(signature["a"], m, k, a_along_k)
    b_layout = whole_layout(signature["b"], n, k, b_along_k)
    if layout == PREPARED:
        b_layout = _prepared_layout(signature["b"], n, k)
    if layout == PRESHUFFLED:
        b_layout = _tiled_layout(signature["b"], n, k)
    dense_dtypes = (format.dtype for _, format in signature.roles if format.scale is None)
    problem = Problem(
        op=op,
        signature=signature,
        target=target,
        m=m,
        n=n,
        k=k,
        a=a_layout,
        b=b_layout,
        out=Layout((n, 1)),
        out_dtype=out_dtype or next(dense_dtypes, torch.bfloat16),
        bias_dtype=bias_dtype,
        instruction=instruction,
    )
    return _with_swizzle(problem, swizzle) if swizzle else problem
