"""A standard copy of a prepared part, which passes what is written into it on to that part.

Programs write into `layer.weight.data` and into the entries of `state_dict()`, which are views
wherever a weight is not prepared. A plain copy would drop those writes without a sign of it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_WRITERS = {"__setitem__", *(f"__i{name}__" for name in (*_OPERATORS, "lshift", "rshift"))}


class WriteThrough(Tensor):
    """Its views are of this class too. Every other result, and its pickle, is a plain tensor."""

    _plain: Tensor
    _write_back: Callable[[], object]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        copies = _copies_in((args, kwargs))
        plain_args, plain_kwargs = tree_map_only(cls, plain, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]  # an overload is "copy_.default"
        is_in_place = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        first = args[0] if args else kwargs
        for written in _copies_in((first if is_in_place else None, kwargs.get("out"))):
            written._write_back()
        if name == "__reduce_ex__":
            return result
        return tree_map_only(Tensor, partial(_marked_if_a_view, copies), result)


def writing_through(copy: Tensor, write_back: Callable[[], object]) -> Tensor:
    if torch.compiler.is_compiling() or type(copy) is not Tensor or copy.is_meta:
        return copy
    marked = copy.as_subclass(WriteThrough)
    marked._plain, marked._write_back = copy, write_back
    return marked


def plain(t: Any) -> Any:
    """The same memory, with no tie to the prepared part. Anything else is returned as it is."""
    return t._plain if isinstance(t, WriteThrough) else t


def _copies_in(tree: Any) -> list[WriteThrough]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, WriteThrough)]


def _marked_if_a_view(copies: list[WriteThrough], t: Tensor) -> Tensor:
    has_memory = type(t) is Tensor and t.layout == torch.strided
    for copy in copies:
        if t is copy._plain:
            return copy
        if has_memory and t.untyped_storage() is copy._plain.untyped_storage():
            return writing_through(t, copy._write_back)
    return t
