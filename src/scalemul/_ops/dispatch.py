"""When a call may go around PyTorch's dispatcher, and what it then looks itself up by."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from scalemul._errors import FormatError
from scalemul._qtensor import QTensor
from scalemul._qtensor.origins import guarded, is_constant, refusing_backward

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def ops_are_intercepted() -> bool:
    """Whether a dispatch mode (fake tensors, a tracer, a profiler) or the JIT sees each op."""
    return bool(torch._C._len_torch_dispatch_stack()) or torch._C._is_tracing()


def key_of(t: Tensor) -> Hashable:
    """Everything about a tensor that a plan depends on."""
    return t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16


def operand_key(t: Any) -> Hashable:
    """The same for one that may be quantized, or None."""
    return t if t is None else t._key if isinstance(t, QTensor) else key_of(t)


def is_plain(t: Any) -> bool:
    """A subclass or autograd's zeros may have no memory, and a negated view has the wrong sign."""
    return (
        type(t) in _PLAIN_TYPES
        and not (t.requires_grad and torch.is_grad_enabled())
        and not (t.is_neg() or t._is_zerotensor())
    )


def is_ordinary(t: Tensor) -> bool:
    """Whether its values lie in its memory.

    The gradients of `is_grads_batched` have none, nor have the zeros that come back from `sgn`.
    """
    has_memory = type(t) in _PLAIN_TYPES and torch._C._has_storage(t)
    return has_memory and not (t.is_neg() or t.is_meta or t._is_zerotensor())


def are_plain(x: Any, weights: tuple[Any, ...], tensors: tuple[Any, ...]) -> bool:
    """Whether the operands are plain, or quantized and constant, and `tensors` plain or None."""
    if not (is_constant(x, False) if isinstance(x, QTensor) else is_plain(x)):
        return False
    for w in weights:
        if not (is_constant(w, True) if isinstance(w, QTensor) else is_plain(w)):
            return False
    for t in tensors:  # noqa: SIM110 - all() would add a microsecond
        if not (t is None or is_plain(t)):
            return False
    return True


def needs_gradient(*tensors: object) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(t, Tensor) and t.requires_grad for t in tensors
    )


def without_gradient(result: Tensor, op: str, operands: dict[str, Any]) -> Tensor:
    """For an op that has none: a backward pass from `result` to any operand raises."""
    for name, t in operands.items():
        if isinstance(t, QTensor):
            result = guarded(result, t, name)
        elif needs_gradient(t):
            message = f"{name} needs a gradient, and {op} has none. Pass its .detach()"
            result = refusing_backward(result, t, message)
    return result


def filled(out: Tensor | None, result: Tensor) -> Tensor:
    """`result`, or `out` holding it."""
    if out is None:
        return result
    # A buffer that is used again would otherwise keep the graph of every earlier call.
    is_eager = not torch.compiler.is_compiling()
    if is_eager and needs_gradient(result) and not out.is_leaf and out._base is None:
        out.detach_()
    return out.copy_(result)


def refuse_tangents(operands: dict[str, object]) -> None:
    """A kernel sees only the values, so it would drop a tangent without a sign of it."""
    for name, t in operands.items():
        if isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None:
            raise FormatError(f"{name} has a forward-mode tangent; expected a tensor without one")
