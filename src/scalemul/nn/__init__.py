"""Modules that hold low-precision weights or train in low precision, and styles that shard them."""

import typing as _typing

from scalemul.nn._grouped_linear import GroupedLinear
from scalemul.nn._linear import Linear
from scalemul.nn._quant_experts import QuantExperts
from scalemul.nn._quant_linear import QuantLinear

if _typing.TYPE_CHECKING:
    from scalemul.nn._parallel import ColwiseParallel, ExpertParallel, RowwiseParallel

__all__ = [
    "ColwiseParallel",
    "ExpertParallel",
    "GroupedLinear",
    "Linear",
    "QuantExperts",
    "QuantLinear",
    "RowwiseParallel",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> type:
        """The styles load on first use: DTensor takes twice as long to import as scalemul."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import torch.distributed

        if not torch.distributed.is_available():
            raise AttributeError(f"{name} needs torch.distributed, which this build of torch lacks")
        from scalemul.nn import _parallel

        return getattr(_parallel, name)
