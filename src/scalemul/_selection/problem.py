"""What a kernel is asked to do, with no tensor in it."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch

from scalemul._errors import FormatError
from scalemul._formats.signature import FormatSignature, format_signature
from scalemul._formats.tensor_format import (
    FormatLike,
    TensorFormat,
    check_even,
    dense_format,
    is_microscaled,
    stored_shape,
)
from scalemul._formats.tiles import TILE_SIDE
from scalemul._qtensor import PREPARED, STANDARD, SWIZZLED
from scalemul._qtensor.repacked import fits_tiles
from scalemul._targets import Target
from scalemul._targets.fp8_types import format_on

# The roles of each op's signatures. A new op adds itself before it makes its first KernelSpec.
OP_ROLES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("matmul", "grouped_linear", "grouped_linear_k", "moe"), ("a", "b")),
    "route": ("a",),
}
MAX_ALIGNMENT = 16
MAX_SIZE = 2**63 - 1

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


@dataclass(frozen=True)
class Layout:
    """How a matrix lies in memory."""

    strides: tuple[int, int]  # in elements, or in bytes for 4-bit data
    alignment: int = MAX_ALIGNMENT  # the power of two, up to 16, that divides its address
    block_offset: tuple[int, int] = (0, 0)  # where it starts inside its first scale block
    is_tiled: bool = False  # as a TiledQTensor is, whose bands of 16 rows are 16 strides apart
    # If not standard, the strides are those of the standard form. Only the kernels that ask for
    # a packing meet it; see KernelSpec._reads_packing.
    packing: str = STANDARD
    stack_stride: int = 0  # from each matrix of a stack to the next

    def row_alignment(self, itemsize: int) -> int:
        """The alignment that every row has."""
        return alignment_of(self.alignment | (self.strides[0] | self.stack_stride) * itemsize)


def alignment_of(address: int) -> int:
    address |= MAX_ALIGNMENT
    return address & -address


@dataclass(frozen=True)
class Problem:
    """out[m, n] = a[m, k] @ b.T + bias[n]. Here `b` is [n, k], as a weight is stored."""

    OPERANDS: ClassVar[tuple[str, ...]] = ("a", "b")  # its Layouts, as a launch takes them first

    op: str
    signature: FormatSignature
    target: Target
    m: int
    n: int
    k: int
    a: Layout
    b: Layout
    out: Layout
    out_dtype: torch.dtype
    bias_dtype: torch.dtype | None = None
    instruction: str | None = None  # the family that the caller asks for
    # No row's bits may depend on `m` or on another row.
    batch_invariant: bool = field(default=False, kw_only=True)

    @property
    def summed(self) -> dict[str, int]:
        """The length of each sum, by its name."""
        return {"K": self.k}

    def format_of(self, operand: str) -> TensorFormat:
        """Of one of OPERANDS."""
        return self.signature[operand]

    def __str__(self) -> str:
        return f"{self.op}({self.signature}), M={self.m} N={self.n} K={self.k}, on {self.target}"


def with_packing(problem: Problem, packing: str, *roles: str) -> Problem:
    """The same product, with those roles' operands held in another way."""
    layouts: dict[str, Any] = {
        role: replace(getattr(problem, role), packing=packing) for role in roles
    }
    return replace(problem, **layouts)


def check_op(op: str) -> None:
    if not isinstance(op, str) or op not in OP_ROLES:
        raise FormatError(f"op is {op!r}; expected one of {', '.join(OP_ROLES)}")


def check_roles(op: str, roles: Collection[str]) -> None:
    check_op(op)
    if set(roles) != set(OP_ROLES[op]):
        raise FormatError(f"the roles are {sorted(roles)}; expected {list(OP_ROLES[op])} for {op}")


def checked_size(name: str, size: object) -> int:
    if not isinstance(size, int) or isinstance(size, bool) or size < 1:
        raise FormatError(f"{name} is {size!r}; expected a size of 1 or more")
    if size > MAX_SIZE:
        raise FormatError(f"{name} is over {MAX_SIZE}; expected a size that a tensor can have")
    return size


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


def whole_layout(format: TensorFormat, rows: int, k: int, along_k: bool = True) -> Layout:
    """Of a matrix [rows, k] that has its memory to itself."""
    rows, k = stored_shape((rows, k), format)
    return Layout((k, 1) if along_k or 1 in (rows, k) else (1, rows))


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


def fewest_tokens(a: TensorFormat) -> int:
    """4-bit activations with blocks across K hold two tokens in each byte."""
    return 2 // stored_shape((2, 2), a)[0]
