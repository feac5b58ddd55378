"""A tensor's element type and the blocks that share a scale."""

from dataclasses import dataclass
from itertools import product

import torch

from scalemul._errors import FormatError
from scalemul._formats.blocks import WHOLE
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.microscaling import SCALE_DTYPES

DENSE_ELEMENTS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
SCALED_ELEMENTS = {name: element.dtype for name, element in FP8_ELEMENTS.items()} | {
    "int8": torch.int8
}
ELEMENTS = DENSE_ELEMENTS | SCALED_ELEMENTS | {"e2m1": torch.uint8}  # two to a byte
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
# For each one-byte scale, its block's length and the elements that it may scale.
_MICROSCALES = {"e8m0": (32, ("e4m3", "e5m2", "e2m1")), "e4m3": (16, ("e2m1",))}


@dataclass(frozen=True)
class ScaleFormat:
    """One scale for each `block` of (rows, columns). Scales multiply.

    None spans an axis: (1, None) is a scale for each row, and (None, None) one for the matrix.
    `element` is "fp32", MX's "e8m0" for 32 in a line, or NVFP4's "e4m3" for 16.
    """

    block: Block
    element: str = "fp32"

    def __post_init__(self) -> None:
        sides = tuple(self.block) if isinstance(self.block, tuple | list) else ()
        if sides not in BLOCKS:
            raise FormatError(
                f"block is {self.block!r}; expected (rows, columns), each one of {BLOCK_SIDES}, "
                "or (1, None), (None, 1) or (None, None)"
            )
        object.__setattr__(self, "block", tuple(side and int(side) for side in sides))
        if not isinstance(self.element, str) or self.element not in SCALE_DTYPES:
            raise FormatError(
                f"element is {self.element!r}; expected one of {', '.join(SCALE_DTYPES)}"
            )
        if self.element in _MICROSCALES and sides not in (
            lines := ((1, length := _MICROSCALES[self.element][0]), (length, 1))
        ):
            raise FormatError(
                f"block is {self.block!r}; expected {lines[0]} or {lines[1]} for {self.element}"
            )

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which a QTensor holds them."""
        return SCALE_DTYPES[self.element]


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
        if self.element in DENSE_ELEMENTS:
            return
        if not isinstance(self.scale, ScaleFormat):
            raise FormatError(f"scale is {self.scale!r}; expected a ScaleFormat for {self.element}")
        kinds = ["fp32"] * (self.element in SCALED_ELEMENTS)
        kinds += [kind for kind, (_, scaled) in _MICROSCALES.items() if self.element in scaled]
        if self.scale.element not in kinds:
            raise FormatError(
                f"scale is {self.scale!r}; expected {' or '.join(kinds)} scales for {self.element}"
            )

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the stored elements."""
        return ELEMENTS[self.element]

    @property
    def name(self) -> str:
        """The format's name, such as "fp8_block", "e5m2[64x64]" or "e2m1[32x1:e8m0]"."""
        return _NAMES.get(self) or spelled_out(self)

    def __str__(self) -> str:
        return self.name


FormatLike = TensorFormat | str


def scaled_format(
    element: str, rows: int | None, columns: int | None, scale: str = "fp32"
) -> TensorFormat:
    return TensorFormat(element, ScaleFormat((rows, columns), scale))


def is_microscaled(format: TensorFormat) -> bool:
    """Whether it is an MX or NVFP4 format, whose scales are bytes."""
    return format.scale is not None and format.scale.element != "fp32"


def has_global_scale(format: TensorFormat) -> bool:
    return format.scale is not None and format.scale.element == "e4m3"


def long_axis(format: TensorFormat) -> int:
    """Of a microscaled format's blocks: -1 or -2. Two e2m1 codes share a byte along it."""
    assert format.scale is not None
    return -1 if format.scale.block[0] == 1 else -2


def values_per_byte(format: TensorFormat) -> int:
    """Of a format with scales."""
    return 2 if format.element == "e2m1" else 1


def stored_shape(shape: tuple[int, ...], format: TensorFormat) -> tuple[int, ...]:
    """The shape of the data that holds values of `shape`."""
    if format.element != "e2m1":
        return tuple(shape)
    *stack, rows, columns = shape
    return (*stack, rows, columns // 2) if long_axis(format) == -1 else (*stack, rows // 2, columns)


def check_even(shape: tuple[int, ...], format: TensorFormat, operand: str) -> None:
    if format.element == "e2m1" and (size := shape[long_axis(format)]) % 2:
        raise FormatError(
            f"{operand} has {size} values along its blocks; expected an even number, since "
            f"{format} packs two in a byte"
        )


def spelled_out(format: TensorFormat) -> str:
    """A name that means the same on every card, as "fp8_block" does not."""
    if format.scale is None:
        return format.element
    block, scale = format.scale.block, f":{format.scale.element}" * is_microscaled(format)
    return f"{format.element}[{_SPANNING_BLOCKS.get(block) or '{}x{}'.format(*block)}{scale}]"


DENSE_FORMATS = {dtype: TensorFormat(name) for name, dtype in DENSE_ELEMENTS.items()}
FP32_SCALED_FORMATS = tuple(
    scaled_format(element, *block) for element in SCALED_ELEMENTS for block in BLOCKS
)
MICROSCALED_FORMATS = tuple(
    scaled_format(element, *block, scale)
    for scale, (length, elements) in _MICROSCALES.items()
    for element in elements
    for block in ((1, length), (length, 1))
)
SCALED_FORMATS = FP32_SCALED_FORMATS + MICROSCALED_FORMATS
NAMED_FORMATS = {dense.element: dense for dense in DENSE_FORMATS.values()} | {
    f"{family}_{granularity}": scaled_format(element, *block)
    for family, element in (("fp8", "e4m3"), ("int8", "int8"))
    for granularity, block in GRANULARITIES.items()
}
NAMED_FORMATS |= {
    "mxfp8": scaled_format("e4m3", 1, 32, "e8m0"),
    "mxfp8_e5m2": scaled_format("e5m2", 1, 32, "e8m0"),
    "mxfp4": scaled_format("e2m1", 1, 32, "e8m0"),
    "nvfp4": scaled_format("e2m1", 1, 16, "e4m3"),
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
    """The OCP or fnuz counterpart. INT8 and the microscaled formats are their own."""
    element = None if is_microscaled(format) else FP8_ELEMENTS.get(format.element)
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
    if rows == columns:
        return format
    return scaled_format(format.element, columns, rows, format.scale.element)
