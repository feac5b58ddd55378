"""Which matrix instruction multiplies a tile: one pure function of the card, types and sizes."""

from dataclasses import dataclass, replace

import torch

from scalemul._errors import FormatError
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.tensor_format import (
    DENSE_ELEMENTS,
    ELEMENTS,
    SCALED_ELEMENTS,
    FormatLike,
    TensorFormat,
    is_microscaled,
    long_axis,
)
from scalemul._targets.detect import TargetLike, as_target
from scalemul._targets.fp8_types import format_on
from scalemul._targets.target import Target

FAMILIES = ("tcgen05", "wgmma", "mma", "mfma", "wmma")  # the first that is legal wins
_HOMES = {
    "tcgen05": "sm_100 to sm_110",
    "wgmma": "sm_90",
    "mma": "an NVIDIA card from sm_80 on",
    "mfma": "a gfx9 card",
    "wmma": "an AMD card from gfx11 on",
}
_ELEMENT_OF = {dtype: name for name, dtype in ELEMENTS.items()} | {torch.float4_e2m1fn_x2: "e2m1"}
_SCALE_FEATURES = {"e8m0": "mx", "e4m3": "nvfp4"}
_PTX_TYPES = {"fp16": "f16", "fp32": "f32", "int8": "s8"}
_AMD_TYPES = (
    _PTX_TYPES
    | {"int8": "i8", "e2m1": "fp4"}
    | {name: "fp8" if "e4m3" in name else "bf8" for name in FP8_ELEMENTS}
)

Shape = tuple[int, int, int]
ElementLike = FormatLike | torch.dtype


@dataclass(frozen=True)
class Instruction:
    """A `family`, one instruction's (M, N, K), and its operands' types as its assembly has them.

    `scale` is the type of the block scales, "e8m0" or "e4m3", if the instruction applies them.
    """

    family: str
    shape: Shape
    a: str
    b: str
    scale: str | None = None

    def __str__(self) -> str:
        scaled = f" with {self.scale} block scales" if self.scale else ""
        return "{} {}x{}x{} {} x {}".format(self.family, *self.shape, self.a, self.b) + scaled


@dataclass(frozen=True)
class _Product:
    target: Target
    types: tuple[str, str]  # as the hardware multiplies them
    tile: Shape
    warps: int
    k_major: bool
    scale: str | None = None

    @property
    def is_8_bit(self) -> bool:
        return self.types[0] in SCALED_ELEMENTS

    @property
    def step_k(self) -> int:
        """Of NVIDIA's instructions, which all take 32 bytes of K."""
        if self.types == ("e2m1", "e2m1"):
            return 64
        return 32 if self.is_8_bit or self.scale else 16


def infer_instruction(
    target: TargetLike | None,
    a: ElementLike,
    b: ElementLike,
    *,
    tile: Shape = (128, 128, 128),
    warps: int = 4,
    k_major: bool = True,
    instruction: str | None = None,
) -> Instruction | None:
    """The instruction with which `warps` warps multiply an (M, N, K) `tile` of `a` by `b`.

    `k_major` says that both tiles are contiguous along K. None means that no matrix instruction
    does it exactly. `instruction` forces a family, and is refused with the reason if it is illegal.
    Two MX or NVFP4 formats get a block-scaled instruction where there is one, and otherwise BF16.
    """
    resolved = as_target(target)
    sizes = (*tile, warps) if isinstance(tile, tuple | list) else ()
    if len(sizes) != 4 or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise FormatError(
            f"tile is {tile!r} and warps is {warps!r}; expected (M, N, K) and a count, all over 0"
        )
    operands = _operand(a, resolved, "a"), _operand(b, resolved, "b")
    product = _Product(resolved, _unscaled_types(*operands, resolved), tile, warps, k_major)
    check_family(instruction)
    if (scaled := _block_scaled(*operands, product)) and instruction in (None, scaled[0]):
        instruction, product = scaled
    if instruction is not None and (reason := _why_illegal(instruction, product)):
        raise FormatError(f"instruction is {instruction!r}, which {reason}")
    legal = (family for family in FAMILIES if not _why_illegal(family, product))
    if (family := instruction or next(legal, None)) is None:
        return None
    names = {"mfma": _AMD_TYPES, "wmma": _AMD_TYPES | {"int8": "iu8"}}.get(family, _PTX_TYPES)
    a_type, b_type = (names.get(each, each) for each in product.types)
    return Instruction(family, _shape(family, product), a_type, b_type, product.scale)


def check_family(instruction: object) -> None:
    if instruction is not None and (
        not isinstance(instruction, str) or instruction not in FAMILIES
    ):
        raise FormatError(f"instruction is {instruction!r}; expected one of {', '.join(FAMILIES)}")


