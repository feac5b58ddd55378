"""How `rope`'s kernel gets the arguments that are the same in each call.

These do not nest, since Triton 3.6 then loses the constants of the inner tuple.
"""

from typing import Any, NamedTuple


class Side(NamedTuple):
    """The queries or the keys. It starts with their strides."""

    token: Any
    head: Any
    column: Any
    heads: Any
    programs: Any  # in a band


class Paged(NamedTuple):
    """The strides of a cache, and of its scales."""

    page: Any
    token: Any
    head: Any
    column: Any
    scale_page: Any
    scale_token: Any
    scale_head: Any


class Turn(NamedTuple):
    """Compile-time values that say what becomes of a row."""

    dim: Any
    width: Any
    is_neox: Any
    inplace: Any
    rows: Any  # of a program
    vector: Any  # the neighbouring values that a thread takes
