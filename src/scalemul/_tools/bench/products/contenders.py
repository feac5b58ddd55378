"""Who is timed, and how each is called."""

import abc
import copy
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from scalemul._errors import NoKernelFoundError
from scalemul._formats.tensor_format import TensorFormat
from scalemul._ops.matmul import linear
from scalemul._ops.prepare import is_prepared, prepare
from scalemul._ops.quantize import quantize
from scalemul._ops.queries import select_kernel
from scalemul._qtensor import PREPARED, QTensor
from scalemul._tools.bench.invariance import INVARIANT, invariantly
from scalemul._tools.bench.timing import Call


class Contender(abc.ABC):
    name: str  # its key in the report
    label: str
    ours = False
    is_baseline = False  # it is ours, and a rival of the plain call too
    format: TensorFormat | None = None  # of its weight, unless that is the run's
    dense = False  # it reads a BF16 weight
    given: TensorFormat | None = None  # in which it gets X, quantized before the timing
    output_bytes = 2  # that it moves for each element of Y
    accumulates = False  # it adds the product to its output, which starts at zero

    def own_weight(self, w: QTensor) -> QTensor:
        """The run's weight in this contender's format."""
        return quantize(w.dequantize(torch.bfloat16), self.format) if self.format else w

    def load(self, w: QTensor, tokens: Sequence[int]) -> Any:
        """The weight as this contender wants it."""
        return w

    def duplicate(self, weight: Any) -> Any:
        return copy.deepcopy(weight)

    def copies(self, w: QTensor, tokens: Sequence[int], count: int) -> list[Any]:
        """The first is what `load` gave."""
        weight = self.load(w, tokens)
        return [weight, *(self.duplicate(weight) for _ in range(count - 1))]

    @abc.abstractmethod
    def calls(self, weight: Any, x: Tensor) -> dict[str, Call]:
        """Each way in which it can multiply `x`, by name. The fastest right one counts."""

    def multiplies(self, w: QTensor, x: Tensor) -> TensorFormat | None:
        """The format in which `x` enters the product, unless that is its own."""
        return self.given

    def as_product(self, y: Tensor, w: QTensor, x: Tensor) -> Tensor:
        """Its output with whatever it leaves to the caller, which is not timed."""
        return y


class Scalemul(Contender):
    ours = True

    def __init__(
        self,
        kernel: str | None = None,
        act: TensorFormat | Literal["auto"] | None = None,
        given: TensorFormat | None = None,
        prepares: bool = True,
    ) -> None:
        self.name = f"scalemul:{kernel}" if kernel else "scalemul"
        self.label = f"scalemul with {kernel} forced" if kernel else "scalemul"
        self._kernel, self._act, self.given = kernel, act, given
        self._prepares = prepares

    def load(self, w: QTensor, tokens: Sequence[int]) -> QTensor:
        weight = prepare(w, act=self.given or self._act) if self._prepares else w
        is_undone = is_prepared(weight) and any(self._restores(w, m) for m in tokens)
        return w if is_undone else weight

    def _restores(self, w: QTensor, m: int) -> bool:
        """Whether a forced kernel would copy a prepared weight back in each call."""
        if self._kernel is None:
            return False
        (n, k), act = w.shape, self.given or self._act
        call: dict[str, Any] = {"a": "bf16", "b": w.format, "m": m, "n": n, "k": k, "act": act}
        try:
            plan = select_kernel(
                "matmul", target=w.device, layout=PREPARED, kernel=self._kernel, **call
            )
        except NoKernelFoundError:
            return False
        return bool(plan.restored)

    def duplicate(self, weight: QTensor) -> QTensor:
        return weight._with_parts(*copy.deepcopy(weight._parts))

    def calls(self, weight: QTensor, x: Tensor) -> dict[str, Call]:
        kernel, act, a = self._kernel, self._act, quantize(x, self.given) if self.given else x
        if kernel is None:
            # A kernel that does not load is passed over, and only a call finds that out.
            linear(a, weight, act=act).fill_(torch.nan)
        plan = select_kernel("matmul", a=a, b=weight.T, kernel=kernel, act=act)
        return {plan.kernel: lambda w: linear(a, w, kernel=kernel, act=act)}

    def multiplies(self, w: QTensor, x: Tensor) -> TensorFormat | None:
        if self._act != "auto":
            return self.given or self._act
        plan = select_kernel("matmul", a=x, b=w.T, kernel=self._kernel, act="auto")
        chosen = plan.problem.signature["a"]
        return chosen if chosen.scale else None


class AsStored(Scalemul):
    """The plain call on a weight that is not prepared."""

    is_baseline = True

    def __init__(
        self, act: TensorFormat | Literal["auto"] | None, given: TensorFormat | None
    ) -> None:
        super().__init__(None, act, given, prepares=False)
        self.name, self.label = "scalemul/stored", "scalemul as stored"


class Invariant(Scalemul):
    """The plain call inside `batch_invariant()`."""

    is_baseline = True

    def __init__(
        self, act: TensorFormat | Literal["auto"] | None, given: TensorFormat | None, prepares: bool
    ) -> None:
        super().__init__(None, act, given, prepares)
        self.name, self.label = f"scalemul{INVARIANT}", "scalemul, invariant"

    def load(self, w: QTensor, tokens: Sequence[int]) -> QTensor:
        return invariantly(super().load)(w, tokens)

    def calls(self, weight: QTensor, x: Tensor) -> dict[str, Call]:
        calls = invariantly(super().calls)(weight, x)
        return {kernel: invariantly(call) for kernel, call in calls.items()}

    def multiplies(self, w: QTensor, x: Tensor) -> TensorFormat | None:
        return invariantly(super().multiplies)(w, x)


class OtherFormat(Scalemul):
    """The plain call on the same weight, quantized again."""

    is_baseline = True

    def __init__(
        self,
        format: TensorFormat,
        act: TensorFormat | Literal["auto"] | None,
        given: TensorFormat | None,
        prepares: bool,
    ) -> None:
        super().__init__(None, act, given, prepares)
        self.name, self.label, self.format = f"scalemul/{format}", f"scalemul on {format}", format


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
