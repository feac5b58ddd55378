"""Every kind of QTensor as a pytree node, whose leaves are the parts that it holds."""

from collections.abc import Callable
from typing import Any

from torch.utils import _pytree

from scalemul._qtensor.repacked import (
    PREPARED,
    SWIZZLED,
    PreparedQTensor,
    ShardQTensor,
    SwizzledQTensor,
    from_held,
)
from scalemul._qtensor.tensor import QTensor, assemble


def _register(
    cls: type,
    names: tuple[str, str],
    context_of: Callable[[Any], tuple[Any, ...]],
    rebuild: Callable[..., QTensor],
) -> None:
    """`rebuild` takes the two held parts, the global scale or None, and the context."""
    keys = [_pytree.GetAttrKey(name) for name in (*names, "global_scale")]
    _pytree.register_pytree_node(
        cls,
        lambda q: (list(q._parts), context_of(q)),
        lambda parts, context: rebuild(*(*parts, None)[:3], *context),
        serialized_type_name=f"scalemul.{cls.__name__}",
        flatten_with_keys_fn=lambda q: (list(zip(keys, q._parts, strict=False)), context_of(q)),
    )


for _cls in (QTensor, ShardQTensor):
    _register(
        _cls,
        ("data", "scale"),
        lambda q: (q.format, q._offset),
        lambda data, scale, global_scale, format, offset: assemble(
            data, scale, format, offset, global_scale
        ),
    )
_register(
    SwizzledQTensor,
    ("data", "scale"),
    lambda q: (q.format,),
    lambda data, scale, global_scale, format: from_held(
        SWIZZLED, data, scale, format, global_scale
    ),
)
_register(
    PreparedQTensor,
    ("_tiles", "_scale_tiles"),
    lambda q: (q.format, q._is_transposed),
    lambda data, scale, global_scale, format, is_transposed: from_held(
        PREPARED, data, scale, format, global_scale, is_transposed
    ),
)
