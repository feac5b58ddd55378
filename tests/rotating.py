"""Cases of `rope` and `merge_attention`, and their definitions in float64."""

import math
from dataclasses import dataclass

import torch

import scalemul as sm
from oracle import FP8_DTYPES, assert_same_bits, block_format, make_tensor
from quantizing import TINY, assert_quantizes, hard_values, nearest_codes

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
POSITIONS = 50
VIEWS = {
    "whole": lambda t: t,
    "steps": lambda t: t.new_zeros([2 * size + 1 for size in t.shape])[
        (slice(1, None, 2),) * t.ndim
    ].copy_(t),
    "reversed": lambda t: t.new_zeros(t.shape[::-1]).permute(*range(t.ndim)[::-1]).copy_(t),
}


def assert_rounded(found, exact, slack):
    """One rounding of a value within `slack` of `exact`. What is not finite must be as it is."""
    assert found.shape == exact.shape
    kind, found = torch.finfo(found.dtype), found.detach().cpu()
    bound = slack + (exact.abs() + slack).clamp_min(kind.tiny) * kind.eps / 2
    is_same = (found == exact.to(found.dtype)) | (found.isnan() & exact.isnan())
    is_right = is_same | (exact.isfinite() & ((found.double() - exact).abs() <= bound))
    assert is_right.all(), f"{int((~is_right).sum())} are wrong, from {(~is_right).nonzero()[0]}"


