"""Microscaled products that take the Triton kernels down each of their paths, on any device."""

from dataclasses import dataclass

import torch

import scalemul as sm
from oracle import (
    CODE_DTYPES,
    MICROSCALED,
    finite_codes,
    make_microscaled,
    make_tensor,
    make_weight,
)
from preshuffling import preshuffled

DENSE = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
BLOCKS = {
    "row": (1, None),
    "group": (1, 128),
    "block": (128, 128),
    "column": (None, 1),
    "16": (16, 16),
}


def remade(q, codes=None, scales=None, global_scale=None):
    """`q` with other bytes."""
    data = q.data if codes is None else codes.view(q.data.dtype)
    scale = q.scale if scales is None else scales.view(q.scale.dtype)
    return sm.QTensor(data, scale, q.format, global_scale=global_scale or q.global_scale)


def every_code_under(name, scale_bytes, device):
    """A row for each scale byte, which holds every finite code."""
    (element, side), scales = MICROSCALED[name], torch.tensor(scale_bytes, dtype=torch.uint8)
    if element == "e2m1":
        row, k = torch.arange(256, dtype=torch.uint8), 512
    else:
        row, k = finite_codes(element).repeat(2)[:256].view(CODE_DTYPES[element]), 256
    data, scale = (
        row.repeat(len(scales), 1).to(device),
        scales[:, None].repeat(1, k // side).to(device),
    )
    if name == "nvfp4":
        return sm.QTensor(data, scale.view(torch.float8_e4m3fn), name, global_scale=0.25)
    return sm.QTensor(data, scale, name)


def _with_zero_blocks(q):
    """Every third block is zeros under the scale byte 0, as the quantizers leave one."""
    scales, codes = q.scale.view(torch.uint8), q.data.view(torch.uint8)
    is_zero = torch.arange(scales.numel(), device=q.device).view(scales.shape) % 3 == 0
    length = q.format.scale.block[1] // (2 if q.format.element == "e2m1" else 1)
    under = is_zero.repeat_interleave(length, 1)[:, : codes.shape[1]]
    return remade(q, codes.masked_fill(under, 0), scales.masked_fill(is_zero, 0))


def _shifted(q, shift):
    """By a power of two, which NVFP4's global scale takes. Both ends of e8m0 are reached."""
    if q.global_scale is not None:
        return remade(q, global_scale=float(q.global_scale) * 2.0**shift)
    return remade(q, scales=(q.scale.view(torch.uint8).int() + shift).clamp(0, 254).byte())


def operand(text, rows, k, device, seed):
    """A format and what is done to it: ".T" turns the blocks, "@3,6" narrows from that row and
    column, "^-120" scales by that power of two, and "|" makes it contiguous down the columns.
    """
    name, *changes = text.split()
    start = next((map(int, c[1:].split(",")) for c in changes if c[0] == "@"), (0, 0))
    (down, across), shift = start, next((int(c[1:]) for c in changes if c[0] == "^"), 0)
    shape = (rows + down, k + across)[:: -1 if ".T" in changes else 1]
    if name in DENSE:
        t = (make_tensor(shape, device, torch.float32, seed) * 2.0**shift).to(DENSE[name])
        return t.T.contiguous().T if "|" in changes else t
    if name.startswith(("mx", "nv")):
        q = _shifted(make_microscaled(*shape, name, device, seed), shift)
        q = _with_zero_blocks(q) if "zeros" in changes else q
    else:
        element, block = name.split("_")
        q = make_weight(*shape, device, block=BLOCKS[block], seed=seed, element=element)
    if "|" in changes:
        q = remade(q, *(part.view(torch.uint8).T.contiguous().T for part in (q.data, q.scale)))
    return (q.T if ".T" in changes else q).narrow(0, down, rows).narrow(1, across, k)


@dataclass(frozen=True)
class Case:
    x: str
    w: str
    m: int = 18
    n: int = 70
    k: int = 170
    kernel: str = "triton"
    is_redone: bool = False  # its scales send it to FP64

    def __str__(self):
        return f"{self.kernel}: {self.x} x {self.w}, {self.m}x{self.n}x{self.k}"

    def operands(self, device):
        x, w = (
            operand(self.x, self.m, self.k, device, 1),
            operand(self.w, self.n, self.k, device, 0),
        )
        bias = None if self.is_redone else make_tensor(self.n, device, torch.float32, 2)
        return x, w, bias

    def as_held(self, w):
        return preshuffled(w) if "tiled" in self.w else w


def _scaled(x, w, **sizes):
    return Case(x, w, kernel="triton_scaled", **sizes)


_SMALL = {"m": 6, "n": 10, "k": 12, "is_redone": True}
CASES = [
    Case("bf16", "mxfp4 zeros @3,6"),
    Case("bf16 |", "mxfp8_e5m2 .T @5,3"),
    Case("bf16", "nvfp4 .T @24,1"),
    Case("bf16", "nvfp4", m=2, n=10, k=1100),  # K is split
    Case("fp16", "mxfp8 zeros"),
    Case("fp16", "mxfp4 @0,10", m=40),
    Case("mxfp8 @1,7", "fp16"),
    Case("fp16", "mxfp4 .T", m=40),
    Case("fp16", "nvfp4 zeros"),
    Case("mxfp4 .T @2,0", "fp32"),
    Case("mxfp8 | zeros", "mxfp8_e5m2 |"),
    Case("mxfp4 @0,2", "mxfp8 @0,7"),
    Case("nvfp4 @0,8", "mxfp4 .T"),
    Case("e4m3_group @0,40", "mxfp4 @0,8"),
    Case("e4m3_group @0,3", "nvfp4"),
    Case("nvfp4", "int8_row"),
    Case("mxfp4", "e5m2fnuz_16"),
    Case("mxfp8", "e4m3_block tiled", n=48, k=160),
    Case("bf16 ^100", "mxfp4 ^-123 @1,30", **_SMALL | {"m": 18}),
    Case("mxfp8 ^137 .T", "mxfp4 ^-123 .T @28,3", **_SMALL),
    Case("e4m3_group @0,122", "mxfp8_e5m2 ^-90", **_SMALL),
    Case("nvfp4 ^-58", "nvfp4 ^-58 @0,10", **_SMALL),
    _scaled("mxfp8 zeros", "mxfp8_e5m2 @3,0"),
    _scaled("mxfp8 | @0,6", "mxfp4 zeros @0,38"),
    _scaled("mxfp4", "mxfp8 |", m=130, n=140),
    _scaled("mxfp4", "mxfp4", m=2, n=10, k=1100),
    _scaled("nvfp4 @0,4", "nvfp4 @1,20"),
]
