"""A standard copy of a prepared part, which passes what is written into it on to that part.

Programs write into `layer.weight.data` and into the entries of `state_dict()`, which are views
wherever a weight is not prepared. A plain copy would drop those writes without a sign of it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_WRITERS = {"__setitem__", *(f"__i{name}__" for name in (*_OPERATORS, "lshift", "rshift"))}
# Named like writers, but they change no value.
_RESHAPERS = ("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_")
_NOT_WRITERS = {"share_memory_", "requires_grad_", "detach_", *_RESHAPERS}


class _Tie(NamedTuple):
    """A whole copy, and how to get and set the standard form of the part."""

    whole: Tensor
    read: Callable[[], Tensor]
    write: Callable[[Tensor], object]

    def refresh(self) -> None:
        self.whole.copy_(self.read())


class WriteThrough(Tensor):
    """Its views are of this class too. Every other result, and its pickle, is a plain tensor."""

    _plain: Tensor
    _tie: _Tie

    # A launch asks for these, and the general way takes longer than a small product.
    def data_ptr(self) -> int:
        return self._plain.data_ptr()

    def stride(self, *args: Any, **kwargs: Any) -> Any:
        return self._plain.stride(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        copies = _copies_in((args, kwargs))
        plain_args, plain_kwargs = tree_map_only(cls, plain, (args, kwargs))
        name = getattr(func, "__name__", "").partition(".")[0]  # an overload is "copy_.default"
        is_in_place = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        first = (args[0] if args else kwargs) if is_in_place and name not in _NOT_WRITERS else None
        written = _copies_in((first, kwargs.get("out")))
        # The part may have changed since it was copied, and no version counter sees every change.
        for copy in written:
            copy._tie.refresh()
        result = func(*plain_args, **plain_kwargs)
        _write_back(written)
        if name == "__reduce_ex__":
            return result
        return tree_map_only(Tensor, partial(_marked_if_a_view, copies), result)


def _write_back(written: list[WriteThrough]) -> None:
    """Two may be separate copies of one part, so each after the first brings only its own view."""
    kept = [copy._plain.clone() if i else None for i, copy in enumerate(written)]
    for copy, values in zip(written, kept, strict=True):
        if values is not None:
            copy._tie.refresh()
            copy._plain.copy_(values)
        copy._tie.write(copy._tie.whole)


def writing_through(read: Callable[[], Tensor], write: Callable[[Tensor], object]) -> Tensor:
    """What `read` gives, which goes to `write` whenever an operation changes it."""
    whole = read()
    if torch.compiler.is_compiling() or type(whole) is not Tensor or whole.is_meta:
        return whole
    return _marked(whole.view_as(whole), _Tie(whole, read, write))


def _marked(view: Tensor, tie: _Tie) -> Tensor:
    marked = view.as_subclass(WriteThrough)
    marked._plain, marked._tie = view, tie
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
            return _marked(t, copy._tie)
    return t
