"""When a call may go around PyTorch's dispatcher, and what it then looks itself up by."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def ops_are_intercepted() -> bool:
    """Whether a dispatch mode (fake tensors, a tracer, a profiler) or the JIT sees each op."""
    return bool(torch._C._len_torch_dispatch_stack()) or torch._C._is_tracing()


def key_of(t: Tensor) -> Hashable:
    """Everything about a tensor that a plan depends on."""
    return t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16


def is_plain(t: Any) -> bool:
    """A subclass may have no memory to read, and a negated view holds the wrong sign in its."""
    return (
        type(t) in _PLAIN_TYPES
        and not (t.requires_grad and torch.is_grad_enabled())
        and not t.is_neg()
    )
