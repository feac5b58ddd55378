"""Who is timed, and how each is called."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from scalemul._ops.matmul import linear
from scalemul._ops.queries import select_kernel
from scalemul._qtensor import QTensor

Call = Callable[[Any], Tensor]  # from a copy of the loaded weight to the product


class Contender(abc.ABC):
    name: str  # its key in the report
    label: str
    ours = False
    dense = False  # it reads a BF16 weight

    def load(self, w: QTensor, tokens: Sequence[int]) -> Any:
        """The weight as this contender wants it, in a form that `copy.deepcopy` duplicates."""
        return w

    @abc.abstractmethod
    def calls(self, weight: Any, x: Tensor) -> dict[str, Call]:
        """Each way in which it can multiply `x`, by name. The fastest right one counts."""


class Scalemul(Contender):
    ours = True

    def __init__(self, kernel: str | None = None) -> None:
        self.name = f"scalemul:{kernel}" if kernel else "scalemul"
        self.label = f"scalemul with {kernel} forced" if kernel else "scalemul"
        self._kernel = kernel

    def calls(self, weight: QTensor, x: Tensor) -> dict[str, Call]:
        kernel = self._kernel
        if kernel is None:
            # A kernel that does not load is passed over, and only a call finds that out.
            linear(x, weight).fill_(torch.nan)
        plan = select_kernel("matmul", a=x, b=weight.T, kernel=kernel)
        return {plan.kernel: lambda w: linear(x, w, kernel=kernel)}


class Dense(Contender):
    """What a user who does not quantize gets."""

    dense = True

    def __init__(self, device: torch.device) -> None:
        library = "cuBLAS" if device.type == "cuda" and not torch.version.hip else "PyTorch"
        self.name, self.label = f"{library.lower()}_bf16", f"{library} BF16"

    def load(self, w: QTensor, tokens: Sequence[int]) -> Tensor:
        return w.dequantize(torch.bfloat16)

    def calls(self, weight: Tensor, x: Tensor) -> dict[str, Call]:
        return {"F.linear": lambda w: torch.nn.functional.linear(x, w)}
