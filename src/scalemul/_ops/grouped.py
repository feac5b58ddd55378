"""The public grouped product."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

import scalemul._kernels
import scalemul._ops.grouped_gradients  # noqa: F401 - registers the backward pass
from scalemul._formats.tensor_format import FormatLike
from scalemul._ops import experts_library, grouped_eager
from scalemul._ops.autocast import any_autocast, autocast, autocast_changes_nothing
from scalemul._ops.checks import check_writable
from scalemul._ops.dispatch import are_plain, filled, ops_are_intercepted, refuse_tangents
from scalemul._ops.grouped_problem import check_grouped_types
from scalemul._ops.operands import Operand
from scalemul._qtensor.origins import guarded
from scalemul._selection.overrides import requested_kernel


def grouped_linear(
    x: Operand,
    w: Operand,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    ragged: str = "rows",
    act: FormatLike | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    kernel: str | None = None,
    instruction: str | None = None,
) -> Tensor:
    """`linear` of each group of rows of `x[M, K]` with its own of `w[E, N, K]` and `bias[E, N]`.

    `offsets[E]` is int32 and says where each group ends. Rows past the last come out zero.
    With `ragged="k"`, `w` is [N, K], the offsets cut K, and the result is [E, M, N], as a weight
    gradient needs. Offsets that fall or pass the end raise on the CPU, and are clamped on a GPU.
    The other options are `linear`'s.
    """
    if not torch.compiler.is_compiling():
        if forward_ad._current_level >= 0:
            refuse_tangents({"x": x, "w": w, "bias": bias})
        if (
            are_plain(x, (w,), (offsets, bias, out))
            and (ragged == "rows" or are_plain(w, (), ()))
            and not ops_are_intercepted()
            and (not any_autocast() or autocast_changes_nothing(x, w))
        ):
            options = ragged, act, out_dtype, requested_kernel(kernel), instruction
            return grouped_eager.multiply(x, w, offsets, bias, out, options)

    check_grouped_types(x, w, offsets, bias, out)
    (x, w, bias), out_dtype = autocast((x, w, bias), out, out_dtype)
    given = grouped_eager.Options(ragged, act, out_dtype, kernel, instruction)
    checked = grouped_eager.checked(x, w, offsets, bias, out, given)
    if out is not None and not torch.compiler.is_compiling():
        check_writable(out)
    result = experts_library.grouped_linear(x, w, offsets, bias, checked)
    result = guarded(guarded(result, x, "x"), w, "w", is_weight=ragged == "rows")
    return filled(out, result)
