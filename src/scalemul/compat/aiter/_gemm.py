"""The two products."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from scalemul._errors import FormatError
from scalemul._formats.blocks import block_spans, ceil_div
from scalemul._formats.tensor_format import GROUP, TensorFormat, dense_format
from scalemul._ops.checks import check_writable
from scalemul._ops.dispatch import filled, is_plain, needs_gradient, ops_are_intercepted
from scalemul._ops.matmul import linear
from scalemul._qtensor import QTensor, check_tensor
from scalemul._qtensor.origins import refusing_backward
from scalemul.compat.aiter._shuffle import unshuffled_shape
from scalemul.compat.aiter._weight import check_weight, wrap

_NO_GRADIENT = (
    "{0} needs a gradient, and AITER's products have none. Pass {0}.detach(), or call "
    "scalemul.linear, which gives x one"
)


def gemm_a16w8_blockscale(
    x: Tensor,
    w: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    prequant: bool | None = False,
    config: Mapping[str, Any] | None = None,
    skip_reduce: bool | None = False,
) -> Tensor:
    """`x[M, K] @ w[N, K].T` for an FP8 or INT8 `w` that has one of `w_scale` for each block.

    Each side of a block is the next power of two at or above ceil(size / scales). The result is
    `y`, or else a new tensor of `dtype`; a backward pass through it raises. `prequant` first
    quantizes `x` to `w`'s type, for each row and 128 of K. With `skip_reduce` and a
    `config["NUM_KSPLIT"]` over 1, the result is that many FP32 partial sums, [NUM_KSPLIT, M, N].
    The rest of `config` is ignored.
    """
    return _gemm(x, w, w_scale, dtype, y, bool(prequant), _splits(config, skip_reduce), False)


def gemm_a16w8_blockscale_preshuffle(
    x: Tensor,
    w: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    prequant: bool | None = False,
    config: Mapping[str, Any] | None = None,
    skip_reduce: bool | None = False,
) -> Tensor:
    """`gemm_a16w8_blockscale` for `shuffle_weight(w).reshape(N // 16, 16 * K)`, read in place.

    `w_scale` is not shuffled.
    """
    return _gemm(x, w, w_scale, dtype, y, bool(prequant), _splits(config, skip_reduce), True)


def _splits(config: Mapping[str, Any] | None, skip_reduce: bool | None) -> int:
    """How many partial sums the caller wants. When it wants their total, the kernel chooses."""
    if config is None:
        return 1
    if not isinstance(config, Mapping):
        raise FormatError(f"config is a {type(config).__name__}; expected a dict or None")
    splits = config.get("NUM_KSPLIT", 1)
    if not isinstance(splits, Integral) or isinstance(splits, bool) or int(splits) < 1:
        raise FormatError(f"config['NUM_KSPLIT'] is {splits!r}; expected an int of 1 or more")
    return int(splits) if skip_reduce else 1


def _gemm(
    x: Tensor,
    w: Tensor,
    scale: Tensor,
    dtype: torch.dtype | None,
    y: Tensor | None,
    prequant: bool,
    splits: int,
    is_shuffled: bool,
) -> Tensor:
    if splits > 1:
        dtype, y = torch.float32, None
    elif isinstance(y, Tensor):
        dtype = y.dtype
    elif dtype is None:
        dtype = torch.get_default_dtype()
    if not torch.compiler.is_compiling() and _is_plain_call(x, w, scale, y):
        try:
            return _run(x, w, scale, dtype, prequant, splits, is_shuffled, y)
        except (FormatError, RuntimeError):  # our own checks know the caller's names for things
            _check(x, w, scale, dtype, y, is_shuffled)
            raise
    _check(x, w, scale, dtype, y, is_shuffled)
    result = torch.ops.scalemul._aiter_gemm(
        x.detach(), w.detach(), scale.detach(), dtype, prequant, splits, is_shuffled
    )
    # As in a QTensor, the weight is frozen, and so is a scale that was computed from it.
    for name, t in (("x", x), ("w_scale", scale)):
        if needs_gradient(t) and (t is x or t.is_leaf):
            result = refusing_backward(result, t, _NO_GRADIENT.format(name))
    if y is None:
        return result
    filled(y.detach() if y.is_leaf and not result.requires_grad else y, result)
    return y


def _is_plain_call(x: Tensor, w: Tensor, scale: Tensor, y: Tensor | None) -> bool:
    """Whether the call may go around PyTorch's dispatcher."""
    tensors = (x, w, scale) if y is None else (x, w, scale, y)
    return all(map(is_plain, tensors)) and x.ndim == 2 and not ops_are_intercepted()


