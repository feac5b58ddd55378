"""Random problems of `linear`, `matmul` and `grouped_linear`."""

import itertools
from dataclasses import replace
from typing import Any, Literal

import torch

from scalemul._formats.signature import FormatSignature, format_signature
from scalemul._formats.tensor_format import (
    DENSE_FORMATS,
    TensorFormat,
    as_format,
    block_of,
    is_microscaled,
    values_per_byte,
)
from scalemul._kernels.cuda.transpose import MIN_TOKENS
from scalemul._qtensor import PREPARED, STANDARD, SWIZZLED
from scalemul._tools.verify.cases import Case, Gaps, Values, View, packed_roles
from scalemul._tools.verify.experts.grouped_cases import INT32, GroupedCase
from scalemul._tools.verify.fuzz.dice import Dice, Die
from scalemul._tools.verify.sizes import storable

Pairing = Literal["weight", "byte scales", "8-bit", "act", "microscaled", "dense", "any"]
Drawn = tuple[FormatSignature, Case]

HALVES = ("bf16", "bf16", "fp16")
MICROSCALED = ("mxfp4", "nvfp4", "mxfp4", "nvfp4", "mxfp8")
MOST_WEIGHTS, MOST_RESULTS = 2**20, 2**18  # the oracle takes longer than any kernel
_GRANULARITIES = ("[tensor]", "[row]", "[1x128]", "[128x128]")
_WEIGHTS = (
    *("fp8_block", "fp8_row", "int8_group", "fp8_tensor", "fp8_block", "fp8_group", "int8_row"),
    *("e5m2[128x128]", "int8_block", "e4m3fnuz[128x128]"),
)
_PAIRS = (
    ("fp8_group", "fp8_block"),
    ("fp8_row", "fp8_row"),
    ("int8_group", "int8_block"),
    ("fp8_tensor", "fp8_tensor"),
    ("fp8_group", "fp8_group"),
    ("int8_row", "int8_row"),
    ("e5m2[1x128]", "fp8_block"),
)
_ODD_FORMATS = ("e4m3[32x64]", "int8[column]", "e5m2fnuz[16x16]", "e4m3[256x256]", "mxfp8_e5m2")
_VALUES: tuple[Values, ...] = ("random", "random", "random", "random", "zeros", "not finite")
_BACKWARD_VIEWS: tuple[View, ...] = ("whole", "transposed")


def formats(dice: Dice, pairing: Pairing) -> tuple[FormatSignature, TensorFormat | None]:
    """The operands' own, and `act`."""
    die = dice.family
    half, microscaled = die.pick(HALVES), dice.in_turn(MICROSCALED)
    element = die.pick(("e4m3", "int8", "e5m2"))
    a, b = dice.in_turn([*_PAIRS, [element + die.pick(_GRANULARITIES) for _ in "ab"]])
    pairs = {
        "weight": (half, dice.in_turn(_WEIGHTS)),
        "byte scales": (half, microscaled),
        "8-bit": (a, b),
        "act": (half, b),
        "microscaled": (die.pick((microscaled, "mxfp8")), microscaled),
        "dense": (half, half),
        "any": (die.pick((half, "fp32", a)), die.pick((b, microscaled, *_ODD_FORMATS))),
    }
    act = as_format(a) if pairing == "act" else None
    return format_signature(a=pairs[pairing][0], b=pairs[pairing][1]), act


def k_step(signature: FormatSignature) -> int:
    """What K must be a multiple of, for the tuned kernels."""
    return 32 if any(is_microscaled(format) for _, format in signature.roles) else 16


def packing(dice: Dice, signature: FormatSignature, act: TensorFormat | None) -> str:
    is_read = signature["a"].scale is None and act is None  # or else each call makes a copy
    often = PREPARED if is_read else STANDARD
    drawn = dice.in_turn((STANDARD, often, STANDARD, PREPARED, STANDARD, often, SWIZZLED))
    return drawn if packed_roles(drawn, signature) else STANDARD


def _out_dtype(die: Die) -> torch.dtype | None:
    return die.pick((None, None, None, None, *DENSE_FORMATS))


def _start(die: Die, format: TensorFormat) -> tuple[int, int]:
    """Of a shard that the tuned kernels take, whatever the other operand."""
    if format.scale is None or not die.chance(0.25):
        return 0, 0
    return 16 * die.between(0, 9) * (block_of(format)[0] == 1), 128 * die.between(0, 1)


