"""The public expert layer."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

import scalemul._kernels
import scalemul._ops.moe_gradients  # noqa: F401 - registers the backward pass
from scalemul._formats.tensor_format import FormatLike
from scalemul._ops import experts_library, moe_eager
from scalemul._ops.autocast import any_autocast, autocast, autocast_changes_nothing
from scalemul._ops.checks import check_writable
from scalemul._ops.dispatch import are_plain, filled, ops_are_intercepted, refuse_tangents
from scalemul._ops.moe_problem import MoeOperands, check_moe_types
from scalemul._ops.operands import Operand
from scalemul._qtensor.origins import guarded
from scalemul._selection.overrides import requested_kernel


def moe(
    x: Operand,
    w_gate_up: Operand,
    w_down: Operand,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: str = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    alpha: float | None = None,
    limit: float | None = None,
    local_experts: range | tuple[int, int] | None = None,
    act: FormatLike | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    kernel: str | None = None,
    instruction: str | None = None,
) -> Tensor:
    """Sends each token of `x[..., H]` through its experts `ids[..., top_k]`, summed by `weights`.

    `w_gate_up[E, 2 * I, H]` has the gate rows first, and `w_down[E, H, I]` has its format.
    `activation` is "swiglu", "geglu", "geglu_tanh" or gpt-oss's "clamped_swiglu", whose `alpha`
    and `limit` default to 1.702 and 7. The stacks hold the experts in the range `local_experts`,
    and any other id adds nothing. Without it, an id out of range raises on the CPU.
    `act` quantizes the input of both products. The other options are `linear`'s.
    """
    given = x, w_gate_up, w_down, weights, ids, gate_up_bias, down_bias
    if not torch.compiler.is_compiling():
        if forward_ad._current_level >= 0:
            refuse_tangents(MoeOperands(*given)._asdict())
        if (
            are_plain(x, (w_gate_up, w_down), (weights, ids, gate_up_bias, down_bias, out))
            and not ops_are_intercepted()
            and (not any_autocast() or autocast_changes_nothing(x, w_gate_up))
        ):
            kernel = requested_kernel(kernel)
            options = activation, alpha, limit, local_experts, act, out_dtype, kernel, instruction
            return moe_eager.run(given, out, options)

    check_moe_types(MoeOperands(*given), out)
    (x, w_gate_up, w_down, gate_up_bias, down_bias), out_dtype = autocast(
        (x, w_gate_up, w_down, gate_up_bias, down_bias), out, out_dtype
    )
    operands = MoeOperands(x, w_gate_up, w_down, weights, ids, gate_up_bias, down_bias)
    options = activation, alpha, limit, local_experts, act, out_dtype, kernel, instruction
    checked = moe_eager.checked(operands, out, moe_eager.Options(*options))
    if out is not None and not torch.compiler.is_compiling():
        check_writable(out)
    result = guarded(experts_library.moe(operands, checked), x, "x")
    for name, stack in (("w_gate_up", w_gate_up), ("w_down", w_down)):
        result = guarded(result, stack, name, is_weight=True)
    return filled(out, result)
