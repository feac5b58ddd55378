"""The ways that a product of MX or NVFP4 operands can go, and operands to send along them.

A GPU compiles for each kernel, format, dtype, layout and tile. So most tests keep to one shape and
to an FP32 result, which also shows the smallest errors.
"""

import functools
from dataclasses import dataclass

import pytest
import torch

import scalemul as sm
from oracle import MICROSCALED, assert_product, make_microscaled, make_tensor
from routes import Route
from scalemul._qtensor.repacked import can_be_prepared, prepared
from scalemul._targets import as_target

N, K = 272, 576  # a row for every byte, and both end inside a tile
BF16, FP16 = torch.bfloat16, torch.float16
STORED, SWIZZLED, PREPARED = LAYOUTS = "stored", "swizzled", "prepared"
NAN_BYTES = {name: (0x7F, 0xFF) if name == "nvfp4" else (0xFF,) for name in MICROSCALED}

CPU, PLAIN, TRITON = Route("cpu", None, 35), Route("cuda", None, 70), Route("cuda", "triton", 70)
DECODE, TILED = Route("cuda", "cuda_decode", 13), Route("cuda", "cuda_tiled", 300)
ONE_TOKEN, BATCH = Route("cuda", "cuda_decode", 1), Route("cuda", "cuda_tiled", 33)
WIDENED = Route("cuda", "cuda_widened", 300)


def in_layout(q, layout):
    if layout == PREPARED:
        assert can_be_prepared(q)
        return prepared(q)
    return q.with_scale_layout("swizzled") if layout == SWIZZLED else q


_drawn = functools.lru_cache(maxsize=32)(make_microscaled)


def _fresh(rows, k, name, device, seed):
    """Drawing the codes would take longer than most products."""
    q = _drawn(rows, k, name, "cpu", seed)
    return q._with_parts(*(part.to(device, copy=True) for part in q._parts))


def _name_of(dtype):
    return {BF16: "bf16", FP16: "fp16"}[dtype]


@dataclass(frozen=True)
class Case:
    """Tests hold operands as stored, for the oracle. `linear` puts them in the case's layout."""

    route: Route
    act: torch.dtype | str  # of dense activations, or the format of quantized ones
    name: str
    layout: str = STORED

    def __str__(self):
        act = self.act if self.is_pair else _name_of(self.act)
        return f"{self.route}-{act}-{self.name}-{self.layout}"

    @property
    def is_pair(self):
        return isinstance(self.act, str)

    @property
    def is_tuned(self):
        return (self.route.kernel or "").startswith("cuda_")

    @property
    def device(self):
        return self.route.device

    @property
    def m(self):
        return self.route.m

    def x(self, k=K, m=None, seed=1):
        m = self.m if m is None else m
        if self.is_pair:
            return _fresh(m, k, self.act, self.device, seed)
        return make_tensor((m, k), self.device, self.act, seed)

    def w(self, n=N, k=K, seed=0):
        return _fresh(n, k, self.name, self.device, seed)

    def laid_out(self, x, w):
        is_x_swizzled = self.is_pair and self.layout == SWIZZLED
        return in_layout(x, SWIZZLED) if is_x_swizzled else x, in_layout(w, self.layout)

    def call(self, x, w, bias=None, **options):
        """For operands that are laid out. Only a card that lacks the kernel makes it skip."""
        if self.route == WIDENED and "wgmma" not in as_target(self.device).features:
            pytest.skip("cuda_widened takes this many tokens only on Hopper")
        if "out" not in options:
            options.setdefault("out_dtype", torch.float32)
        return self.route.linear(x, w, bias, **options)

    def linear(self, x, w, bias=None, **options):
        return self.call(*self.laid_out(x, w), bias, **options)

    def check(self, x, w, bias=None, **options):
        y = self.linear(x, w, bias, **options)
        assert_product(y, x, w, bias)
        return y

    def check_unless_refused(self, x, w, bias=None, **options):
        """For a case that a tuned kernel need not take. If it does, it must be right."""
        try:
            self.check(x, w, bias, **options)
        except sm.NoKernelFoundError as error:
            if not self.is_tuned or "could not load" in str(error):
                raise


def _weight_only(route, layouts, dtypes):
    cases = [
        Case(route, dtype, name, layout)
        for name in MICROSCALED
        for layout in layouts
        for dtype in dtypes
    ]
    return [c for c in cases if not (c.is_tuned and (c.act, c.name) == (FP16, "mxfp8_e5m2"))]