def product(pairing: Pairing, tokens: tuple[int, int], dice: Dice) -> Drawn:
    """In the layouts that the tuned kernels take."""
    family, own = dice.family, dice.own
    signature, act = formats(dice, pairing)
    layout, out_dtype = packing(dice, signature, act), _out_dtype(family)
    n_step, is_tiled = family.pick((1, 8, 16)), family.chance(0.1) and layout == STANDARD
    m, k = own.size(*tokens), own.size(32, 4400, k_step(signature))
    n = own.size(8, min(MOST_WEIGHTS // k, MOST_RESULTS // m, 6000), n_step)
    out_view = own.aligned_view() if n_step > 1 else Gaps(own.between(0, 9), own.between(0, 9))
    case = Case(
        pairing,
        m,
        n,
        k,
        values=own.pick(_VALUES),
        views=("whole", "whole", out_view),
        packing=layout,
        bias_dtype=own.pick((None, None, None, *DENSE_FORMATS)),
        bias_view=own.pick(("whole", "odd", "step")),
        out_dtype=out_dtype,
        act=act,
        is_matmul=act is None and own.chance(0.25),
    )
    if pairing == "microscaled":  # whose last pass is compiled for the dtype of the bias
        case = replace(case, bias_dtype=case.bias_dtype and out_dtype)
        if layout != PREPARED and m >= MIN_TOKENS and own.chance(0.4):  # a backward product
            a_view = own.pick(_BACKWARD_VIEWS)
            return signature, replace(case, views=(a_view, "transposed", out_view))
    if is_tiled and pairing in ("weight", "8-bit"):
        return signature, replace(case, n=n + -n % 16, is_tiled=True, is_matmul=False)
    if layout == STANDARD:
        case = replace(case, **_tuned_layouts(own, signature, out_view))
    elif signature["a"].scale is None:
        case = replace(case, views=(own.aligned_view(), "whole", out_view))
    return signature, storable(case, signature)


def _tuned_layouts(die: Die, signature: FormatSignature, out_view: View) -> dict[str, Any]:
    a, b = signature["a"], signature["b"]
    b_start = _start(die, b)
    if b.scale and not is_microscaled(b) and die.chance(0.2):  # it starts inside a block
        along_k = 16 * die.between(0, 7) * (a.scale is None and die.chance(0.5))
        b_start = 16 * die.between(0, 9), along_k
    if values_per_byte(b) > 1:  # the margin of a shard would leave its rows unaligned
        b_start = b_start[0], 0
    a_start = _start(die, a)
    return {
        "views": (die.aligned_view(), die.aligned_view(), out_view),
        "scale_view": die.pick((None, die.any_view())),
        "a_start": (a_start[0], a_start[1] * (values_per_byte(a) == 1)),
        "b_start": b_start,
    }


def odd_product(pairing: Pairing, dice: Dice) -> Drawn:
    """In any layout. Triton compiles in which sizes divide by 16, so a family keeps those."""
    family, own = dice.family, dice.own
    signature, _ = formats(dice, pairing)
    m = own.size(*family.pick(((2, 16), (33, 64), (130, 250))))
    n, k = (own.size(32, 700, 32) + family.pick((0, family.between(2, 15))) for _ in "nk")
    starts = [(family.between(0, 150), family.between(0, 150)) for _ in "ab"]
    a_start, b_start = (
        start if signature[role].scale and family.chance(0.3) else (0, 0)
        for role, start in zip("ab", starts, strict=True)
    )
    case = Case(
        pairing,
        m - (m % 16 == 0),
        n,
        k,
        values=own.pick(_VALUES),
        views=(family.any_view(), family.any_view(), family.any_view()),
        a_start=a_start,
        b_start=b_start,
        bias_dtype=family.pick((None, *DENSE_FORMATS)),
        out_dtype=_out_dtype(family),
        is_matmul=own.chance(0.5),
    )
    return signature, storable(case, signature)


def _ends(die: Die, groups: int, length: int, may_be_wild: bool) -> tuple[int, ...]:
    """Many groups are empty, and some of the length may be left over."""
    shares = [die.size(1, 100) * die.chance(0.75) for _ in range(groups)]
    total = sum(shares) + die.pick((0, 0, die.size(1, 100)))
    ends = [end * length // max(total, 1) for end in itertools.accumulate(shares)]
    at, wild = die.between(0, groups - 1), die.pick((-7, 0, length + 1, INT32.min, INT32.max))
    if die.chance(0.1) and may_be_wild:
        ends[at] = wild
    return tuple(ends)


def grouped(pairing: Pairing, rows_per_group: tuple[int, int], dice: Dice) -> Drawn:
    family, own = dice.family, dice.own
    signature, act = formats(dice, pairing)
    layout = packing(dice, signature, act)
    rows = own.size(*rows_per_group)
    groups = own.size(1, min(40, 900 // rows))
    m = own.between(rows * groups - groups + 1, rows * groups)
    k = own.size(32, 1100, k_step(signature))
    n = own.size(16, max(16, min(MOST_WEIGHTS // k // groups, MOST_RESULTS // m, 1100)), 8)
    has_bias, is_standard = family.chance(0.5), layout == STANDARD
    a_view, b_view = (own.aligned_view() if is_standard else "whole" for _ in "ab")
    case = GroupedCase(
        pairing,
        m,
        n,
        k,
        ends=_ends(own, groups, m, dice.on_gpu),
        length=m,
        views=(a_view, b_view, own.aligned_view()),
        packing=layout,
        bias_dtype=torch.bfloat16 if has_bias else None,
        act=act,
    )
    return signature, storable(case, signature)


def grouped_k(dice: Dice) -> Drawn:
    family, own = dice.family, dice.own
    element = family.pick(("e4m3", "e4m3", "e5m2"))
    a, b = (each + family.pick(_GRANULARITIES) for each in (element, "e4m3"))
    groups, k = own.size(1, 12), own.size(32, 2000, 16)
    return format_signature(a=a, b=b), GroupedCase(
        "groups of K",
        own.size(8, 300),
        own.size(16, 300, 8),
        k,
        ends=_ends(own, groups, k, dice.on_gpu),
        length=k,
        cuts_k=True,
        views=(own.aligned_view(), own.aligned_view(), "whole"),
        out_dtype=family.pick((None, torch.float32)),
    )
