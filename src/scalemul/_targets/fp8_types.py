"""Which of the two FP8 pairs, OCP or fnuz, is a platform's own."""

from typing import Any, Literal

import torch

from scalemul._errors import FormatError
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._formats.tensor_format import (
    FormatLike,
    TensorFormat,
    as_format,
    as_scaled_format,
    takes_either_e4m3,
    twin_of,
)
from scalemul._targets.detect import TargetLike, as_target
from scalemul._targets.table import architecture_of, plain_name
from scalemul._targets.target import Target


def fp8_dtype(element: Literal["e4m3", "e5m2"], target: TargetLike | None = None) -> torch.dtype:
    """The target's own FP8 dtype: the fnuz one on gfx942, and the OCP one elsewhere."""
    if element not in ("e4m3", "e5m2"):
        raise FormatError(f"element is {element!r}; expected one of e4m3, e5m2")
    is_fnuz = _has_fnuz(as_target(target).name)
    return FP8_ELEMENTS[FP8_ELEMENTS[element].twin if is_fnuz else element].dtype


def format_on(format: FormatLike, target: Target, operand: str = "format") -> TensorFormat:
    """An `fp8_*` name gets the target's own e4m3."""
    resolved = as_format(format, operand)
    return twin_of(resolved) if takes_either_e4m3(format) and _has_fnuz(target.name) else resolved


def format_on_device(format: FormatLike, device: torch.device) -> TensorFormat:
    """The same for a scaled format and a device, in steps that torch.compile can trace."""
    resolved = as_scaled_format(format)
    if not (torch.version.hip and device.type == "cuda" and takes_either_e4m3(format)):
        return resolved
    card: Any = torch.cuda.get_device_properties(device)
    return twin_of(resolved) if _has_fnuz(plain_name(card.gcnArchName)) else resolved


def _has_fnuz(name: str) -> bool:
    return "e4m3fnuz" in architecture_of(name).features
