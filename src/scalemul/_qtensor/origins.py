"""Quantizing has no gradient. A backward pass that would lose one that way raises instead.

A QTensor remembers, weakly, the tensors that needed a gradient when it was made of them. A result
computed from it is tied to those by a step whose backward raises, so the forward pass still runs.
"""

import re
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from scalemul._errors import ScalemulError

if TYPE_CHECKING:
    from scalemul._qtensor.tensor import QTensor

_ACTIVATION = (
    "{0} was quantized from a tensor that needs a gradient, and quantizing has none. Pass the "
    "dense tensor with act=, which gives it one, or quantize its .detach()"
)
_SCALE = "{0} has a scale that needs a gradient, and a scale gets none. Pass the scale's .detach()"
# Autograd's names for the steps that only cast, move, cut or join values.
_COPIES = re.compile(
    "(ToCopy|Clone|Cat|Stack|T|Transpose|Permute|(Unsafe)?View|ReshapeAlias|Alias|Expand|Slice"
    r"|Select|Split(WithSizes)?|Unbind|Squeeze|Unsqueeze)Backward\d"
)
# Stands in for a tensor that has been freed, where torch.compile cannot make a new leaf.
_FREED = torch.zeros(0, device="cpu", requires_grad=True)


class Origin(NamedTuple):
    tensor: Callable[[], Tensor | None]  # a weak reference
    is_learnt: bool  # a scale that is a leaf, whose gradient is wanted even in a weight


def remember(q: "QTensor", values: Any, scales: Iterable[Any]) -> None:
    """What a new `q` was made of. Quantizing a Parameter is how a weight is frozen."""
    origins = [Origin(weakref.ref(t), t.is_leaf) for t in scales if _needs_gradient(t)]
    if _needs_gradient(values) and not _is_of_parameters(values):
        origins.append(Origin(weakref.ref(values), False))
    if origins:
        object.__setattr__(q, "_origins", tuple(origins))


def inheriting(view: "QTensor", q: "QTensor") -> "QTensor":
    if q._origins:
        object.__setattr__(view, "_origins", q._origins)
    return view


def _needs_gradient(t: object) -> bool:
    return isinstance(t, Tensor) and t.requires_grad and torch.is_grad_enabled()


def _is_of_parameters(t: Tensor) -> bool:
    if torch.compiler.is_dynamo_compiling() or t.is_leaf:
        return isinstance(t, Parameter)
    steps, seen = [t.grad_fn], set()
    while steps:
        step = steps.pop()
        if step is None or step in seen or isinstance(getattr(step, "variable", None), Parameter):
            continue
        if not _COPIES.fullmatch(step.name()):
            return False
        seen.add(step)
        steps += [earlier for earlier, _ in step.next_functions]
    return True


def is_constant(q: "QTensor", is_weight: bool) -> bool:
    """Whether a product with `q` loses no gradient. Every eager call asks."""
    if not torch.is_grad_enabled():
        return True
    whole = q.global_scale
    if q._origins or q._held[1].requires_grad or (whole is not None and whole.requires_grad):
        return not _losses(q, is_weight)
    return True


def _losses(q: "QTensor", is_weight: bool) -> list[tuple[Tensor | None, str]]:
    """A weight is frozen, whatever it was computed from."""
    found: list[tuple[Tensor | None, str]] = [(t, _SCALE) for t in q._parts[1:] if t.requires_grad]
    for origin in q._origins:
        if origin.is_learnt:
            if _needs_gradient(scale := origin.tensor()):  # it may have been frozen since
                found.append((scale, _SCALE))
        elif not is_weight:
            found.append((origin.tensor(), _ACTIVATION))
    return found


def guarded(result: Tensor, q: "QTensor | Tensor", name: str, is_weight: bool = False) -> Tensor:
    """`result`, which was computed from the operand `q`."""
    if isinstance(q, Tensor) or not torch.is_grad_enabled():
        return result
    for source, message in _losses(q, is_weight):
        result = refusing_backward(result, source, message.format(name))
    return result


def refusing_backward(result: Tensor, source: Tensor | None, message: str) -> Tensor:
    """A copy of `result`, from which a backward pass towards `source` raises `message`."""
    if source is None:
        is_traced = torch.compiler.is_dynamo_compiling()
        source = _FREED if is_traced else result.new_zeros(0).requires_grad_()
    # A branch of its own, which a pass that wants only other gradients does not take.
    return result - torch.ops.scalemul._tripwire(result.detach(), source, message)


def _tripwire(like: Tensor, source: Tensor, message: str) -> Tensor:
    return torch.zeros_like(like)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, source, message = inputs
    ctx.refusal = source.shape, source.dtype, source.device, message


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The refusal is an op, since torch.compile traces a backward that may never be run."""
    return None, torch.ops.scalemul._refuse(grad, *ctx.refusal), None


def _zeros(grad: Tensor, shape: list[int], dtype: Any, device: Any, message: str) -> Tensor:
    return grad.new_zeros(shape, dtype=dtype, device=device)


def _refuse(grad: Tensor, shape: list[int], dtype: Any, device: Any, message: str) -> Tensor:
    if grad.any():  # compiled code sends zeros back from the results that the loss did not use
        raise ScalemulError(message)
    return _zeros(grad, shape, dtype, device, message)


_library = torch.library.Library("scalemul", "FRAGMENT")
_library.define(
    "_tripwire(Tensor like, Tensor source, str message) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.define(
    "_refuse(Tensor grad, SymInt[] shape, ScalarType dtype, Device device, str message) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
for _name, _run, _fake in (("_tripwire", _tripwire, _tripwire), ("_refuse", _refuse, _zeros)):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"scalemul::{_name}", _fake, lib=_library)
torch.library.register_autograd("scalemul::_tripwire", _backward, setup_context=_save, lib=_library)
