"""PyTorch's fused attention in BF16, on dense tensors, in each way that a backend may like best."""

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from scalemul._errors import NoKernelFoundError
from scalemul._tools.bench.attention.attending import checker
from scalemul._tools.bench.attention.cases import BF16, HEADS, KV_HEADS, Sizing, copy_count
from scalemul._tools.bench.attention.way import Way, normal, seeded

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
GROUP = HEADS // KV_HEADS
# How query heads share k and v: by enable_gqa, as more queries of one head, or not at all.
GQA, FOLDED, REPEATED = "gqa", "folded", "repeated"
LAYOUTS = "BHTD", "BTHD"
_REFUSAL = re.compile("No available kernel|No viable backend|No (valid )?execution plan")


def sdpa_ways(case: Sizing, device: torch.device) -> dict[str, dict[str, Way]]:
    """By backend and name. A ragged batch becomes an even one with as many keys, and no mask."""
    generator, (batch, queries, dim) = seeded(device), (case.sequences, case.queries, case.dim)
    shapes = (queries, HEADS), (case.length, KV_HEADS), (case.length, KV_HEADS)
    copies = [
        [normal(generator, batch, *shape, dim) for shape in shapes]
        for _ in range(copy_count(case.moved_bytes(BF16), device))
    ]
    q, *keys = copies[-1]
    check = checker(case, q.flatten(0, 1), lambda sequence: [t[sequence] for t in keys])

    def check_heads_first(form: str, out: Tensor, tolerance: float) -> float:
        tokens = (out if form == FOLDED else out.transpose(1, 2)).reshape(-1, HEADS, dim)
        try:
            return check(tokens, tolerance)
        finally:
            out.fill_(torch.nan)  # `tokens` may be a copy

    ways: dict[str, dict[str, Way]] = {name: {} for name in BACKENDS}
    for layout in LAYOUTS:
        laid_out = [[_heads_first(t, layout) for t in operands] for operands in copies]
        for form in (GQA, FOLDED if queries == 1 else REPEATED):
            formed = [_formed(form, layout, *operands) for operands in laid_out]
            for name, backend in BACKENDS.items():
                call = _call(backend, enable_gqa=form == GQA, **_masking(case, backend, device))
                way = Way(call, formed, functools.partial(check_heads_first, form))
                ways[name][f"{layout} {form}"] = way
    return ways


def _heads_first(t: Tensor, layout: str) -> Tensor:
    return t.transpose(1, 2).contiguous() if layout == "BHTD" else t.transpose(1, 2)


def _formed(form: str, layout: str, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    def in_layout(t: Tensor) -> Tensor:
        return _heads_first(t.transpose(1, 2).contiguous(), layout)

    if form == FOLDED:
        return [in_layout(q.reshape(len(q), KV_HEADS, GROUP, -1)), k, v]
    if form == REPEATED:
        return [q, *(in_layout(t.repeat_interleave(GROUP, 1)) for t in (k, v))]
    return [q, k, v]


def _masking(case: Sizing, backend: SDPBackend, device: torch.device) -> dict[str, Any]:
    """`is_causal` starts at the first key, where an extend's mask must end at the last."""
    if case.queries in (1, case.length):
        return {"is_causal": case.queries > 1}
    if device.type == "cuda" and backend != SDPBackend.CUDNN_ATTENTION:
        from torch.nn.attention.bias import causal_lower_right  # which imports the compiler

        return {"attn_mask": causal_lower_right(case.queries, case.length)}
    mask = torch.full((case.queries, case.length), -torch.inf, dtype=torch.bfloat16, device=device)
    return {"attn_mask": mask.triu(case.length - case.queries + 1)}


def _call(backend: SDPBackend, **options: Any) -> Callable[[list[Tensor]], Tensor]:
    def call(operands: list[Tensor]) -> Tensor:
        q, k, v = operands
        with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
            try:
                return F.scaled_dot_product_attention(q, k, v, **options)
            except RuntimeError as error:
                if _REFUSAL.search(str(error)):
                    raise NoKernelFoundError("it does not take these operands") from error
                raise

    return call
