"""A raw weight and its scales as a QTensor. Each call makes its own, so none is kept alive."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.tensor_format import GROUP, SCALED_ELEMENTS, TensorFormat, scaled_format
from scalemul._ops.dispatch import key_of
from scalemul._qtensor import QTensor, assemble
from scalemul._selection.plan import MAX_CACHED_PLANS
from scalemul._tiled_qtensor import TiledQTensor
from scalemul.compat.aiter._finite import check_codes_once
from scalemul.compat.aiter._scales import Regrouping, regrouping
from scalemul.compat.aiter._shuffle import tiles_of, unshuffled_shape

_ELEMENTS = {dtype: name for name, dtype in SCALED_ELEMENTS.items()}


class _Wrapping(NamedTuple):
    """What stays the same among weights that lie alike. It holds no tensor."""

    format: TensorFormat
    act: TensorFormat | None
    scales: Regrouping
    key: str | None  # the QTensor's, which takes longer to work out than all the rest


_wrappings: dict[Hashable, _Wrapping] = {}


def check_weight(w: Tensor, scale: Tensor, is_shuffled: bool) -> tuple[int, int]:
    """Returns N and K."""
    if w.dtype not in _ELEMENTS:
        raise FormatError(
            f"w has dtype {w.dtype}; expected one of {', '.join(map(str, _ELEMENTS))}"
        )
    if w.ndim != 2:
        expected = "[N / 16, 16 K]" if is_shuffled else "[N, K]"
        raise FormatError(f"w has shape {list(w.shape)}; expected {expected}")
    if not (scale.dtype.is_floating_point or scale.dtype == torch.uint8):
        raise FormatError(
            f"w_scale has dtype {scale.dtype}; expected a floating-point one, or torch.uint8 for "
            "exponents"
        )
    if scale.ndim != 2:
        raise FormatError(
            f"w_scale has shape {list(scale.shape)}; expected [ceil(N / bn), ceil(K / bk)]"
        )
    if scale.device != w.device:
        raise FormatError(f"w_scale is on {scale.device}; expected {w.device}, where w is")
    return unshuffled_shape(w) if is_shuffled else (w.shape[0], w.shape[1])


def _wrapping(w: Tensor, scale: Tensor, is_shuffled: bool, prequant: bool) -> _Wrapping:
    scales = regrouping(*check_weight(w, scale, is_shuffled), scale.shape, prequant)
    element = _ELEMENTS[w.dtype]
    act = scaled_format(element, 1, GROUP) if prequant else None
    return _Wrapping(scaled_format(element, *scales.block), act, scales, None)


def wrap(
    w: Tensor, scale: Tensor, is_shuffled: bool, prequant: bool
) -> tuple[QTensor, TensorFormat | None]:
    """The weight, and the format to quantize activations to."""
    layouts = key_of(w), key_of(scale), is_shuffled, prequant
    wrapping = _wrappings.get(layouts) or _wrapping(w, scale, is_shuffled, prequant)
    format, act, scales, key = wrapping
    check_codes_once(w, format.element, layouts[0])
    held = scales.apply(scale)
    q = TiledQTensor(tiles_of(w), held, format) if is_shuffled else assemble(w, held, format)
    if key is None:
        if len(_wrappings) >= MAX_CACHED_PLANS:
            _wrappings.clear()
        _wrappings[layouts] = wrapping._replace(key=q._key)
    else:
        vars(q)["_key"] = key
    return q, act
