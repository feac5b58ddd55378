"""Quantizing has no gradient. A backward pass that would lose one that way raises instead.

A QTensor remembers the tensors that needed a gradient when it was made of them. A result computed
from it is tied to those by a step whose backward raises, so the forward pass still runs.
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
_MOST_STEPS = 64  # from Parameters to a weight, beside those that copy


class Origin(NamedTuple):
    """The first of its `tensors` stands for the rest while it lives. They are weak references."""

    tensors: tuple[Callable[[], Tensor | None], ...]
    is_learnt: bool  # a scale that is a leaf, whose gradient is wanted even in a weight
    anchor: Tensor | None = None  # keeps an activation's graph, as a tensor computed from it would


def remember(q: "QTensor", values: Any, scales: Iterable[Any]) -> None:
    """What a new `q` was made of."""
    found = [_origin(t, True) for t in scales if _needs_gradient(t)]
    if _needs_gradient(values):
        found.append(_origin(values, False))
    if origins := tuple(origin for origin in found if origin is not None):
        object.__setattr__(q, "_origins", origins)


def _origin(t: Tensor, is_scale: bool) -> Origin | None:
    """What may be a weight is held weakly, so that its wide values can be freed."""
    if t.is_leaf:
        is_frozen = isinstance(t, Parameter) and not is_scale  # quantizing one is how it is frozen
        return None if is_frozen else Origin((weakref.ref(t),), is_scale)
    parameters, is_copy = _parameters_of(t)
    if not parameters:
        return Origin((), False, t[(slice(1),) * t.ndim].float().sum())
    if is_copy and not is_scale:
        return None
    return Origin(tuple(map(weakref.ref, (t, *parameters))), False)


def inheriting(view: "QTensor", q: "QTensor") -> "QTensor":
    if q._origins:
        object.__setattr__(view, "_origins", q._origins)
    return view


def _needs_gradient(t: object) -> bool:
    return isinstance(t, Tensor) and t.requires_grad and torch.is_grad_enabled()


def _parameters_of(t: Tensor) -> tuple[list[Tensor], bool]:
    """If a few steps made `t` of Parameters alone: those, and whether the steps only copied."""
    if torch.compiler.is_dynamo_compiling():
        return [], False
    parameters: list[Tensor] = []
    steps, seen, computing = [t.grad_fn], set(), 0
    while steps:
        if (step := steps.pop()) is None or step in seen:
            continue
        seen.add(step)
        if isinstance(leaf := getattr(step, "variable", None), Parameter):
            parameters.append(leaf)
            continue
        computing += not _COPIES.fullmatch(step.name())
        if leaf is not None or computing > _MOST_STEPS:
            return [], False
        steps += [earlier for earlier, _ in step.next_functions]
    return parameters, not computing


def is_constant(q: "QTensor", is_weight: bool) -> bool:
    """Whether a product with `q` loses no gradient. Every eager call asks."""
    if not torch.is_grad_enabled():
        return True
    whole = q.global_scale
    if q._origins or q._held[1].requires_grad or (whole is not None and whole.requires_grad):
        return not _losses(q, is_weight)
    return True


def _losses(q: "QTensor", is_weight: bool) -> list[tuple[Tensor, str]]:
    """A weight is frozen, whatever it was computed from."""
    found = [(t, _SCALE) for t in q._parts[1:] if t.requires_grad]
    for origin in q._origins:
        if origin.is_learnt or not is_weight:
            found += [(t, _SCALE if origin.is_learnt else _ACTIVATION) for t in _sources(origin)]
    return found


def _sources(origin: Origin) -> list[Tensor]:
    """Those that have since been freed or frozen have no gradient to lose."""
    if origin.anchor is not None:
        return [origin.anchor]
    first, *rest = (reference() for reference in origin.tensors)
    return [t for t in (rest if first is None else [first]) if t is not None and t.requires_grad]


def guarded(result: Tensor, q: "QTensor | Tensor", name: str, is_weight: bool = False) -> Tensor:
    """`result`, which was computed from the operand `q`."""
    if isinstance(q, Tensor) or not torch.is_grad_enabled():
        return result
    for source, message in _losses(q, is_weight):
        result = refusing_backward(result, source, message.format(name))
    return result


def refusing_backward(result: Tensor, source: Tensor, message: str) -> Tensor:
    """A copy of `result`, from which a backward pass towards `source` raises `message`."""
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