# Each has code of its own that reads the codes and scales.
READERS = [
    *(Case(CPU, BF16, name) for name in ("mxfp8", "nvfp4")),
    *(Case(CPU, FP16, name) for name in ("mxfp8_e5m2", "mxfp4")),
    *_weight_only(TRITON, [STORED], [BF16, FP16]),
    *(
        case
        for route in (ONE_TOKEN, DECODE, BATCH, TILED)
        for case in _weight_only(route, [STORED, PREPARED], [BF16, FP16])
    ),
]
# These reach one of the readers by way of selection, or of another layout.
DETOURS = [
    *_weight_only(PLAIN, LAYOUTS, [BF16]),
    *_weight_only(PLAIN, [PREPARED], [FP16]),
    Case(CPU, BF16, "mxfp8", SWIZZLED),
    Case(CPU, BF16, "nvfp4", PREPARED),
    *_weight_only(TRITON, [SWIZZLED, PREPARED], [BF16]),
    *(case for r in (DECODE, TILED) for case in _weight_only(r, [SWIZZLED], [BF16])),
]
WEIGHT_ONLY = READERS + DETOURS

PAIR_NAMES = [("mxfp8", "mxfp8"), ("mxfp8", "mxfp4"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4")]
PAIRS = [
    *(
        Case(route, *pair, layout)
        for route in (PLAIN, WIDENED, TRITON)
        for pair in PAIR_NAMES
        for layout in LAYOUTS
    ),
    *(Case(Route("cuda", None, 13), *pair) for pair in PAIR_NAMES),
    *(Case(route, "mxfp8_e5m2", "mxfp8") for route in (PLAIN, TRITON)),  # as a gradient is
    Case(CPU, "mxfp8", "mxfp4"),
    Case(CPU, "nvfp4", "nvfp4"),
    Case(CPU, "mxfp8_e5m2", "mxfp8", SWIZZLED),
]


def over(cases, where=lambda case: True):
    marks = {"cpu": (), "cuda": pytest.mark.gpu}
    chosen = [pytest.param(c, id=str(c), marks=marks[c.device]) for c in cases if where(c)]
    return pytest.mark.parametrize("case", chosen)


def is_as_stored(case):
    return case.layout == STORED


def is_a_sample(case):
    """For tests that compile much: each kernel, with both widths of code and types of scale."""
    acts = {"mxfp8": (BF16, "mxfp8"), "nvfp4": (BF16, "nvfp4")}.get(case.name, ())
    layouts = {CPU: LAYOUTS, TRITON: [STORED]} | dict.fromkeys(
        (DECODE, TILED, WIDENED), (STORED, PREPARED)
    )
    return case.act in acts and case.layout in layouts.get(case.route, ())


def block_side(q):
    return q.format.scale.block[1]


def scale_bytes(q):
    """A copy, on the CPU."""
    return q.scale.view(torch.uint8).cpu().clone()


def code_bytes(q):
    return q.data.view(torch.uint8).cpu().clone()


def rebuilt(q, codes=None, scales=None, global_scale=None):
    """`q` with other bytes. Those on its device keep their strides."""
    data = q.data if codes is None else codes.to(q.device).view(q.data.dtype)
    scale = q.scale if scales is None else scales.to(q.device).view(q.scale.dtype)
    if global_scale is None or q.global_scale is None:
        global_scale = q.global_scale
    return sm.QTensor(data, scale, q.format, global_scale=global_scale)


def with_zero_blocks(q, is_zero, byte=None):
    """Zero codes in the blocks of a mask of the scales' shape, and perhaps a new scale for them."""
    is_zero, codes, scales = is_zero.expand(q.scale.shape), code_bytes(q), scale_bytes(q)
    bytes_in_block = block_side(q) * codes.shape[1] // q.shape[1]
    codes[is_zero.repeat_interleave(bytes_in_block, 1)[:, : codes.shape[1]]] = 0
    if byte is not None:
        scales[is_zero] = byte
    return rebuilt(q, codes, scales)


def block_patterns(q):
    """Masks over a row's blocks: in turn, by 128 of K, and one alone or left out at each end."""
    blocks = torch.arange(q.scale.shape[1])
    ends = [blocks == 0, blocks == 6, blocks == blocks[-1]]
    patterns = [blocks % 2 == 0, blocks * block_side(q) // 128 % 2 == 0, *ends]
    return [*patterns, *(~pattern for pattern in patterns)]
