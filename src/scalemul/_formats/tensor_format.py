"""A tensor's element type and the blocks that share a scale."""

from dataclasses import dataclass
from itertools import product

import torch

from scalemul._errors import FormatError
from scalemul._formats.blocks import WHOLE
from scalemul._formats.fp8 import FP8_ELEMENTS

DENSE_ELEMENTS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
SCALED_ELEMENTS = {name: element.dtype for name, element in FP8_ELEMENTS.items()} | {
    "int8": torch.int8
}
ELEMENTS = DENSE_ELEMENTS | SCALED_ELEMENTS
BLOCK_SIDES = (1, 16, 32, 64, 128, 256)
GROUP = 128  # the side along K of a group or a block

Block = tuple[int | None, int | None]
_SPANNING_BLOCKS: dict[Block, str] = {(1, None): "row", (None, 1): "column", (None, None): "tensor"}
BLOCKS: tuple[Block, ...] = (*product(BLOCK_SIDES, BLOCK_SIDES), *_SPANNING_BLOCKS)
GRANULARITIES: dict[str, Block] = {
    "tensor": (None, None),
    "row": (1, None),
    "group": (1, GROUP),
    "block": (GROUP, GROUP),
}


@dataclass(frozen=True)
class ScaleFormat:
    """One FP32 scale for each `block` of (rows, columns). Scales multiply.

    None spans an axis: (1, None) is a scale for each row, and (None, None) one for the matrix.
    """

    block: Block

    def __post_init__(self) -> None:
        sides = tuple(self.block) if isinstance(self.block, tuple | list) else ()
        if sides not in BLOCKS:
            raise FormatError(
                f"block is {self.block!r}; expected (rows, columns), each one of {BLOCK_SIDES}, "
                "or (1, None), (None, 1) or (None, None)"
            )
        object.__setattr__(self, "block", tuple(side and int(side) for side in sides))


@dataclass(frozen=True)
class TensorFormat:
    """An element type such as "bf16" or "e4m3", with its scales if it needs them."""

    element: str
    scale: ScaleFormat | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.element, str) or self.element not in ELEMENTS:
            raise FormatError(f"element is {self.element!r}; expected one of {', '.join(ELEMENTS)}")
        if self.element in DENSE_ELEMENTS and self.scale is not None:
            raise FormatError(f"scale is {self.scale!r}; expected None for {self.element}")
        if self.element in SCALED_ELEMENTS and not isinstance(self.scale, ScaleFormat):
            raise FormatError(f"scale is {self.scale!r}; expected a ScaleFormat for {self.element}")

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the stored elements."""
        return ELEMENTS[self.element]

    @property
    def name(self) -> str:
        """The format's name, such as "fp8_block", "e5m2[64x64]" or "e5m2[row]"."""
        return _NAMES.get(self) or spelled_out(self)

    def __str__(self) -> str:
        return self.name


FormatLike = TensorFormat | str


def scaled_format(element: str, rows: int | None, columns: int | None) -> TensorFormat:
    return TensorFormat(element, ScaleFormat((rows, columns)))


def spelled_out(format: TensorFormat) -> str:
    """A name that means the same on every card, as "fp8_block" does not."""
    if format.scale is None:
        return format.element
    block = format.scale.block
    return f"{format.element}[{_SPANNING_BLOCKS.get(block) or '{}x{}'.format(*block)}]"


DENSE_FORMATS = {dtype: TensorFormat(name) for name, dtype in DENSE_ELEMENTS.items()}
SCALED_FORMATS = tuple(
    scaled_format(element, *block) for element in SCALED_ELEMENTS for block in BLOCKS
)
NAMED_FORMATS = {dense.element: dense for dense in DENSE_FORMATS.values()} | {
    f"{family}_{granularity}": scaled_format(element, *block)
    for family, element in (("fp8", "e4m3"), ("int8", "int8"))
    for granularity, block in GRANULARITIES.items()
}
_NAMES = {format: name for name, format in NAMED_FORMATS.items()}
_BY_ANY_NAME = NAMED_FORMATS | {spelled_out(format): format for format in SCALED_FORMATS}


def as_format(format: FormatLike, operand: str = "format") -> TensorFormat:
    if isinstance(format, TensorFormat):
        return format
    if isinstance(format, str) and format in _BY_ANY_NAME:
        return _BY_ANY_NAME[format]
    raise FormatError(
        f"{operand} is {format!r}; expected a TensorFormat or one of {', '.join(NAMED_FORMATS)}, "
        "or a name such as e5m2[128x128], e5m2[row] or e5m2[tensor], with an element of "
        + ", ".join(SCALED_ELEMENTS)
    )


def takes_either_e4m3(format: FormatLike) -> bool:
    """An `fp8_*` name leaves open whether its e4m3 is the OCP or the fnuz one."""
    return isinstance(format, str) and format.startswith("fp8_")


def twin_of(format: TensorFormat) -> TensorFormat:
    """The OCP or fnuz counterpart. INT8 is its own."""
    element = FP8_ELEMENTS.get(format.element)
    return TensorFormat(element.twin, format.scale) if element else format


def formats_named(name: str) -> set[TensorFormat]:
    """What a name means on any card."""
    format = as_format(name)
    return {format, twin_of(format)} if takes_either_e4m3(name) else {format}


def as_scaled_format(format: FormatLike) -> TensorFormat:
    resolved = as_format(format)
    if resolved.scale is None:
        names = ", ".join(name for name, named in NAMED_FORMATS.items() if named.scale)
        raise FormatError(f"format is {resolved}, which has no scales; expected one like {names}")
    return resolved


def dense_format(dtype: torch.dtype, operand: str) -> TensorFormat:
    if not isinstance(dtype, torch.dtype) or dtype not in DENSE_FORMATS:
        hint = "; wrap 8-bit data and its scales in a QTensor" * (dtype in SCALED_ELEMENTS.values())
        raise FormatError(
            f"{operand} has dtype {dtype!r}; expected torch.bfloat16, float16 or float32{hint}"
        )
    return DENSE_FORMATS[dtype]


def block_of(format: TensorFormat) -> tuple[int, int]:
    """The sides as numbers to divide by: one that spans its axis is WHOLE."""
    assert format.scale is not None
    rows, columns = format.scale.block
    return rows or WHOLE, columns or WHOLE


def transposed(format: TensorFormat) -> TensorFormat:
    assert format.scale is not None
    rows, columns = format.scale.block
    return format if rows == columns else scaled_format(format.element, columns, rows)