def assert_rotated(found, x, positions, cos_sin, style="neox"):
    assert found.dtype == x.dtype
    x, positions, table = x.detach().cpu(), positions.cpu(), cos_sin.detach().cpu().double()
    width = table.shape[1]
    cos, sin = table[positions.clamp(0, len(table) - 1), None].tensor_split(2, -1)
    cos[(positions < 0) | (positions >= len(table))] = math.nan
    pairs = torch.arange(width)
    pairs = pairs.view(2, width // 2) if style == "neox" else pairs.view(width // 2, 2).T
    a, b = x[..., pairs[0]].double(), x[..., pairs[1]].double()
    for columns, own, other in ((pairs[0], a * cos, -b * sin), (pairs[1], b * cos, a * sin)):
        slack = (own.abs() + other.abs()) * 2.0**-23 + 2.0**-149
        assert_rounded(found.cpu()[..., columns], own + other, slack)
    assert_same_bits(found[..., width:], x[..., width:])


def parts_of(cache):
    return (cache.data, cache.scale) if isinstance(cache, sm.QTensor) else (cache,)


def memory_of(t):
    """A copy of all the bytes that `t` is a view of, and the same view of that copy."""
    whole = t.new_empty(0, dtype=torch.uint8).set_(t.untyped_storage()).to("cpu", copy=True)
    return whole, whole.view(t.dtype).as_strided(t.shape, t.stride(), t.storage_offset())


def assert_written(cache, before, x, slots):
    """The `slots` in range hold `x`. Other bytes are as `before`, the `memory_of` each part."""
    slots, (pages, page_size) = slots.cpu().long(), cache.shape[:2]
    is_kept = (slots >= 0) & (slots < pages * page_size)
    x, at = x.detach().cpu()[is_kept], (slots[is_kept] // page_size, slots[is_kept] % page_size)
    after = [memory_of(part) for part in parts_of(cache)]
    views = [view.view(torch.uint8) if view.itemsize == 1 else view for _, view in after]
    data, *scale = (view[at] for view in views)
    written = len(after)
    if not scale:
        assert_same_bits(data, x)
    elif cache.format.scale.block[0] == 1:
        rows = data.view(cache.data.dtype).flatten(0, 1), scale[0].flatten(0, 1)
        if len(x):
            assert_quantizes(sm.QTensor(*rows, cache.format), x.flatten(0, 1))
    else:
        element, written = cache.format.element, 1
        is_sound = x.isfinite() & scale[0].isfinite() & (scale[0] > TINY)
        quotients = (x.double() / scale[0].double()).float().where(is_sound, 0)
        nan = 0x80 if element.endswith("fnuz") else 0x7F
        assert_same_bits(data, nearest_codes(quotients, element).where(is_sound, nan))
    for view, (_, old) in zip(views[:written], before, strict=False):
        view[at] = old.view(view.dtype)[at]
    for (whole, _), (old, _) in zip(after, before, strict=True):
        assert_same_bits(whole, old)


@dataclass(frozen=True)
class Rope:
    cache: str | None = None  # "dense", "row", "tensor", or "matrices" for a scale a slot
    style: str = "neox"
    inplace: bool = False
    dtype: torch.dtype = BF16
    tokens: int = 19
    heads: int = 3
    kv_heads: int = 2
    dim: int = 128
    width: int = 128
    page_size: int = 4
    element: str = "e4m3"
    table_dtype: torch.dtype = FP32
    index_dtype: torch.dtype = torch.int64
    view: str = "whole"  # of every operand. Whole q, k and v are views of one fused tensor
    is_hard: bool = False  # with values that span the dtype's range, and NaN and Inf

    def make_cache(self, pages, device, seed):
        """With two pages to spare on each side."""
        shape, view = (pages + 4, self.page_size, self.kv_heads, self.dim), VIEWS[self.view]
        data = make_tensor(shape, device, self.dtype, seed)
        if self.cache == "dense":
            return view(data)[2:-2]
        data = view(data.to(FP8_DTYPES[self.element]).view(torch.uint8))[2:-2]
        sides = {"row": (*shape[:3], 1), "matrices": (*shape[:2], 1, 1), "tensor": ()}[self.cache]
        scale = make_tensor(sides, device, FP32, seed).exp() / 150  # so that some values saturate
        scale = view(scale)[2:-2] if sides else scale
        format = block_format(1 if self.cache == "row" else None, None, self.element)
        return sm.QTensor(data.view(FP8_DTYPES[self.element]), scale, format)

    def arguments(self, device):
        """Of `sm.rope`. Beyond 8 tokens, some positions and slots are out of range."""
        counts, view = (self.heads, self.kv_heads, self.kv_heads), VIEWS[self.view]
        shape = self.tokens, sum(counts), self.dim
        if self.is_hard:
            flat = hard_values((shape[0] * shape[1], self.dim), self.dtype)
            fused = flat.view(shape).to(device)
            fused[0, -3:, 1], fused[2, -3:, -1], fused[4, -3:] = math.inf, math.nan, 0
        else:
            fused = make_tensor(shape, device, self.dtype)
        q, k, v = map(view, fused.split(counts, 1))
        angles = make_tensor((POSITIONS + 2, self.width // 2), device, FP32, 2) * 3
        table = view(torch.cat((angles.cos(), angles.sin()), 1).to(self.table_dtype))[1:-1]
        pages = self.tokens // self.page_size + 2
        positions = torch.randint(POSITIONS, (self.tokens,))
        slots, end = torch.randperm(pages * self.page_size), pages * self.page_size
        slots = torch.cat((torch.tensor([end - 1, 0]), slots[(slots > 0) & (slots < end - 1)]))
        if self.tokens > 8:
            far = 2**32 + 1 if self.index_dtype == torch.int64 else -(2**31)  # 1 in 32 bits
            positions[:8] = torch.tensor([0, POSITIONS - 1, 3, -1, 5, POSITIONS, 7, far])
            slots[5:9] = torch.tensor([-1, end, far, -self.page_size - 1])
        indices = (view(t[: self.tokens].to(device, self.index_dtype)) for t in (positions, slots))
        arguments = {"positions": next(indices), "q": q, "k": k, "cos_sin": table}
        if self.cache:
            k_cache, v_cache = (self.make_cache(pages, device, seed) for seed in (3, 4))
            arguments |= {"v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": next(indices)}
        return arguments | {"style": self.style, "inplace": self.inplace}


def assert_rope(arguments, call=sm.rope):
    """Calls it, and checks the results, the caches, and that nothing else has changed."""
    names = [name for name in ("q", "k", "v") if name in arguments]
    old = {name: memory_of(arguments[name]) for name in names}
    caches = [arguments[name] for name in ("k_cache", "v_cache") if name in arguments]
    before = [[memory_of(part) for part in parts_of(cache)] for cache in caches]
    results = call(**arguments)
    for name, found in zip("qk", results, strict=True):
        turn = arguments["positions"], arguments["cos_sin"], arguments["style"]
        assert_rotated(found, old[name][1], *turn)
        if arguments["inplace"]:
            assert (found.data_ptr(), found.stride()) == (
                arguments[name].data_ptr(),
                arguments[name].stride(),
            ) or not found.numel()
        else:
            assert found.is_contiguous()
    for cache, parts, x in zip(caches, before, (results[1], arguments.get("v")), strict=False):
        assert_written(cache, parts, x, arguments["slots"])
    for name in "qk" * arguments["inplace"]:
        arguments[name].detach().copy_(old[name][1])
    for name in names:
        assert_same_bits(memory_of(arguments[name])[0], old[name][0])


INT32 = {"index_dtype": torch.int32}
ROPES = [
    Rope(),
    Rope("dense", inplace=True, dtype=FP16, tokens=1, heads=32, kv_heads=8),
    Rope("row", is_hard=True, **INT32),
    Rope("row", "interleaved", True, FP16, dim=96, width=32, element="e4m3fnuz", page_size=3),
    Rope("row", dtype=FP32, dim=80, width=20, view="reversed", is_hard=True),
    Rope("tensor", "interleaved", table_dtype=BF16, heads=7, kv_heads=1, is_hard=True),
    Rope("matrices", inplace=True, dim=256, width=64, element="e4m3fnuz", is_hard=True),
    Rope("dense", "interleaved", dim=7, width=6, view="steps", page_size=1, table_dtype=FP16),
    Rope("row", inplace=True, dim=64, width=0, view="steps", tokens=35, heads=1, **INT32),
    Rope(inplace=True, dim=2, width=2, heads=0),
]
LARGE_ROPES = [
    Rope("row", inplace=True, tokens=300, heads=32, kv_heads=8, page_size=16),
    Rope("row", "interleaved", tokens=300, heads=28, kv_heads=4, width=64),
    Rope("tensor", tokens=300, heads=32, kv_heads=8, table_dtype=BF16),
    Rope("dense", "interleaved", True, tokens=3000, dim=4, width=2),
    Rope("matrices", dtype=FP32, dim=4096, width=4096, tokens=9),
]


def assert_merged(results, out_a, lse_a, out_b, lse_b):
    (out, lse), sides = results, torch.stack((lse_a, lse_b)).detach().cpu().double()
    assert (out.dtype, lse.dtype) == (out_a.dtype, FP32)
    assert out.is_contiguous()
    assert lse.is_contiguous()
    joined = sides.logsumexp(0)
    assert_rounded(lse, joined, 2.0**-21)
    terms = (sides - joined).exp()[..., None] * torch.stack((out_a, out_b)).detach().cpu().double()
    terms = terms.masked_fill(sides.isneginf()[..., None], 0)
    # The exponential of an FP32 difference d is off by about d ulps.
    ulps = 8 + 2 * (sides - joined).abs().nan_to_num(0, 0)[..., None]
    assert_rounded(out, terms.sum(0), (terms.abs() * ulps).sum(0) * 2.0**-23)


@dataclass(frozen=True)
class Merge:
    shape: tuple[int, ...]
    dtype: torch.dtype = BF16
    view: str = "whole"  # of the first output and the second lse

    def operands(self, device):
        """The first rows have an empty side, two of them, a NaN, and far and large lse."""
        out_a, out_b = (make_tensor(self.shape, device, self.dtype, seed) for seed in (1, 2))
        lse_a, lse_b = (make_tensor(self.shape[:-1], device, FP32, seed) * 3 for seed in (3, 4))
        none, nan = -math.inf, math.nan
        pairs = [(none, 2), (-900, none), (none, none), (nan, 1), (none, nan), (1, nan)]
        pairs += [(30000, 30001), (-30000, -30000.5), (0, 200)]
        for lse, out, values in zip(
            (lse_a, lse_b), (out_a, out_b), torch.tensor(pairs).T, strict=True
        ):
            lse.view(-1)[: len(pairs)] = values
            out[lse.isneginf()] = nan
        return VIEWS[self.view](out_a), lse_a, out_b, VIEWS[self.view](lse_b)


MERGES = [
    Merge((19, 3, 128)),
    Merge((2, 7, 72), FP16, "reversed"),
    Merge((5, 2, 600), FP32, "steps"),
    Merge((9, 1, 1)),
    Merge((3, 4, 0)),
]
