"""A tensor's element type and the blocks that share a scale."""

from dataclasses import dataclass

import torch

from scalemul._errors import FormatError
from scalemul._formats.fp8 import FP8_ELEMENTS

DENSE_ELEMENTS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
SCALED_ELEMENTS = {name: element.dtype for name, element in FP8_ELEMENTS.items()}
ELEMENTS = DENSE_ELEMENTS | SCALED_ELEMENTS
BLOCK_SIDES = (16, 32, 64, 128, 256)


@dataclass(frozen=True)
class ScaleFormat:
    """One FP32 scale for each `block` of (rows, columns). Scales multiply."""

    block: tuple[int, int]

    def __post_init__(self) -> None:
        sides = tuple(self.block) if isinstance(self.block, tuple | list) else ()
        if len(sides) != 2 or any(side not in BLOCK_SIDES for side in sides):
            raise FormatError(
                f"block is {self.block!r}; expected (rows, columns), each one of {BLOCK_SIDES}"
            )
        object.__setattr__(self, "block", (int(sides[0]), int(sides[1])))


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
        """The format's name, such as "fp8_block" or "e5m2[64x64]"."""
        return _NAMES.get(self) or spelled_out(self)

    def __str__(self) -> str:
        return self.name


FormatLike = TensorFormat | str


def scaled_format(element: str, rows: int, columns: int) -> TensorFormat:
    return TensorFormat(element, ScaleFormat((rows, columns)))


def spelled_out(format: TensorFormat) -> str:
    """A name that means the same on every card, as "fp8_block" does not."""
    if format.scale is None:
        return format.element
    return "{}[{}x{}]".format(format.element, *format.scale.block)


DENSE_FORMATS = {dtype: TensorFormat(name) for name, dtype in DENSE_ELEMENTS.items()}
SCALED_FORMATS = tuple(
    scaled_format(element, rows, columns)
    for element in SCALED_ELEMENTS
    for rows in BLOCK_SIDES
    for columns in BLOCK_SIDES
)
NAMED_FORMATS = {dense.element: dense for dense in DENSE_FORMATS.values()} | {
    "fp8_block": scaled_format("e4m3", 128, 128),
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
        f"or a name such as e5m2[128x128], with an element of {', '.join(SCALED_ELEMENTS)}"
    )


def takes_either_e4m3(format: FormatLike) -> bool:
    """An `fp8_*` name leaves open whether its e4m3 is the OCP or the fnuz one."""
    return isinstance(format, str) and format.startswith("fp8_")


def twin_of(format: TensorFormat) -> TensorFormat:
    return TensorFormat(FP8_ELEMENTS[format.element].twin, format.scale)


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
        hint = "; wrap FP8 data and its scales in a QTensor" * (dtype in SCALED_ELEMENTS.values())
        raise FormatError(
            f"{operand} has dtype {dtype!r}; expected torch.bfloat16, float16 or float32{hint}"
        )
    return DENSE_FORMATS[dtype]


def block_of(format: TensorFormat) -> tuple[int, int]:
    assert format.scale is not None
    return format.scale.block


def transposed(format: TensorFormat) -> TensorFormat:
    rows, columns = block_of(format)
    return format if rows == columns else scaled_format(format.element, columns, rows)
