"""What a kernel is asked to do, with no tensor in it."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch

from scalemul._errors import FormatError
from scalemul._formats.signature import FormatSignature
from scalemul._formats.tensor_format import (
    TensorFormat,
    stored_shape,
)
from scalemul._qtensor import STANDARD
from scalemul._targets import Target

# The roles of each op's signatures. A new op adds itself before it makes its first KernelSpec.
OP_ROLES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("matmul", "grouped_linear", "grouped_linear_k", "moe"), ("a", "b")),
    "route": ("a",),
}
MAX_ALIGNMENT = 16
MAX_SIZE = 2**63 - 1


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


def whole_layout(format: TensorFormat, rows: int, k: int, along_k: bool = True) -> Layout:
    """Of a matrix [rows, k] that has its memory to itself."""
    rows, k = stored_shape((rows, k), format)
    return Layout((k, 1) if along_k or 1 in (rows, k) else (1, rows))


def fewest_tokens(a: TensorFormat) -> int:
    """4-bit activations with blocks across K hold two tokens in each byte."""
    return 2 // stored_shape((2, 2), a)[0]