def _check(
    x: Tensor, w: Tensor, scale: Tensor, dtype: torch.dtype, y: Tensor | None, is_shuffled: bool
) -> None:
    for name, t in (("x", x), ("w", w), ("w_scale", scale)):
        check_tensor(t, name)
    n, k = check_weight(w, scale, is_shuffled)
    dense_format(x.dtype, "x")
    if x.ndim != 2 or x.shape[1] != k:
        how = ", which is read as [N / 16, 16 K]" * is_shuffled
        raise FormatError(
            f"x has shape {list(x.shape)}; expected [M, {k}], since w has shape "
            f"{list(w.shape)}{how}"
        )
    if w.device != x.device:
        raise FormatError(f"w is on {w.device}; expected {x.device}, where x is")
    dense_format(dtype, "the result (dtype)" if y is None else "y")
    if y is not None:
        check_tensor(y, "y")
        if y.shape != (x.shape[0], n):
            raise FormatError(f"y has shape {list(y.shape)}; expected {[x.shape[0], n]}")
        if y.device != x.device:
            raise FormatError(f"y is on {y.device}; expected {x.device}, where x is")
        if not torch.compiler.is_compiling():
            try:
                check_writable(y)
            except FormatError as error:
                raise FormatError("y" + str(error).removeprefix("out")) from None


def _run(
    x: Tensor,
    w: Tensor,
    scale: Tensor,
    dtype: torch.dtype,
    prequant: bool,
    splits: int,
    is_shuffled: bool,
    y: Tensor | None = None,
) -> Tensor:
    if torch._C._is_any_autocast_enabled():  # which AITER knows nothing of
        with torch._C._DisableAutocast():
            return _product(x, *wrap(w, scale, is_shuffled, prequant), dtype, splits, y)
    return _product(x, *wrap(w, scale, is_shuffled, prequant), dtype, splits, y)


def _product(
    x: Tensor,
    w: QTensor,
    act: TensorFormat | None,
    dtype: torch.dtype,
    splits: int,
    y: Tensor | None,
) -> Tensor:
    if splits == 1:
        return linear(x, w, act=act, out_dtype=dtype, out=y)
    n, k = w.shape
    if x.shape[1] != k:  # slices of it might fit
        raise FormatError(f"x has shape {list(x.shape)}; expected [M, {k}]")
    # Whole groups, so that `prequant` gives x the same codes however K is split.
    spans = list(block_spans(k, max(1, ceil_div(k, splits * GROUP)) * GROUP))
    sums = x.new_empty((splits, len(x), n), dtype=dtype)
    for index, span in enumerate(spans):
        part = w.narrow(1, span.start, span.stop - span.start)
        linear(x[:, span], part, act=act, out=sums[index])
    sums[len(spans) :].zero_()
    return sums


def _fake(
    x: Tensor,
    w: Tensor,
    scale: Tensor,
    dtype: torch.dtype,
    prequant: bool,
    splits: int,
    is_shuffled: bool,
) -> Tensor:
    shape = x.shape[0], (unshuffled_shape(w) if is_shuffled else w.shape)[0]
    return x.new_empty((splits, *shape) if splits > 1 else shape, dtype=dtype)


# One opaque op, so that compiled code also checks a weight once and not in every run of its graph.
_library = torch.library.Library("scalemul", "FRAGMENT")
_library.define(
    "_aiter_gemm(Tensor x, Tensor w, Tensor scale, ScalarType dtype, bool prequant, int splits, "
    "bool is_shuffled) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.impl("_aiter_gemm", _run, "CompositeExplicitAutograd")
torch.library.register_fake("scalemul::_aiter_gemm", _fake, lib=_library)
