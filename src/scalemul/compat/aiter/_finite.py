"""QTensor's check for NaN and Inf codes, made once for a weight that comes raw with each call."""

import warnings
from collections.abc import Hashable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.fp8 import FP8_ELEMENTS
from scalemul._qtensor import row_slices

MAX_VIEWS = 4096  # of one storage, which may hold a stack of experts or a whole model

# By storage, which outlives the views that callers make for each call. An address would not do:
# the allocator hands a freed one to the next weight.
_finite_views: WeakKeyDictionary[torch.UntypedStorage, set[Hashable]] = WeakKeyDictionary()


def check_codes_once(w: Tensor, element: str, layout: Hashable) -> None:
    """`layout` holds w's shape, strides and dtype, which the caller has already fetched."""
    if element not in FP8_ELEMENTS:  # every INT8 code is a number
        return
    version = None if w.is_inference() else w._version  # an inference tensor counts no writes
    storage, view = w.untyped_storage(), (w.data_ptr(), layout, version)
    if view in _finite_views.get(storage, ()) or w.is_meta or not _check_codes(w, element):
        return
    views = _finite_views.setdefault(storage, set())
    if len(views) >= MAX_VIEWS:
        views.clear()
    views.add(view)


def _check_codes(w: Tensor, element: str) -> bool:
    """Whether the codes are known to be finite. Inside a graph, only a replay will tell."""
    fp8 = FP8_ELEMENTS[element]
    count = w.new_zeros((), dtype=torch.int64)
    for rows in row_slices(w.shape):
        count += fp8.is_not_finite(w[rows]).count_nonzero()
    fault = "w holds NaN" + " or Inf" * (element == "e5m2")
    expected = f"expected finite {element} codes (not {fp8.non_finite_codes})"
    if w.is_cuda and torch.cuda.is_current_stream_capturing():
        warnings.warn(
            "w is first seen during a graph capture, so every replay reads it once more to look "
            "for NaN codes; multiply by it once before the capture",
            RuntimeWarning,
            stacklevel=2,
        )
        torch._assert_async(count == 0, f"{fault}; {expected}")
        return False
    if count:
        raise FormatError(f"{fault} in {int(count)} of its elements; {expected}")
    return True
