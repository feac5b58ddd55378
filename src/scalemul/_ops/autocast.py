"""What torch.autocast does to the operands of a product."""

from typing import Any

import torch
from torch import Tensor

from scalemul._formats.tensor_format import DENSE_FORMATS
from scalemul._qtensor import QTensor

any_autocast = torch._C._is_any_autocast_enabled


def autocast(
    operands: tuple[Any, ...], out: Tensor | None, out_dtype: torch.dtype | None
) -> tuple[tuple[Any, ...], torch.dtype | None]:
    """`operands` are x, then weights and biases, which are only cast if the first is dense."""
    x, *rest = operands
    if out is not None or (dtype := autocast_dtype(x)) is None:  # as in torch, `out` turns it off
        return operands, out_dtype
    if isinstance(rest[0], Tensor):
        rest = [_cast(t, dtype) for t in rest]
    if isinstance(x, QTensor) and out_dtype is None:
        out_dtype = dtype
    return (_cast(x, dtype), *rest), out_dtype


def autocast_changes_nothing(x: Tensor | QTensor, w: Tensor | QTensor) -> bool:
    dtype = x.dtype if isinstance(x, Tensor) else torch.bfloat16
    return isinstance(w, QTensor) and autocast_dtype(x) in (None, dtype)


def autocast_dtype(t: Tensor | QTensor) -> torch.dtype | None:
    kind = t.device.type
    is_on = kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def _cast(t: Any, dtype: torch.dtype) -> Any:
    """Any other dtype is left for the checks to refuse."""
    return t.to(dtype) if isinstance(t, Tensor) and t.dtype in DENSE_FORMATS else t