def why_no_tile_can_use(family: str, target: Target, a: str, b: str) -> str | None:
    """What rules a family out for these elements, whatever the tile."""
    if family not in target.features:
        return f"needs {_HOMES[family]}, not {target}"
    types = multiplied_as(a, b, target)
    if family != "mfma" and "fp32" in types:
        return "cannot multiply FP32 without rounding it"
    if family == "tcgen05" and "int8" in types and "tcgen05_int8" not in target.features:
        return f"cannot multiply INT8 on {target}"
    return None


def _operand(operand: ElementLike, target: Target, name: str) -> TensorFormat | str:
    """A microscaled format, or else the element, since no other scale bears on the choice."""
    if isinstance(operand, torch.dtype):
        if operand not in _ELEMENT_OF:
            expected = ", ".join(map(str, _ELEMENT_OF))
            raise FormatError(f"{name} is {operand}; expected a format or one of {expected}")
        return _ELEMENT_OF[operand]
    if isinstance(operand, str) and operand in ELEMENTS:
        return operand
    format = format_on(operand, target, name)
    return format if is_microscaled(format) else format.element


def _unscaled_types(
    a: TensorFormat | str, b: TensorFormat | str, target: Target
) -> tuple[str, str]:
    """Byte scales are folded into the elements, which takes BF16's range: FP8 would not do."""
    if isinstance(a, str) and isinstance(b, str):
        return multiplied_as(a, b, target)
    dense = (each for each in (a, b) if isinstance(each, str) and each in DENSE_ELEMENTS)
    common = next(dense, "bf16" if "bf16" in target.features else "fp32")
    return common, common


def has_block_scaling(target: Target, scale: str) -> bool:
    """Whether the card has instructions that apply "e8m0" or "e4m3" scales."""
    return _SCALE_FEATURES[scale] in target.features


def _block_scaled(
    a: TensorFormat | str, b: TensorFormat | str, product: _Product
) -> tuple[str, _Product] | None:
    """The family that applies both operands' scales itself, if the card and the tile allow it."""
    if isinstance(a, str) or isinstance(b, str) or a.scale != b.scale or long_axis(a) != -1:
        return None
    assert a.scale is not None
    if not has_block_scaling(product.target, a.scale.element):
        return None
    scaled = replace(product, types=(a.element, b.element), scale=a.scale.element)
    family = next(each for each in FAMILIES if each in product.target.features)
    m, _, k = product.tile
    fits = k % _shape(family, scaled)[2] == 0 and (family != "tcgen05" or m % 128 == 0)
    return (family, scaled) if fits else None


def multiplied_as(a: str, b: str, target: Target) -> tuple[str, str]:
    """The card's own FP8 or INT8 pair stays. Any other is widened to a type that holds both."""
    wide = {a, b} & set(DENSE_ELEMENTS)
    if not wide and {a, b} <= target.features and (a == "int8") == (b == "int8"):
        return a, b
    common = "fp32" if len(wide) == 2 else next(iter(wide), "fp16")
    return common, common


def _why_illegal(family: str, product: _Product) -> str | None:
    if reason := why_no_tile_can_use(family, product.target, *product.types):
        return reason
    if family not in ("tcgen05", "wgmma"):
        return None
    m, _, k = product.tile
    if m % 64:
        return f"needs the tile's M to be a multiple of 64, not {m}"
    if k % product.step_k:
        return f"needs the tile's K to be a multiple of {product.step_k}, not {k}"
    if family == "wgmma" and product.warps % 4:
        return f"needs a multiple of 4 warps, not {product.warps}"
    if family == "wgmma" and product.is_8_bit and not product.k_major:
        return "needs both 8-bit operands to be contiguous along K"
    return None


def _shape(family: str, product: _Product) -> Shape:
    m, n, _ = product.tile
    if family == "mfma":
        return _mfma_shape(product)
    if family == "wmma":
        return 16, 16, 16
    if family == "mma":
        return 16, 8, product.step_k
    if family == "tcgen05":
        return 64 if m % 128 else 128, _widest(n, n), product.step_k
    # Warps go down M, 16 rows to each, and those left over divide N.
    return 64, _widest(n, n // max(1, product.warps * 16 // m)), product.step_k


def _widest(n: int, most: int) -> int:
    """The widest instruction that divides `n` columns."""
    return max((width for width in range(8, min(most, 256) + 1, 8) if n % width == 0), default=8)


def _mfma_shape(product: _Product) -> Shape:
    m, n, k = product.tile
    side = 32 if min(m, n) >= 32 else 16
    if product.types[0] == "fp32":
        return side, side, 64 // side
    if product.scale:
        return side, side, 2048 // side
    depth = (512 if product.is_8_bit else 256) // side
    # With the MX formats came instructions that are deeper for the older types too.
    deeper = depth * (4 if product.types[0] in FP8_ELEMENTS else 2)
    return side, side, deeper if "mx" in product.target.features and k % deeper == 0 else depth
