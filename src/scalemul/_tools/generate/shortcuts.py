"""The same step in fewer launches, since beside quantized weights its small kernels take most time.

Each shortcut holds only inside a `with`, so the model itself never changes. None is taken on
trust: it is checked against, or derived from, the model's own code.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from scalemul._tools.generate import internals

_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Up to this length on an H100, heads that share keys are faster as several queries of one head.
# Past it cuDNN's own grouping wins, since that splits the keys among blocks.
_SHORT_CACHE = 512


class Shortcuts:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._norms = {m: eps for m in model.modules() if (eps := _plain_epsilon(m)) is not None}

    @contextlib.contextmanager
    def for_any_length(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for norm, eps in self._norms.items():
                fused = functools.partial(_fused_norm, norm.forward, norm.weight, eps)
                stack.enter_context(patch.object(norm, "forward", fused))
            yield

    @contextlib.contextmanager
    def for_one_token(self) -> Iterator[None]:
        with (
            internals.wrapping_rotations(self._model, _Rotation),
            internals.wrapping_attention(_attend),
        ):
            yield


def _plain_epsilon(norm: Module) -> float | None:
    """Its epsilon, if the module gives what `rms_norm` would."""
    weight, eps = getattr(norm, "weight", None), internals.norm_epsilon(norm)
    if eps is None or not isinstance(weight, Tensor) or weight.ndim != 1:
        return None
    if len(inspect.signature(norm.forward).parameters) != 1:
        return None
    ramp = torch.linspace(-1, 3, len(weight), device=weight.device)
    x = torch.stack([ramp, ramp * eps**0.5])[None]  # the second row shows where epsilon goes
    try:
        found = norm.forward(x)
    except RuntimeError:  # it takes no such shape or dtype
        return None
    expected = rms_norm(x, weight.shape, weight.float(), eps)
    return eps if found.shape == x.shape and torch.allclose(found.float(), expected, 1e-4) else None


def _fused_norm(own: Callable[[Tensor], Tensor], weight: Any, eps: float, x: Tensor) -> Tensor:
    return rms_norm(x, weight.shape, weight, eps) if x.dtype == weight.dtype else own(x)


class _Rotation:
    """At one position a rotary embedding is a matrix: the model's own function of the identity."""

    def __init__(self, own: Callable[..., tuple[Tensor, Tensor]]) -> None:
        self._own = own
        self._matrices: list[tuple[Tensor, Tensor, Tensor]] = []  # each after its cos and sin

    def __call__(self, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        if options or len(args) != 4 or not all(isinstance(each, Tensor) for each in args):
            return self._own(*args, **options)
        q, k, cos, sin = args
        is_one_token = q.ndim == k.ndim == 4 and q.shape[::2] == k.shape[::2] == (1, 1)
        if not is_one_token or (q.shape[3], q.dtype) != (k.shape[3], k.dtype):
            return self._own(*args)
        if cos.dtype != q.dtype or cos.numel() != cos.shape[-1]:  # it would round, or heads differ
            return self._own(*args)
        found = (m for c, s, m in self._matrices if c is cos and s is sin and len(m) == q.shape[3])
        if (matrix := next(found, None)) is None:
            identity = torch.eye(q.shape[3], dtype=q.dtype, device=q.device)[None, :, None]
            matrix = self._own(identity, identity, cos, sin)[0][0, :, 0]
            self._matrices.append((cos, sin, matrix))
        return (q[0, :, 0] @ matrix)[None, :, None], (k[0, :, 0] @ matrix)[None, :, None]


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """transformers would copy the cache for each of the heads that share it."""
    is_short = key.shape[2] <= _SHORT_CACHE
    queries = query.reshape(1, key.shape[1], -1, query.shape[3]) if is_short else query
    with sdpa_kernel(_BACKENDS, set_priority=True):
        result = scaled_dot_product_attention(
            queries, key, value, mask, scale=scale, enable_gqa=not is_short
        )
    return result.reshape(1, 1, query.shape[1], value.shape[3])
